"""Merges presets, YAML files and overrides into a validated `Config`."""

import difflib
from collections.abc import Callable, Mapping
from functools import partial, reduce
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from distmc.config.import_paths import parse_import_path
from distmc.config.schema import Config, MemberSettings, ReadOptions, flatten_mapping
from distmc.errors import DistmcError

DEFAULT_PRESET = "mccl"
MEMBER_PREFIX = "model.members."
# Maps a setting to the (name, value) that disables its automatic scaling. That value is applied
# whenever the setting is given explicitly.
_PINNED_SETTINGS = {
    "training.batch_size": ("training.grow_with_workers", False),
    "training.epochs": ("training.min_passes", 0),
    "training.epoch_examples": ("training.min_passes", 0),
}

Values = dict[str, Any]  # keyed by dotted name


def find_presets() -> dict[str, Path]:
    """Return the YAML file of each preset, by name."""
    package = Path(__file__).parent.parent
    # `configs/` is inside the package in a wheel, and next to it in a checkout.
    root = package if (package / "configs").is_dir() else package.parent
    return {path.stem: path for path in sorted((root / "configs").glob("*.yaml"))}


def load_config(
    source: str | Path = DEFAULT_PRESET, overrides: Mapping[str, Any] | None = None
) -> Config:
    """Load and validate a config.

    Args:
        source: A preset name, the path of a YAML file, or the import path of a custom model.
        overrides: Settings that take precedence over `source`, nested or keyed by dotted name.

    Raises:
        DistmcError: `source` cannot be read, or a setting is unknown or invalid.
    """
    return _build_config(_read_source(str(source), ()), overrides or {})


def load_read_options(keywords: Mapping[str, Any]) -> ReadOptions:
    """Validate the read options that were passed to an API function as keyword arguments.

    Raises `TypeError` for an unknown keyword and `DistmcError` for an invalid value.
    """
    if unknown := keywords.keys() - ReadOptions.model_fields:
        raise TypeError(f"unexpected keyword argument {unknown.pop()!r}")
    try:
        return ReadOptions.model_validate(keywords)
    except ValidationError as error:
        raise DistmcError(_format_error(error.errors()[0], {})) from None


def override_config(config: Config, overrides: Mapping[str, Any]) -> Config:
    """Return a validated copy of `config` with `overrides` applied, as in `load_config`."""
    return _build_config(config.to_flat_dict(), overrides)


def _build_config(base: Values, overrides: Mapping[str, Any]) -> Config:
    values = _merge_values(base, dict(flatten_mapping(overrides)), partial(_read_source, stack=()))
    try:
        return Config.model_validate(_unflatten_values(values))
    except ValidationError as error:
        raise DistmcError(_format_error(error.errors()[0], values)) from None


def read_yaml(path: Path, name: str) -> dict[str, Any]:
    """Parse `path` as a YAML mapping. `name` identifies the file in error messages."""
    try:
        content = yaml.safe_load(path.read_bytes()) or {}
    except yaml.YAMLError as error:
        raise DistmcError(f"{name} is not valid YAML: {error}") from None
    if not isinstance(content, dict):
        raise DistmcError(f"{name} must hold a mapping of `name: value` settings")
    return content


def _read_source(source: str, stack: tuple[Path, ...]) -> Values:
    """Read `source` and resolve `extends`. `stack` lists the files being read, to detect cycles."""
    presets = find_presets()
    path = presets.get(source) or Path(source).expanduser().resolve()
    if not path.is_file():
        if module := parse_import_path(source):
            return _read_source("custom", stack) | {"model.module": module}
        raise DistmcError(
            f"config {source!r} is neither a file nor a preset ({', '.join(presets)}), "
            "nor an import path such as my_models:Net"
        )
    if path in stack:
        raise DistmcError(f"config {source} extends itself")
    values = dict(flatten_mapping(read_yaml(path, f"config {source}")))

    def read_base(base: str) -> Values:
        sibling = path.parent / base
        return _read_source(str(sibling) if sibling.is_file() else base, (*stack, path))

    name = values.get("model.name", DEFAULT_PRESET)
    base = values.pop("extends", None if source in presets or name == "blend" else name)
    return _merge_values({} if base is None else read_base(str(base)), values, read_base)


def _merge_values(base: Values, changes: Values, read: Callable[[str], Values]) -> Values:
    """Return `base` updated with `changes`.

    `read` loads the config that a blend member extends.
    """
    base, changes = dict(base), dict(changes)
    for name in _list_members(changes):
        _init_member(name, base, changes, read)
    if members := _list_members(base):  # `training.*` and `sampling.*` apply to every member
        shared = {k: v for k, v in changes.items() if k.startswith(("training.", "sampling."))}
        expanded = {f"{MEMBER_PREFIX}{m}.{k}": v for m in members for k, v in shared.items()}
        changes = expanded | {k: v for k, v in changes.items() if k not in shared}
    pinned = {
        key.removesuffix(explicit) + adaptive: value
        for explicit, (adaptive, value) in _PINNED_SETTINGS.items()
        for key in changes
        if key.endswith(explicit)
    }
    return base | pinned | changes


def _list_members(values: Values) -> list[str]:
    return list(dict.fromkeys(key.split(".")[2] for key in values if key.startswith(MEMBER_PREFIX)))


def _init_member(name: str, base: Values, changes: Values, read: Callable[[str], Values]) -> None:
    """Copy the config that blend member `name` extends into `base`.

    If `changes` sets the member to null, remove the member from `base` instead.
    """
    key = MEMBER_PREFIX + name
    default = "" if name in _list_members(base) else changes.get(f"{key}.model.name", name)
    source = changes.pop(key, changes.pop(f"{key}.extends", default))
    if source == "":
        return
    for old in [old for old in base if old.startswith(f"{key}.")]:
        del base[old]
    for setting, value in ({} if source is None else read(str(source))).items():
        if setting.partition(".")[0] in MemberSettings.model_fields:
            base[f"{key}.{setting}"] = value


def _unflatten_values(flat: Values) -> Values:
    nested: Values = {}
    for name, value in flat.items():
        *sections, key = name.split(".")
        if any(other.startswith(f"{name}.") for other in flat):
            raise DistmcError(f"{name} cannot be both a value and a group of settings")
        reduce(lambda parent, child: parent.setdefault(child, {}), sections, nested)[key] = value
    return nested


def _format_error(error: Mapping[str, Any], values: Values) -> str:
    """Format a pydantic error. For an unknown setting, suggest the closest valid name."""
    name = ".".join(map(str, error["loc"]))
    if error["type"] != "extra_forbidden":
        assignment = "" if isinstance(error["input"], dict) else f" = {error['input']!r}"
        message = error["msg"].removeprefix("Value error, ")
        return f"setting {name}{assignment}: {message}" if name else message
    name = next(key for key in values if f"{key}.".startswith(f"{name}."))
    member_keys = [f"{MEMBER_PREFIX}{member}.{name}" for member in _list_members(values)]
    if matches := [key for key in member_keys if key in values]:
        return f"{name} belongs to a member of the blend; did you mean {matches[0]}?"
    presets = {preset: load_config(preset).to_flat_dict() for preset in find_presets()}
    if owners := [preset for preset, settings in presets.items() if name in settings]:
        return f"{name} is a setting of {', '.join(owners)} alone; --config selects the model"
    names = sorted({key for settings in presets.values() for key in settings}, key=len)
    matches = [key for key in names if key.endswith(f".{name}")]
    matches += difflib.get_close_matches(name, names, n=1)
    return f"unknown setting {name}" + (f"; did you mean {matches[0]}?" if matches else "")
