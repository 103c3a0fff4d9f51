"""SVG plots for a sweep's report."""

import itertools
import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from distmc.config.schema import get_metric_sign
from distmc.reporting.plot_style import BLUE, GRAY, ORANGE, render_svg, style_axes
from distmc.tuning.sweep_state import SweepState, Trial, format_value

STYLES: dict[str, dict[str, Any]] = {
    "pruned": {"color": GRAY, "marker": "x", "zorder": 2},
    "running": {"color": ORANGE, "marker": ">", "zorder": 3},
    "completed": {"color": BLUE, "marker": "o", "zorder": 4},
    "failed": {"color": "#cc79a7", "marker": "v", "zorder": 2},
    "base config": {"color": "#111111", "marker": "s", "zorder": 5},
    "best": {"color": "#d52b1e", "marker": "*", "zorder": 6, "markersize": 12},
}
PENALTIES = ("training.l2", "training.weight_decay", "training.sweep_decay")
DROPOUT = "model.dropout"
MAX_CATEGORIES = 8  # a numeric setting with more distinct values gets a continuous axis


def plot_learning_curves(state: SweepState) -> str:
    """Return an SVG of each trial's `state.metric` by epoch, colored by trial status."""
    figure = Figure((9.6, 4), layout="constrained")
    axes = figure.subplots()
    for trial in (trials := _list_evaluated_trials(state)):
        curve = trial.get_curve(state.metric)
        epochs, last = range(1, len(curve) + 1), [len(curve) - 1]
        axes.plot(epochs, curve, linewidth=1.2, markevery=last, **STYLES[_get_label(trial, state)])
    _set_y_range(axes, [value for trial in trials for value in trial.get_curve(state.metric)])
    axes.set(xlim=(0.5, state.epochs + 0.5), xlabel="epoch", ylabel=f"validation {state.metric}")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    labels = [label for label in STYLES if label in {_get_label(trial, state) for trial in trials}]
    axes.legend([Line2D([], [], **STYLES[label]) for label in labels], labels, frameon=False)
    return render_svg(figure)


def plot_metric_by_setting(state: SweepState) -> str:
    """Return an SVG with a scatter plot of `state.metric` against each swept setting."""
    trials = _list_evaluated_trials(state)
    names = list(trials[0].settings)
    rows, columns = math.ceil(len(names) / 3), min(len(names), 3)
    figure = Figure((3.2 * columns, 2.4 * rows))
    # Fixed margins, because automatic layout would dominate the rendering time.
    figure.subplots_adjust(0.24 / columns, 0.24 / rows, 0.98, 1 - 0.04 / rows, 0.08, 0.4)
    metric_values = [trial.get_metric(state.metric) or 0.0 for trial in trials]
    for index, name in enumerate(names):
        axes = figure.add_subplot(rows, columns, index + 1, xlabel=name)
        positions = _configure_x_axis(axes, [trial.settings[name] for trial in trials])
        for trial, x, y in zip(trials, positions, metric_values, strict=True):
            axes.plot(x, y, **STYLES[_get_label(trial, state)])
        _set_y_range(axes, metric_values)
        axes.tick_params(labelsize=8, labelleft=index % columns == 0)
        axes.set_ylabel("" if index % columns else state.metric)
    return render_svg(figure)


def plot_heatmap(state: SweepState) -> str | None:
    """Plot the best metric per dropout and weight penalty; return None unless both are swept."""
    trials = _list_evaluated_trials(state)
    penalty = next((name for name in PENALTIES if name in trials[0].settings), None)
    if penalty is None or DROPOUT not in trials[0].settings:
        return None
    rows, row_labels = _bin_values([trial.settings[DROPOUT] for trial in trials])
    columns, column_labels = _bin_values([trial.settings[penalty] for trial in trials])
    cells: dict[tuple[int, int], Trial] = {}
    for row, column, trial in sorted(
        zip(rows, columns, trials, strict=True),
        key=lambda cell: (cell[2].status != "completed", state.get_loss(cell[2])),
    ):
        cells.setdefault((row, column), trial)
    grid = np.full((len(row_labels), len(column_labels)), np.nan)
    for cell, trial in cells.items():
        grid[cell] = trial.get_metric(state.metric)
    figure = Figure((7.2, 4), layout="constrained")
    axes = figure.subplots()
    colormap = "YlGnBu" if get_metric_sign(state.metric) > 0 else "YlGnBu_r"
    low, high = _compute_inlier_range(grid[np.isfinite(grid)].tolist())
    mesh = axes.pcolormesh(grid, cmap=colormap, vmin=low, vmax=high, alpha=0.55, edgecolors="white")
    for (row, column), trial in cells.items():
        is_completed = trial.status == "completed"
        text = f"{grid[row, column]:.4f}" if is_completed else f"({grid[row, column]:.4f})"
        weight = "bold" if is_completed else "normal"
        axes.text(column + 0.5, row + 0.4, text, ha="center", va="center", size=8, weight=weight)
        if trial is state.best_trial:
            axes.plot(column + 0.5, row + 0.75, **STYLES["best"])
    axes.set_xticks(np.arange(len(column_labels)) + 0.5, column_labels, size=8)
    axes.set_yticks(np.arange(len(row_labels)) + 0.5, row_labels, size=8)
    axes.set(xlabel=penalty, ylabel=DROPOUT)
    figure.colorbar(mesh, label=f"validation {state.metric}")
    return render_svg(figure)


def _list_evaluated_trials(state: SweepState) -> list[Trial]:
    return [trial for trial in state.trials if trial.history]


def _get_label(trial: Trial, state: SweepState) -> str:
    return "best" if trial is state.best_trial else trial.status if trial.number else "base config"


def _compute_inlier_range(values: list[float]) -> tuple[float, float]:
    """Return the range of `values`, clipped to Tukey's outer fences to exclude outliers."""
    q1, q3 = np.quantile(values, [0.25, 0.75])
    margin = 3 * (q3 - q1)
    return max(min(values), q1 - margin), min(max(values), q3 + margin)


def _set_y_range(axes: Axes, values: list[float]) -> None:
    low, high = _compute_inlier_range(values)
    margin = 0.06 * (high - low) or 0.01
    style_axes(axes).set_ylim(low - margin, high + margin)


def _is_logarithmic(values: list[float]) -> bool:
    return min(values) > 0 and max(values) / min(values) >= 10


def _find_categories(values: list[Any]) -> list[Any] | None:
    """Return the sorted distinct `values`, or None if they are over `MAX_CATEGORIES` numbers."""
    distinct = sorted({repr(value): value for value in values}.values())
    is_continuous = len(distinct) > MAX_CATEGORIES and isinstance(distinct[0], int | float)
    return None if is_continuous else distinct


def _configure_x_axis(axes: Axes, values: list[Any]) -> list[float]:
    """Make the x axis categorical, linear or logarithmic; return the coordinates of `values`."""
    if (categories := _find_categories(values)) is None:
        if _is_logarithmic(values):
            axes.set_xscale("log")
        else:
            axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.minorticks_off()
        return values
    labels = [format_value(category).replace(", ", " ") for category in categories]
    axes.set_xticks(range(len(categories)), labels)
    axes.set_xlim(-0.5, len(categories) - 0.5)
    return [categories.index(value) for value in values]


def _bin_values(values: list[float]) -> tuple[list[int], list[str]]:
    """Return the bin index of each value and the label of each bin."""
    if (categories := _find_categories(values)) is not None:
        return [categories.index(value) for value in values], list(map(format_value, categories))
    make_edges: Any = np.geomspace if _is_logarithmic(values) else np.linspace
    edges = make_edges(min(values), max(values), 6)
    labels = [f"{low:.2g} to\n{high:.2g}" for low, high in itertools.pairwise(edges)]
    return np.digitize(values, edges[1:-1]).tolist(), labels
