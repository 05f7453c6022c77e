"""The chart of drain rates."""

import matplotlib.pyplot as plt

from benchmarks.harness import ROOT
from benchmarks.servers import TITLES


def draw(rates):
    """`rates` has the jobs a second of each library, by store."""
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tarry"})
    heights = [len(libraries) for libraries in rates.values()]
    figure, panels = plt.subplots(
        len(rates), figsize=(7.5, 1.6 + 0.3 * sum(heights)), sharex=True, squeeze=False,
        height_ratios=heights, layout="constrained",
    )  # fmt: skip
    for (store, libraries), (panel,) in zip(rates.items(), panels, strict=True):
        names = sorted(libraries, key=libraries.get)
        colours = ["#0f766e" if name.startswith("tarry") else "#94a3b8" for name in names]
        bars = panel.barh(names, [libraries[name] for name in names], color=colours)
        panel.bar_label(bars, fmt="{:,.0f}", padding=4)
        panel.set_title(TITLES[store], loc="left", fontweight="bold", fontsize=10)
        panel.margins(x=0.12)
        panel.spines[["top", "right"]].set_visible(False)
    panel.set_xlabel("No-op jobs drained a second")
    figure.savefig(ROOT / "docs/images/drain.svg", metadata={"Date": None, "Creator": None})
