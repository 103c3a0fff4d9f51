"""SVG plots for a comparison's report."""

import numpy as np

from distmc.evaluation.comparison import Comparison
from distmc.reporting.plot_style import BLUE, GRAY, create_panels, render_svg


def plot_differences(comparison: Comparison) -> str:
    """Plot each config's error difference from the best config, with a panel per data set."""
    datasets, configs = comparison.list_values("data"), comparison.list_values("config")
    panels = create_panels([_escape_label(data) for data in datasets], 2, 1.1 + 0.3 * len(configs))
    panels[0].figure.subplots_adjust(left=0.16 * 2 / min(len(datasets), 2), wspace=0.5)
    for axes, data in zip(panels, datasets, strict=True):
        summaries = [summary for summary in comparison.summaries if summary.data == data]
        for row, summary in enumerate(summaries):
            estimate, *bounds = summary.gap or (0, 0, 0)
            color = GRAY if summary.verdict == "behind" else BLUE
            axes.plot(bounds, [row, row], "-", estimate, row, "o", c=color)
        axes.axvline(0, c="#111111", lw=0.8)
        axes.set_yticks(range(len(summaries)), [_escape_label(s.config) for s in summaries])
        axes.set(ylim=(len(summaries) - 0.5, -0.5), xlabel=f"{comparison.metric} minus the best")
    return render_svg(panels[0])


def plot_critical_difference(comparison: Comparison) -> str | None:
    """Plot the critical difference diagram, or return None if there is no Friedman test."""
    if (ranking := comparison.ranking) is None:
        return None
    order, configs = np.argsort(ranking.ranks), comparison.list_values("config")
    ranks, difference = np.array(ranking.ranks)[order], ranking.critical_difference
    # A clique is a maximal interval of models whose mean ranks do not differ significantly.
    ends = ranks.searchsorted(ranks + difference) - 1
    cliques = [(a, b) for a, b in enumerate(ends) if b > a and (a == 0 or b > ends[a - 1])]
    row_count = len(ranks) + len(cliques)
    (axes,) = create_panels([f"Critical difference: {difference:.2f}"], 1, 1.3 + 0.25 * row_count)
    for row, clique in enumerate(cliques):
        axes.plot(ranks[list(clique)], [row, row], c=BLUE, lw=4, solid_capstyle="round")
    for row, (rank, index) in enumerate(zip(ranks[::-1], order[::-1], strict=True), len(cliques)):
        axes.plot([rank, rank], [-1, row], c=GRAY, lw=1, zorder=0)
        axes.text(rank, row, f" {_escape_label(configs[index])} ({rank:.2f})", size=9, va="center")
    axes.set(xlim=(0.8, 1.25 * len(ranks)), ylim=(row_count, -1), yticks=[])
    axes.set(xticks=range(1, len(ranks) + 1), xlabel="mean rank")
    axes.spines["left"].set_visible(False)
    return render_svg(axes)


def _escape_label(name: str) -> str:
    return name.replace("$", r"\$")  # Matplotlib parses $...$ as mathtext
