"""Resolves a command's arguments to a config, a warm start, directory names and a logger."""

import re
from collections.abc import Mapping, Sequence
from contextlib import closing
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from distmc.config import DEFAULT_PRESET, Config, load_config, load_read_options
from distmc.config.import_paths import get_default_options
from distmc.config.loading import override_config
from distmc.errors import DistmcError, redact_secrets
from distmc.io.sources import Data, fetch_source, is_location
from distmc.runtime.progress import ConsoleProgress, Progress
from distmc.storage.directory import StorageDirectory, create_temporary_directory
from distmc.storage.filesystem import Location

if TYPE_CHECKING:
    from distmc.inference.recommender import Recommender
    from distmc.pipeline.warm_start import WarmStart


def choose_run_directory(
    ratings: str, config: str | Path | None, settings: Mapping[str, Any], *suffixes: str
) -> str:
    """Return `runs/DATA-MODEL`, with a numeric suffix if that directory has a finished run.

    DATA is the file name of `ratings`, and MODEL the model name in `config` and `settings`.
    `suffixes` are appended with hyphens.
    """
    words = re.findall(r"\w+", Path(redact_secrets(ratings)).name.partition(".")[0])
    model_name = [_fetch_config(config, settings).model.name] if config else []
    stem = "-".join([*words, *model_name, *suffixes])
    names = (f"runs/{stem}-{number}" if number > 1 else f"runs/{stem}" for number in count(1))
    return next(name for name in names if not StorageDirectory(name).has_entry("metrics.json"))


def make_labels(sources: Sequence[Data]) -> list[str]:
    """Return a unique label per source, valid as a directory name and as a spreadsheet cell.

    Raises `DistmcError` if two of `sources` have the same path, ignoring file extensions.
    """
    numbered = enumerate(sources, 1)
    paths = [redact_secrets(str(s)) if is_location(s) else f"frame-{n}" for n, s in numbered]
    parts = [re.sub(r"(\.[a-z]\w{0,6}){1,2}$", "", path).rstrip("/").split("/") for path in paths]
    for depth in range(1, max(map(len, parts)) + 1):
        labels = ["-".join(re.findall(r"\w+", " ".join(p[-depth:]))) or "data" for p in parts]
        if len(set(labels)) == len(labels):
            return labels
    raise DistmcError(f"cannot create unique labels for these paths: {', '.join(paths)}")


def _fetch_config(config: str | Path, settings: Mapping[str, Any]) -> Config:
    """Load a preset, a file or a URI, such as a config.yaml or best.yaml in an object store."""
    if "://" not in str(config):
        return load_config(config, settings)
    with create_temporary_directory() as directory:
        source = fetch_source(config, directory)
        if len(source.files) > 1:
            raise DistmcError(f"config {config} must be one file")
        return load_config(source.files[0].path, settings)


def resolve_config(
    config: str | Path | None,
    settings: Mapping[str, Any] | None,
    read_options: Mapping[str, Any],
    shortcuts: Mapping[str, Any],
    warm_start: "WarmStart | None" = None,
) -> Config:
    """Load `config`, which defaults to that of `warm_start` or else to the default preset.

    `settings` override the config, and are overridden by the values of `read_options` and
    `shortcuts` that are not None. The default options of a custom module are made explicit.
    """
    flags = {f"data.read.{k}": v for k, v in load_read_options(read_options)} | dict(shortcuts)
    overrides = dict(settings or {}) | {k: v for k, v in flags.items() if v is not None}
    if warm_start and config is None:
        resolved = override_config(warm_start.config, overrides)
    else:
        resolved = _fetch_config(config or DEFAULT_PRESET, overrides)
    if warm_start:
        warm_start.require_same_models(resolved)
    # This imports custom modules, which must happen before Ray starts and receives their paths.
    values = resolved.to_flat_dict()
    defaults = {
        f"{key.removesuffix('module')}options.{name}": value
        for key, module in values.items()
        if re.fullmatch(r"(model\.members\.[^.]+\.)?model\.module", key)
        for name, value in get_default_options(module).items()
    }
    options = {name: values.get(name, default) for name, default in defaults.items()}
    return override_config(resolved, options) if options else resolved


def load_warm_start(run: "Location | Recommender | None", trusted: bool) -> "WarmStart | None":
    """Load `run`, the model of `--from`. A saved model with custom code requires `trusted`."""
    if run is None:
        return None
    from distmc.inference.artifact import ModelArtifact
    from distmc.pipeline.warm_start import WarmStart

    if not isinstance(run, str | Path):
        return WarmStart(run.artifact)
    (artifact := ModelArtifact.load(run)).require_trust(run, trusted)
    return WarmStart(artifact)


def open_progress(quiet: bool) -> closing[Progress]:
    """Return a context manager for progress output to stderr, or for no output if `quiet`."""
    return closing(Progress() if quiet else ConsoleProgress())
