"""trine as a guest in a program with threads: exit, fork, Ctrl-C and calls that interleave."""

import os
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import checkpoints
from checkpoints import random_ids
from test_model_batching import load

LENGTH = 2**18
START = """
import atexit, os, signal, sys, threading, time
import numpy as np
import trine

model = trine.Model.load(sys.argv[1], device=sys.argv[2], dtype="f32")
def in_background(work):
    started = threading.Event()
    def loop():
        while True:
            started.set()
            work()
    threading.Thread(target=loop, daemon=True).start()
    started.wait()
    time.sleep(0.1)
def generate():
    model.generate([[1], [2]] * 100, max_tokens=100_000, ignore_eos=True)
def score():
    model.score([[1] * 4000] * 1000)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return checkpoints.write_dense(tmp_path_factory.mktemp("dense"), max_position_embeddings=LENGTH)


def run(program, folder, device):
    """Returns what a fresh interpreter prints. It must exit cleanly, with nothing on stderr."""
    command = [sys.executable, "-Wignore", "-c", START + textwrap.dedent(program), folder, device]
    environment = os.environ | {"OMP_WAIT_POLICY": "passive"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


DAEMONS = {
    "generate": "in_background(generate)",
    "score": "in_background(score); in_background(generate)",
    "load": "in_background(lambda: trine.Model.load(sys.argv[1], device=sys.argv[2]))",
    "options": """
        class Slow:
            def __index__(self):
                return len([i for i in range(20_000)])
        for _ in range(2):
            in_background(lambda: model.generate([], max_tokens=Slow()))
    """,
    "ops": """
        x = np.ones((1, 300, 4, 64), np.float32)
        w = trine.TernaryWeight.from_trits(np.ones((64, 64), np.int8))
        in_background(lambda: trine.attention(x, x, x))
        in_background(lambda: trine.ternary_linear(x, w))
        in_background(lambda: trine.TernaryWeight.quantize(x[0, :, 0]))
        in_background(lambda: trine.tanh_l1(x[0, 0], x[0, 0]))
    """,
    "torch": """
        import torch
        x = torch.ones(1, 8, 4, 64, device=sys.argv[2])
        in_background(lambda: trine.attention(x, x, x))
        in_background(lambda: trine.tanh_l1(x, x))
    """,
    # This kernel would run for an hour, and returns nothing before the process ends.
    "endless-op": """
        x = np.broadcast_to(np.float32(1), (1, 2**22, 1, 8))
        in_background(lambda: trine.attention(x, x, x))
    """,
}


@pytest.mark.parametrize("work", DAEMONS)
def test_the_process_exits_while_a_daemon_thread_works(work, folder, device):
    assert run(DAEMONS[work], folder, device) == ""


def test_an_atexit_handler_can_still_use_threads(folder):
    program = """
import atexit, threading
go, results = threading.Event(), []
atexit.register(lambda: (go.set(), thread.join(), print(*results)))  # It runs after trine's own.
import numpy as np, trine
def work():
    go.wait()
    results.append(trine.add(np.ones(1, np.float32), 2)[0])
thread = threading.Thread(target=work, daemon=True)
thread.start()
"""
    assert subprocess.check_output([sys.executable, "-c", program], timeout=60) == b"3.0\n"


FORK = """
    def answers():
        return model.generate([[3, 4]], max_tokens=5), model.score([[3, 4, 5]])[0].tolist()
    expected = answers()
    in_background(generate)
    in_background(score)
    for _ in range(3):
        if os.fork() == 0:
            signal.alarm(60)
            try:
                print(answers() == expected, flush=True)
            except RuntimeError as error:
                print(error, flush=True)
            os._exit(0)
        assert os.wait()[1] == 0
"""


def test_a_child_forked_while_threads_work_gets_an_answer_or_an_error(folder, device):
    lines = run(FORK, folder, device).splitlines()
    expected = "True" if device == "cpu" else "cannot be used in a forked process"
    assert [expected in line for line in lines] == [True] * 3, lines


def test_a_child_keeps_its_own_requests_and_loses_those_of_other_threads(folder):
    program = """
        options, jobs = {"max_tokens": 9, "ignore_eos": True}, []
        expected = model.generate([[1]], **options)
        mine = model._start([[1]], options)
        mine.poll()
        thread = threading.Thread(target=lambda: jobs.append(model._start([[1]], options)))
        thread.start()
        thread.join()
        if os.fork() == 0:
            print(list(mine.completions()) == expected, flush=True)
            try:
                jobs[0].poll()
            except RuntimeError as error:
                print("only in the parent" in str(error), flush=True)
            os._exit(0)
        os.wait()
        print(list(jobs[0].completions()) == expected)
    """
    assert run(program, folder, "cpu").split() == ["True"] * 3


def test_ctrl_c_and_other_calls_do_not_wait_for_the_score_of_another_thread(folder, device):
    # One sequence that takes minutes. If anything waited for it, the thread would have ended.
    program = f"""
        expected = model.generate([[1]], max_tokens=3)
        scoring = threading.Thread(target=model.score, args=([[1] * {LENGTH - 64}],), daemon=True)
        scoring.start()
        time.sleep(0.1)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
        try:
            generate()
        except KeyboardInterrupt:
            print(model.generate([[1]], max_tokens=3) == expected, scoring.is_alive())
    """
    assert run(program, folder, device) == "True True\n"


def test_scores_and_requests_share_a_cache_that_holds_only_one_of_them(folder, device):
    step = load(folder, device)._info["step_tokens"]
    length = 2 * step + 16
    model, ids = load(folder, device, length), random_ids(length)
    calls = [
        lambda: model.score([ids])[0],
        lambda: model.logits(ids[::-1]),
        lambda: model.generate([ids[: step + 1]], max_tokens=20, ignore_eos=True)[0].token_ids,
    ]
    expected = [call() for call in calls]
    with ThreadPoolExecutor(6) as pool:
        results = [pool.submit(call) for call in calls * 2]
    for result, alone in zip(results, expected * 2, strict=True):
        np.testing.assert_array_equal(result.result(), alone)


@pytest.mark.parametrize("spare_tokens", [0, 64])
def test_a_signal_handler_may_use_the_model_throughout_a_score(folder, device, spare_tokens):
    length = 8 * load(folder, device)._info["step_tokens"]
    # The other model gives the expected values, so that this one has nothing cached.
    model, other = (load(folder, device, length + spare_tokens, batch_invariant=True) for _ in "ab")
    ids = random_ids(length)
    (expected,), answer = other.score([ids]), other.generate([[1]], max_tokens=3)
    answers = []

    def handle(*_):
        answers.append(model.generate([[1]], max_tokens=3))
        assert len(answers) < 1000, "the score makes no progress"
        signal.setitimer(signal.ITIMER_REAL, 0.002)

    previous = signal.signal(signal.SIGALRM, handle)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.001)
        (scores,) = model.score([ids])
    finally:
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    np.testing.assert_array_equal(scores, expected)
    assert answers == [answer] * max(len(answers), 1)
