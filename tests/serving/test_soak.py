"""The benchmark's soak, with its results as conditions."""

from pathlib import Path


def test_ten_thousand_requests_leave_nothing_behind(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "bench")
    from serve_suite import run_soak

    soak = run_soak()
    assert soak.statuses.total() == 10_000
    assert soak.statuses.keys() <= {0, 200}
    assert soak.left_early > 1900
    assert (soak.wrong_answers, soak.held_pages) == (0, 0)
    assert max(soak.resident_bytes[2:]) - soak.resident_bytes[2] < 4 << 20
