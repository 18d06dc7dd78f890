"""Loading by hub name, with the real huggingface_hub against a local stand-in for the hub."""

import json
import time

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants, file_download

import checkpoints
import hub_server
import trine
from hub_server import NAME, files_of
from trine._engine.hub import find_model

pytestmark = pytest.mark.filterwarnings("error:owner/model is loaded without")

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
SHARDS = ["часть[1].safetensors", "two.safetensors"]
OPTIONAL = ["tokenizer.json", "tokenizer_config.json", "generation_config.json"]
both_kinds_of_404 = pytest.mark.parametrize("is_mirror", [False, True], ids=["hub", "mirror"])


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    checkpoints.write_dense(folder, hidden_size=16, intermediate_size=16)
    return checkpoints.add_tokenizer(folder, chat_template=checkpoints.CHAT_TEMPLATE)


@pytest.fixture
def files(original):
    return files_of(original)


@pytest.fixture
def sharded(files):
    index = json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))}).encode()
    settings = {name: data for name, data in files.items() if name != WEIGHTS}
    return settings | {INDEX: index, SHARDS[0]: files[WEIGHTS], SHARDS[1]: b"\2\0\0\0\0\0\0\0{}"}


@pytest.fixture
def waits(monkeypatch):
    """The pauses between huggingface_hub's retries, which are skipped."""
    seconds = []
    monkeypatch.setattr(time, "sleep", seconds.append)
    return seconds


@pytest.fixture
def hub(files, waits, tmp_path, monkeypatch):
    with hub_server.serving() as server:
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        for module in (constants, file_download):  # Older versions copy it on import.
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        assert huggingface_hub.hf_hub_url(NAME, WEIGHTS).startswith(server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        server.commit(files)
        yield server


@pytest.fixture(params=["offline mode", "no network"])
def disconnect(request, hub, monkeypatch):
    def apply():
        hub.down = True
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", request.param == "offline mode")

    return apply


def fetched(revision=None):
    return files_of(find_model(NAME, revision))


def cache(*names):
    for name in names:
        huggingface_hub.hf_hub_download(NAME, name)


@both_kinds_of_404
@pytest.mark.parametrize("layout", ["files", "sharded"])
def test_a_model_loads_with_no_listing_and_only_its_data(hub, layout, is_mirror, original, request):
    wanted = request.getfixturevalue(layout)
    others = dict.fromkeys(["pytorch_model.bin", "remote.py", "model.fp32.safetensors"], b"x")
    hub.commit(wanted | others)
    hub.is_mirror = is_mirror
    ours, local = (trine.Model.load(name, device="cpu") for name in (NAME, original))
    np.testing.assert_array_equal(ours.logits([1, 2, 3]), local.logits([1, 2, 3]))
    chat = [[{"role": "user", "content": "Hello"}]]
    assert ours.generate(chat, max_tokens=2) == local.generate(chat, max_tokens=2)
    assert fetched() == wanted


@both_kinds_of_404
@pytest.mark.parametrize("lacking", [*OPTIONAL, INDEX, SHARDS[1]])
def test_a_partly_filled_cache_is_completed(hub, sharded, lacking, is_mirror):
    hub.commit(sharded)
    hub.is_mirror = is_mirror
    cache(*sharded.keys() - {lacking})
    assert fetched() == sharded


@both_kinds_of_404
def test_a_model_may_have_no_optional_file(hub, files, is_mirror, disconnect):
    bare = {name: files[name] for name in ("config.json", WEIGHTS)}
    hub.commit(bare)
    hub.is_mirror = is_mirror
    assert fetched() == bare
    disconnect()
    assert fetched() == bare


@pytest.mark.parametrize("file", OPTIONAL)
@pytest.mark.parametrize(
    ("method", "status", "headers"),
    [
        ("HEAD", 503, {}),
        ("HEAD", 403, {}),
        ("HEAD", 404, {"X-Error-Code": "RevisionNotFound"}),
        ("GET", 404, {}),
    ],
)
def test_a_failure_is_not_taken_for_an_absent_file(hub, files, file, method, status, headers):
    hub.failures[method, file] = status, headers
    with pytest.raises(OSError, match=f"{NAME} .* its {file} cannot be downloaded: .*{status}"):
        fetched()
    hub.failures.clear()
    assert fetched() == files


def test_a_failure_does_not_pass_for_being_offline(hub, files):
    cache(*files.keys() - {"generation_config.json"})
    hub.failures["HEAD", "generation_config.json"] = 503, {}
    with pytest.raises(OSError, match=r"its generation_config\.json cannot be downloaded: .*503"):
        fetched()


def test_a_mirrors_404_is_not_believed_for_ever(hub, files):
    hub.failures["HEAD", "tokenizer.json"] = 404, {}
    assert "tokenizer.json" not in fetched()
    hub.failures.clear()
    assert fetched() == files


def test_a_missing_shard_is_an_error(hub, sharded):
    hub.commit({name: data for name, data in sharded.items() if name != SHARDS[1]})
    with pytest.raises(OSError, match=f"its {SHARDS[1]} cannot be downloaded"):
        fetched()


def test_every_file_comes_from_one_commit(hub, files):
    first, later = hub.main, {name: data + b" " for name, data in files.items()}
    hub.after_request = lambda: ("GET", "config.json") in hub.requests and hub.commit(later)
    assert fetched() == files
    assert fetched() == later
    assert fetched(first) == files


def test_a_server_that_answers_from_another_commit_is_refused(hub):
    def drift():
        if ("HEAD", "tokenizer.json") in hub.requests:
            hub.headers["X-Repo-Commit"] = "f" * 40

    hub.after_request = drift
    hub.commits["f" * 40] = hub.commits[hub.main]
    with pytest.raises(OSError, match=f"commit {'f' * 40} in place of {hub.main}"):
        fetched()


def test_the_config_is_checked_before_anything_else_is_fetched(hub, files):
    config = json.loads(files["config.json"]) | {"hidden_act": "mish"}
    hub.commit(files | {"config.json": json.dumps(config).encode()})
    with pytest.raises(ValueError, match="mish"):
        fetched()
    assert {file for _, file in hub.requests} == {"config.json"}


@both_kinds_of_404
def test_a_second_load_downloads_nothing(hub, sharded, is_mirror):
    hub.commit(sharded)
    hub.is_mirror = is_mirror
    fetched()
    hub.requests.clear()
    assert fetched() == sharded
    asked_again = ["chat_template.jinja", "special_tokens_map.json"] if is_mirror else []
    assert hub.requests == [("HEAD", file) for file in ["config.json", *asked_again]]


@both_kinds_of_404
def test_a_full_cache_loads_offline_at_once(hub, sharded, is_mirror, disconnect, waits):
    hub.commit(sharded)
    hub.is_mirror = is_mirror
    fetched()
    disconnect()
    assert fetched() == sharded
    assert not waits


@pytest.mark.parametrize("lacking", ["tokenizer.json", "tokenizer_config.json", WEIGHTS])
def test_a_partly_filled_cache_is_refused_offline(hub, files, lacking, disconnect):
    cache(*files.keys() - {lacking})
    disconnect()
    with pytest.raises(OSError, match="cannot be downloaded"):
        fetched()


def test_a_cache_with_no_record_of_absent_files_loads_offline(hub, files, disconnect, waits):
    """The first release left this with a huggingface_hub that kept no listings."""
    cache(*files)
    disconnect()
    with pytest.warns(UserWarning, match="without chat_template.jinja, special_tokens_map.json:"):
        assert fetched() == files
    assert not waits


def test_a_cached_listing_tells_a_full_cache_from_a_partial_one(hub, files, disconnect):
    """The first release called snapshot_download, which leaves a listing in the cache."""
    if not hasattr(huggingface_hub, "get_cached_repo_tree"):
        pytest.skip("this huggingface_hub keeps no listings")
    hub.has_listing = True
    huggingface_hub.snapshot_download(NAME, endpoint=hub.url)
    disconnect()
    assert fetched() == files
    (find_model(NAME, None) / "generation_config.json").unlink()
    with pytest.raises(OSError, match=r"its generation_config\.json cannot be downloaded"):
        fetched()
