"""Groups of command-line options. Each option maps to a keyword argument in `distmc.api`."""

from collections.abc import Callable
from functools import partial, wraps
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import yaml
from typer import Option

from distmc.errors import DistmcError

Command = Callable[..., None]


def _make_flag(flag: str, text: str, dtype: Any = str, **settings: Any) -> Parameter:
    """Return the `inspect.Parameter` of the option `flag`, with the help text `text`.

    `settings` are keywords of `typer.Option`, or the parameter's `name` or `default`.
    """
    name = settings.pop("name", flag.removeprefix("--").replace("-", "_"))
    default = settings.pop("default", None)
    annotation = Annotated[dtype | None, Option(flag, help=text, **settings)]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


_make_sweep_flag = partial(_make_flag, rich_help_panel="Sweep")
_make_read_flag = partial(_make_flag, rich_help_panel="Reading", metavar="COLUMN")

_DEVICE = _make_flag(
    "--device", "Device to run the model on.", metavar="auto|cpu|cuda", default="auto"
)
_ALLOW_CODE = _make_flag("--allow-code", "Allow importing a custom model's module.", bool)

RUN = [
    _make_flag("--valid", "Validation ratings; RATINGS is then not split.", metavar="FILE"),
    _make_flag("--test", "Test ratings.", metavar="FILE"),
    _make_flag(
        "--config",
        "A YAML file; a preset: mccl, deep-mmmf, bpmf, best, mccl-paper, deep-mmmf-paper; "
        "a baseline: biases, popularity, trending, ease, igmc, kgmc, sgl, simgcl, mmmf, e-mmmf, "
        "hmf, pmf, autorec, dmf, ncf; or a custom PyG module, as in my_models:Net.",
        metavar="NAME|FILE",
        show_default="mccl",
    ),
    _make_flag("--out", "The run directory.", metavar="URI", show_default="runs/DATA-MODEL"),
    _make_flag("--shards", "Reusable shard directory.", metavar="URI", show_default="OUT/shards"),
    _make_flag("--seed", "Seeds the split, the samples and the weights.", int),
    _make_flag("--refit", "After evaluation, retrain on all ratings.", bool),
]
TRAINING = [
    _make_flag("--epochs", "Maximum epochs; early stopping may end sooner.", int),
    _DEVICE,
    _make_flag("--overwrite", "Replace the run in OUT.", bool),
    _make_flag(
        "--set",
        "Override a setting, as in model.width=32.",
        list[str],
        name="settings",
        metavar="KEY=VALUE",
    ),
]
SINGLE_RUN = [
    _make_flag("--minutes", "Limit on the training time; validation may end it sooner.", float),
    _make_flag(
        "--from", "Warm-start from RUN's weights and config.", name="start_from", metavar="RUN"
    ),
    _ALLOW_CODE,
    _make_flag(
        "--workers", "More than one trains under Ray.", int, show_default="one per GPU, or 1"
    ),
]
SWEEP = [
    _make_flag("--workers", "Workers per trial.", int, default=1),
    _make_sweep_flag("--space", "Search space.", metavar="NAME|FILE", show_default="the model's"),
    _make_sweep_flag("--trials", "Maximum trials.", int, show_default="16, or the grid"),
    _make_sweep_flag("--minutes", "Time budget; the first trial always finishes.", float),
    _make_sweep_flag("--metric", "Validation metric.", metavar="rmse|mae|nmae|mrr|mrr@10|ndcg"),
    _make_sweep_flag("--search", "Search algorithm.", metavar="random|grid|optuna"),
    _make_sweep_flag(
        "--prune/--no-prune", "Prune with ASHA.", bool, name="prune", show_default="prune"
    ),
    _make_sweep_flag(
        "--gpu-share", "GPU fraction per trial: 0.25 runs four per GPU.", float, default=1
    ),
]
COMPARISON = [
    _make_flag("--seeds", "Number of seeds, each with its own split.", int, default=3),
    _make_flag("--metric", "Ranks the configs.", metavar="rmse|mae|nmae", default="rmse"),
    _make_flag("--protocols", "Any of 5-core, weak, strong, time and ranking.", metavar="A,B"),
]
INFERENCE = [
    _make_flag("--history", "Ratings made since training, by new or known users.", metavar="FILE"),
    _make_flag("--alone", "MCCL, IGMC: replace the model's graph with the history.", bool),
    _DEVICE,
    _ALLOW_CODE,
]
RECOMMENDATION = [
    _make_flag("--users", "Target users; by default, all.", metavar="FILE"),
    _make_flag("--top", "Number of items per user.", int, metavar="K", default=10),
    _make_flag("--at", "Request time: epoch or ISO 8601.", metavar="TIME"),
    _make_flag("--allow", "Recommend only these items.", metavar="FILE"),
    _make_flag("--block", "Never recommend these items.", metavar="FILE"),
    _make_flag(
        "--candidates",
        "Candidates to rank beyond K, if retrieval is inexact.",
        int,
        show_default="500",
    ),
]
SERVER = [
    _make_flag("--host", "A non-loopback address requires a token.", default="127.0.0.1"),
    _make_flag("--port", "0 selects a free port.", int, default=8000),
    _make_flag("--token", "Required bearer token.", envvar="DISTMC_TOKEN"),
]
READING = [
    _make_read_flag("--user", "The user column, by header or 1-based position."),
    _make_read_flag("--item", "The item column, by header or 1-based position."),
    _make_read_flag("--rating", "The rating column, by header or 1-based position."),
    _make_read_flag("--time", "The time column, by header or 1-based position, or none."),
    _make_read_flag("--text", "The review text column, which kgmc trains on."),
    _make_read_flag("--unrated", 'Ratings that mean "not rated", such as -1,99.', metavar="VALUES"),
    _make_read_flag(
        "--dates", "Field order of dates like 01/02/2024.", metavar="day-first|month-first"
    ),
    _make_read_flag("--encoding", "Encoding of text files, such as cp1252.", metavar="NAME"),
    _make_read_flag("--sheet", "Worksheet of an xlsx file.", metavar="NAME"),
]


def add_options(options: list[Parameter]) -> Callable[[Command], Command]:
    """Return a decorator that replaces a command's trailing `**` parameter with `options`.

    Options whose value is None are not passed to the command, so the defaults of `distmc.api`
    apply to them. `settings` is passed as a parsed mapping.
    """

    def decorate_command(command: Command) -> Command:
        @wraps(command)
        def call_command(**arguments: Any) -> None:
            if "settings" in arguments:
                arguments["settings"] = _parse_assignments(arguments["settings"])
            command(**{name: value for name, value in arguments.items() if value is not None})

        *parameters, _ = signature(command).parameters.values()
        call_command.__signature__ = Signature([*parameters, *options])  # type: ignore[attr-defined]
        return call_command

    return decorate_command


def _parse_assignments(assignments: list[str] | None) -> dict[str, Any]:
    """Parse `--set KEY=VALUE` arguments, whose values are YAML, into config overrides."""
    settings = {}
    for assignment in assignments or []:
        name, equals, value = assignment.partition("=")
        if not equals:
            raise DistmcError(f"--set {assignment}: expected KEY=VALUE")
        try:
            settings[name.strip()] = yaml.safe_load(value)
        except yaml.YAMLError:
            raise DistmcError(f"--set {assignment}: the value is not valid YAML") from None
    return settings
