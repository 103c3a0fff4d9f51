"""SVG plots for a run's report, from history.jsonl and details.json."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.ticker import MaxNLocator

from distmc.reporting.plot_style import BLUE, GRAY, ORANGE, add_legend, create_panels, render_svg

MIN_BIN_SIZE = 20  # degree bins with fewer ratings are not plotted

Json = dict[str, Any]


def plot_learning_curves(records: list[Json], best_epoch: int) -> str:
    """Return an SVG of RMSE and each loss term in `records`, with a line at `best_epoch`."""
    terms = [name for name in records[0] if name.startswith("train_loss_")]
    first, *rest = create_panels(["RMSE", *(n.removeprefix("train_loss_") for n in terms)], 4, 2.2)
    epochs = [record["epoch"] for record in records]
    for name, color in (("train", GRAY), ("valid", BLUE)):
        first.plot(epochs, [r[f"{name}_rmse"] for r in records], ".-", c=color, label=name)
    add_legend(first)
    for axes, name in zip(rest, terms, strict=True):
        axes.plot(epochs, [record[name] for record in records], ".-", c=GRAY)
    for axes in (first, *rest):
        axes.axvline(best_epoch, c=ORANGE, lw=1, zorder=0)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    return render_svg(first)


def plot_calibration_and_confusion(details: Json) -> str:
    """Return an SVG of the calibration curve and the confusion matrix in `details`."""
    left, right = create_panels(["Calibration", "Confusion, % of each rating"], 2, 3.8)
    bins, levels = details["calibration"], details["levels"]
    left.plot(*[[levels[0], levels[-1]]] * 2, c=GRAY, lw=1)
    left.plot(bins["prediction"], bins["rating"], "o-", c=BLUE)
    left.set(xlabel="mean prediction, by decile", ylabel="mean rating")

    counts = np.array(details["confusion"])
    percentages = 100 * counts / counts.sum(1, keepdims=True).clip(1)
    right.pcolormesh(percentages, cmap="Blues", vmin=0, vmax=160, edgecolors="white")
    for (row, column), percent in np.ndenumerate(percentages):
        if percent >= 0.5:
            right.text(column + 0.5, row + 0.5, f"{percent:.0f}", ha="center", va="center", size=8)
    for axis in (right.xaxis, right.yaxis):
        axis.set_ticks(np.arange(len(levels)) + 0.5, [f"{level:.3g}" for level in levels])
    right.set(xlabel="predicted level", ylabel="rating")
    right.grid(False)
    return render_svg(left)


def plot_error_by_degree(details: Json) -> str:
    """Return an SVG of RMSE per user degree bin and item degree bin, from `details`."""
    titles = [f"RMSE by the {node_type}'s training ratings" for node_type in details["degrees"]]
    panels = create_panels(titles, 2, 3)
    for axes, bins in zip(panels, details["degrees"].values(), strict=True):
        bins = [group for group in bins if group["ratings"] >= MIN_BIN_SIZE] or bins
        for name, color in (("biases", GRAY), ("model", BLUE)):
            axes.plot([group[name] for group in bins], "o-", c=color, label=name)
        labels = [f"{group['from']:,}+\n({group['ratings']:,})" for group in bins]
        axes.set_xticks(range(len(bins)), labels)
    add_legend(panels[0])
    return render_svg(panels[0])


def plot_thresholds(example: Json) -> str:
    """Plot one user's ratings against their scores, with that user's ordinal thresholds."""
    (axes,) = create_panels([""], 1, 3)
    ratings, colormap = np.array(example["ratings"]), colormaps["viridis"]
    step = np.diff(np.unique(ratings)).min(initial=np.ptp(ratings) or 1)
    jitter = np.random.default_rng(0).uniform(-0.25, 0.25, len(ratings)) * step
    axes.scatter(example["scores"], ratings + jitter, 12, ratings, cmap=colormap, linewidths=0)
    for threshold in example["thresholds"]:
        axes.axvline(threshold, c="#111111", lw=1, ls="--")
    axes.set(xlabel="score", ylabel="rating")
    return render_svg(axes)
