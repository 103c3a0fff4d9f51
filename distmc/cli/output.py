"""Formatting of the summaries that the commands print."""

import shlex
import sys
from pathlib import Path
from shutil import which
from typing import TYPE_CHECKING, Any

from distmc.errors import escape_unprintable

if TYPE_CHECKING:
    from distmc.evaluation.comparison import Comparison
    from distmc.inference.recommender import Recommender

METRICS = ("rmse", "mae", "nmae")
RATING_OPTIONS = ("rating", "text", "unrated", "dates")  # omitted from the suggested command
BAR_WIDTH = 40  # characters in the histogram bar of the most frequent level


def format_training(model: "Recommender", out: str, pairs: str) -> str:
    """Format `model.metrics`, and a `predict` command for the run `out` and the file `pairs`."""
    metrics, options = model.metrics, model.config.data.read
    lines = ["", f"{'':26}" + "".join(f"{name.upper():>9}" for name in METRICS)]
    for split, baseline in metrics["biases"].items():
        for name, values in ((model.config.model.name, metrics[split]), ("biases only", baseline)):
            lines.append(f"{split:10}{name:16}" + "".join(f"{values[m]:9.4f}" for m in METRICS))
    for split in metrics["biases"]:
        trending = metrics.get("trending", {}).get(split, {})
        for name in (name for name in metrics[split] if "@" in name):
            suffix = f"  (trending {trending[name]:.4f})" if trending else ""
            lines.append(f"{split:10}{name:16}{metrics[split][name]:9.4f}{suffix}")
    argv = [_get_program_name(), "predict", out, pairs, "--out", f"{out}/predictions.csv"]
    argv += [f"--{key}={value}" for key, value in options if value and key not in RATING_OPTIONS]
    argv += ["--allow-code"] * bool(model.config.modules)
    if members := metrics.get("members"):
        detail = "as " + " + ".join(f"{m['weight']:.2f} {name}" for name, m in members.items())
    else:
        detail = f"with the weights of epoch {metrics['best_epoch']}"
    return "\n".join([*lines, "", f"Saved in {out}, {detail}. Next, try:", f"  {shlex.join(argv)}"])


def format_sweep(model: "Recommender", out: str) -> str:
    """Format the best trial's metric and settings. `out` is the sweep's output directory."""
    sweep = model.metrics["sweep"]
    first = "failed" if sweep["first"] is None else f"scored {sweep['first']:.4f}"
    return (
        f"\nThe best of {sweep['trials']} is trial {sweep['winner']}, with validation "
        f"{sweep['metric']} {sweep['best']:.4f}; the base config {first}.\n"
        + "".join(f"  {name}: {value}\n" for name, value in sweep["settings"].items())
        + f"See {out}/report.html, and reuse these settings with --config {out}/best.yaml\n"
    )


def format_comparison(comparison: "Comparison", out: str) -> str:
    """Format the summary table and significance results. `out` is the output directory."""
    from distmc.reporting.tables import build_summary_table

    table = build_summary_table(comparison)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    sentences = comparison.describe_significance()
    return "\n".join(["", *lines, "", *sentences, f"See {out}/report.html"])


def format_inspection(stats: dict[str, Any]) -> str:
    """Format `stats`, a result of `distmc.inspect`, as labeled rows with a rating histogram."""
    files = f"{stats['files']:,} files of " * (stats["files"] > 1)
    rows = [("format", files + stats["format"]), ("encoding", stats["encoding"])]
    rows += [("columns", ", ".join(f"{role} = {name}" for role, name in stats["columns"].items()))]
    rows += [("ignored", ", ".join(stats["ignored"])[:200])]
    rows += [(name, f"{stats[name]:,}") for name in ("ratings", "duplicates", "incomplete")]
    for name, degrees in stats["degrees"].items():
        template = "with {min:,} to {max:,} ratings each; median {median:,}, mean {mean:,.1f}"
        rows.append((f"{name}s", f"{stats[f'{name}s']:,}, {template.format_map(degrees)}"))
    if span := stats["time"]:
        missing_count = stats["ratings"] - span["ratings"]
        rows += [("time", "{first} to {last}".format_map(span))]
        rows += [("untimed", missing_count and f"{missing_count:,}")]
    rows.append(("mean", f"{stats['mean']:.4f}"))
    label, max_count = "levels", max(stats["histogram"])
    for level, count in zip(stats["levels"], stats["histogram"], strict=True):
        bar = "#" * (BAR_WIDTH * count // max_count)
        rows.append((label, f"{level:<8g}{count:>{len(f'{max_count:,}')},} {bar}"))
        label = ""
    rows += [("note", warning) for warning in stats["remarks"]]
    lines = (f"{name:12}{escape_unprintable(value)}".rstrip() for name, value in rows if value)
    return "\n".join(lines)


def format_diagnostics(report: dict[str, Any]) -> str:
    """Format `report`, a result of `distmc.doctor`, as labeled rows."""
    rows = [*report["versions"].items(), ("devices", ", ".join(report["devices"]))]
    rows += [("threads", ", ".join(f"{n} {count}" for n, count in report["threads"].items()))]
    rows += [("cache", report["cache"])]
    rows += [("storage", f"{uri}: {status}") for uri, status in report["storage"].items()]
    for name, node in report["nodes"].items():
        cpus, gpus, memory = (node["resources"][key] for key in ("CPU", "GPU", "memory"))
        fields = [f"{cpus:g} CPUs", f"{gpus:g} GPUs", f"{memory / 2**30:.0f} GiB"]
        fields += [f"{uri}: {status}" for uri, status in node.get("storage", {}).items()]
        rows.append((f"node {name}", ", ".join(fields)))
    if not report["nodes"]:
        rows.append(("cluster", "not connected; set RAY_ADDRESS to join one"))
    return "\n".join(f"{name:17}{value}" for name, value in rows)


def _get_program_name() -> str:
    """Return a command that runs distmc, even if its virtual environment is not activated."""
    path = Path(sys.argv[0])
    return "distmc" if which("distmc") or path.name != "distmc" else str(path)
