"""Search spaces: the settings that a sweep varies, its search algorithm and its pruning options."""

import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from distmc.config.base import Settings
from distmc.config.loading import find_presets, override_config, read_yaml
from distmc.config.schema import Config
from distmc.errors import DistmcError

# Prefixes of the settings that a sweep cannot vary, and the reason for the error message.
_FIXED_SETTINGS = {
    ("seed", "data."): "all trials share one split of the ratings",
    ("training.epochs", "training.epoch_examples", "training.schedule"): (
        "all trials share one schedule, so that their epochs can be compared"
    ),
    ("training.min_passes", "training.minutes"): "every trial runs one complete cycle",
    ("training.monitor", "sampling.negatives"): "all trials share one validation metric",
    ("model.name",): "--config chooses the model",
    ("evaluation.", "recovery.", "gpu.", "sampling.budget_gib"): "it does not change the model",
}


class Range(Settings):
    """A closed interval, sampled uniformly or, with `log`, log-uniformly."""

    low: float
    high: float
    log: bool = False
    whole: bool = False  # set by `load_space` for an integer setting

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        if self.low >= self.high or (self.log and self.low <= 0):
            raise ValueError("low must be below high, and above 0 for a log range")
        return self

    def interpolate(self, fraction: float) -> float:
        """Map `fraction` in [0, 1] to a rounded value in the range."""
        low, high = (math.log(bound) if self.log else bound for bound in (self.low, self.high))
        value = low + fraction * (high - low)
        return self.round_value(math.exp(value) if self.log else value)

    def round_value(self, value: float) -> float:
        """Round to three significant digits and clip; an integer range then rounds to an int."""
        value = min(max(float(f"{value:.3g}"), self.low), self.high)
        return round(value) if self.whole else value


class SearchSpace(Settings):
    settings: Annotated[dict[str, list[Any] | Range], Field(min_length=1)]
    search: Literal["random", "grid", "optuna"] = "random"
    prune: bool = True
    # Fraction of the epochs before the first ASHA rung. It must exceed the 5% warm-up.
    grace: Annotated[float, Field(ge=0.1, le=0.5)] = 0.1
    reduction: Annotated[int, Field(ge=2)] = 3  # 1 in `reduction` trials is promoted at each rung


def list_spaces() -> dict[str, Path]:
    """Return the paths of the built-in search spaces, by name."""
    directory = next(iter(find_presets().values())).parent / "spaces"
    return {path.stem: path for path in sorted(directory.glob("*.yaml"))}


def load_space(
    source: str | Path | Mapping[str, Any] | None,
    base: Config,
    pinned: Collection[str],
    **options: Any,
) -> SearchSpace:
    """Load a search space, drop the `pinned` settings, and validate the rest against `base`.

    `source` is a built-in name, a YAML file, a mapping, or None for the model's built-in space.
    `options` override its top-level fields. Raises `DistmcError` if the space is invalid.
    """
    if base.is_blend:
        raise DistmcError("a blend is tuned one member at a time; list their best.yaml as members")
    source = base.model.name if source is None else source
    label = "the space" if isinstance(source, Mapping) else f"space {source}"
    content = source if isinstance(source, Mapping) else read_yaml(_find_space(str(source)), label)
    try:
        space = SearchSpace.model_validate({**content, **options})
        free = {k: _parse_domain(k, v, base) for k, v in space.settings.items() if k not in pinned}
        if not free:
            raise DistmcError("--set fixes all of its settings")
        if space.search == "grid" and any(isinstance(v, Range) for v in free.values()):
            raise DistmcError("a grid needs a list of values for every setting, not a range")
    except ValidationError as error:
        raise DistmcError(f"{label}: {_format_error(error.errors()[-1])}") from None
    except DistmcError as error:
        raise DistmcError(f"{label}: {error}") from None
    return space.model_copy(update={"settings": free})


def _format_error(error: Mapping[str, Any]) -> str:
    location = [str(key) for key in error["loc"]]
    if location[0] == "settings" and len(location) > 1:
        if error["type"] == "value_error":
            return f"{location[1]}: {error['msg'].removeprefix('Value error, ')}"
        return f"{location[1]}: expected a dotted name with a list of values or {{low: …, high: …}}"
    is_misplaced = location[0].partition(".")[0] in Config.model_fields
    return f"{location[0]}: {'list it under `settings`' if is_misplaced else error['msg']}"


def _find_space(source: str) -> Path:
    spaces = list_spaces()
    if not (path := spaces.get(source) or Path(source).expanduser()).is_file():
        raise DistmcError(f"space {source!r} is neither a file nor one of {', '.join(spaces)}")
    return path


def _parse_domain(name: str, domain: list[Any] | Range, base: Config) -> list[Any] | Range:
    """Validate `domain`, and coerce its values as the config does: YAML reads 1e-6 as a string."""
    for prefixes, reason in _FIXED_SETTINGS.items():
        if name.startswith(prefixes):
            raise DistmcError(f"{name} cannot vary, because {reason}")
    unused = ("sampling.",) * ("subgraphs" not in base.model.input_type)
    if name.startswith(unused + ("training.",) * (not base.model.uses_gradients)):
        raise DistmcError(f"{name} has no effect on {base.model.name}")
    if name.startswith("model.options.") and name not in base.to_flat_dict():
        raise DistmcError(f"{name} has no value for the first trial; set it in the config")
    if isinstance(domain, Range):
        domain = domain.model_copy(update={"whole": type(base.to_flat_dict().get(name)) is int})
        for fraction in (0, 1):
            override_config(base, {name: domain.interpolate(fraction)})
        return domain
    if not domain or any(isinstance(value, Mapping) for value in domain):
        raise DistmcError(f"{name} has no values, or has mappings as values")
    values = [override_config(base, {name: value}).to_flat_dict()[name] for value in domain]
    return [value for index, value in enumerate(values) if value not in values[:index]]
