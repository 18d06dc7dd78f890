"""Plots the results of `./dev bench engine-sweep --json FILE`: tokens/s against batch size."""

import re

from matplotlib.figure import Figure

from plot_sweep import Run, plot, set_batch_axis


def draw(run: Run) -> Figure:
    points = [
        (int(case[1]), result["microseconds"], result["peer_microseconds"])
        for result in run["results"]
        if (case := re.fullmatch(r".+, sweep, batch (\d+)", result["name"]))
    ]
    batches = [batch for batch, _, _ in points]
    figure = Figure(figsize=(7, 4), layout="constrained")
    panel = figure.subplots()
    limits = [batch / floor * 1e6 for batch, _, floor in points]
    panel.plot(batches, limits, "k--", linewidth=1, label="bandwidth limit")
    panel.plot(batches, [batch / step * 1e6 for batch, step, _ in points], ".-", label="trine")
    set_batch_axis(panel, "sequences in the batch")
    panel.set(yscale="log", ylabel="tokens/s in decode")
    panel.yaxis.set_major_formatter("{x:,.0f}")
    panel.legend()
    return figure


if __name__ == "__main__":
    plot(draw, __doc__)
