"""Renders report.html for a run, a sweep or a comparison: self-contained, with no scripts."""

from pathlib import Path
from types import ModuleType

import jinja2
import yaml

from distmc.evaluation.comparison import Comparison
from distmc.reporting import comparison_plots, run_plots, sweep_plots, tables
from distmc.reporting.run_plots import Json
from distmc.tuning.sweep_state import SweepState


def render_sweep(state: SweepState, running: bool) -> str:
    """Return the HTML report of the sweep `state`. If `running`, the page reloads periodically."""
    fields = {"state": state, "running": running, "rows": state.build_leaderboard()}
    return _render_template("sweep.html", f"Sweep of {state.model}", sweep_plots, fields)


def render_run(config: str, history: list[Json], metrics: Json, details: Json) -> str:
    """Render a run's report from its config.yaml, history.jsonl, metrics.json and details.json."""
    model = yaml.safe_load(config)["model"]
    name, curves = model.get("module", model["name"]), {}
    for member, entry in metrics.get("members", {None: metrics}).items():
        records = [record for record in history if record.get("member") == member]
        curves[member] = run_plots.plot_learning_curves(records, entry["best_epoch"])
    models = {name: metrics} | {b: metrics[b] for b in ("biases", "trending") if b in metrics}
    rows = [(s, m, v[s]) for s in metrics["biases"] for m, v in models.items() if s in v]
    metric_names = dict.fromkeys(metric for *_, values in rows for metric in values)
    fields = {"name": name, "rows": rows, "metric_names": metric_names, "config": config}
    fields |= {"curves": curves, "details": details}
    return _render_template("run.html", f"Run of {name}", run_plots, fields)


def render_comparison(comparison: Comparison) -> str:
    """Return the HTML report of `comparison`: significance results, summary table and plots."""
    fields = {"comparison": comparison, "table": tables.build_summary_table(comparison)}
    return _render_template("comparison.html", "Comparison", comparison_plots, fields)


def _render_template(name: str, title: str, plots: ModuleType, fields: Json) -> str:
    """Render the template `name`, which selects and captions the plots of the module `plots`."""
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
    template = jinja2.Environment(loader=loader, autoescape=True).get_template(name)
    return template.render(title=title, plots=plots, **fields)
