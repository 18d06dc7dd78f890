"""Times one ternary layer of BitNet 2B-4T's size beside NumPy's dense product, on the CPU."""

import time
from collections.abc import Callable

import numpy as np

import trine

ROWS, COLUMNS = 13824, 2560  # The gate and up projections together.
COPIES = 24  # A model's layers do not stay in the cache, so neither may these.


def milliseconds(calls: list[Callable[[], object]]) -> float:
    times = []
    for call in calls * (48 // len(calls)):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e3 * float(np.median(times))


random = np.random.default_rng(0)
trits = random.integers(-1, 2, (ROWS, COLUMNS), dtype=np.int8)
weights = [trine.TernaryWeight.from_trits(trits, scale=0.02) for _ in range(COPIES)]
dense = trits * np.float32(0.02)
x = random.standard_normal((1, COLUMNS), dtype=np.float32)

ours = milliseconds([lambda w=w: trine.ternary_linear(x, w, activations="int8") for w in weights])
theirs = milliseconds([lambda: x @ dense.T])
expected = x @ dense.T
error = abs(trine.ternary_linear(x, weights[0], activations="int8") - expected).max()

print(f"{ROWS} x {COLUMNS}, one token, on the CPU")
print(f"  trine, int8 activations {ours:7.2f} ms {weights[0].nbytes / 1e6:7.1f} MB")
print(f"  NumPy, f32              {theirs:7.2f} ms {dense.nbytes / 1e6:7.1f} MB")
print(f"  {theirs / ours:.1f} times as fast; quantising x costs {error / abs(expected).max():.1%}")
