"""Plots the results of `./dev bench threads --json FILE`: tokens/s against threads."""

import re
from collections import defaultdict

from matplotlib.figure import Figure

from plot_sweep import Run, plot, set_batch_axis


def draw(run: Run) -> Figure:
    curves = defaultdict(list)
    for result in run["results"]:
        if case := re.fullmatch(r"CPU (.+), threads (\d+)(, one core busy)?", result["name"]):
            curves[case[1], bool(case[3])].append((int(case[2]), 1e6 / result["microseconds"]))
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    for what, panel in zip(("decode", "prefill of 512"), figure.subplots(1, 2), strict=True):
        panel.plot(*zip(*curves[what, False], strict=True), ".-", label="quiet")
        panel.plot(*zip(*curves[what, True], strict=True), "x", label="one core busy")
        set_batch_axis(panel, "threads")
        panel.set(title=what, ylabel="tokens/s", ylim=(0, None))
        panel.legend(loc="upper left")
    return figure


if __name__ == "__main__":
    plot(draw, __doc__)
