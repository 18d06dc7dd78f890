"""Plots the results of `./dev bench ternary-sweep --json FILE`: speed-up against batch size."""

import argparse
import json
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

Run = dict[str, Any]


def plot(draw: Callable[[Run], Figure], description: str | None) -> None:
    """The command line of a script that draws a run's results."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    run = json.loads(arguments.results.read_text())
    figure = draw(run)
    figure.suptitle(run["machine"])
    figure.savefig(arguments.picture, dpi=100)


def set_batch_axis(panel: Axes, label: str) -> None:
    panel.set_xscale("log", base=2)
    panel.xaxis.set_major_formatter("{x:.0f}")
    panel.set_xlabel(label)
    panel.grid(alpha=0.3)


def draw(run: Run) -> Figure:
    curves = defaultdict(list)
    for result in run["results"]:
        if case := re.fullmatch(r"ternary (.+), M=(\d+), (\w+)", result["name"]):
            speed_up = result["peer_microseconds"] / result["microseconds"]
            curves[case[3], case[1]].append((int(case[2]), speed_up))

    figure = Figure(figsize=(10, 4), layout="constrained")
    panels = dict(zip(("int8", "float"), figure.subplots(1, 2, sharey=True), strict=True))
    for (kind, shape), points in curves.items():
        panels[kind].plot(*zip(*points, strict=True), marker=".", linewidth=1, label=shape)
    for kind, panel in panels.items():
        panel.axhline(1, color="black", linewidth=0.8)
        panel.set_title(f"{kind} activations")
        set_batch_axis(panel, "tokens (M)")
    panels["int8"].set(ylabel="times as fast as dense", ylim=(0, None))
    panels["float"].legend(title="N x K", fontsize="small")
    return figure


if __name__ == "__main__":
    plot(draw, __doc__)
