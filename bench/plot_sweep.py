"""Plots the results of `./dev bench ternary-sweep --json FILE`: speed-up against batch size."""

import argparse
import json
import re
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    run = json.loads(arguments.results.read_text())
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
        panel.set_xscale("log", base=2)
        panel.xaxis.set_major_formatter("{x:.0f}")
        panel.set(title=f"{kind} activations", xlabel="tokens (M)")
        panel.grid(alpha=0.3)
    panels["int8"].set(ylabel="times as fast as dense", ylim=(0, None))
    panels["float"].legend(title="N x K", fontsize="small")
    figure.suptitle(run["machine"])
    figure.savefig(arguments.picture, dpi=100)


if __name__ == "__main__":
    main()
