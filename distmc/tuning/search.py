"""Enumerates and samples the settings of a search space."""

import itertools
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import numpy as np

from distmc.config import Config
from distmc.config.loading import override_config
from distmc.errors import DistmcError
from distmc.tuning.search_space import Range, SearchSpace

MAX_DRAWS = 200  # the space counts as exhausted after this many consecutive duplicates
VALIDATION_DRAW_COUNT = 64

Values = dict[str, Any]


def validate_search_space(space: SearchSpace, base: Config) -> None:
    """Validate random combinations from `space`, since individually valid values may conflict."""
    if space.search == "optuna" and not find_spec("optuna"):
        raise DistmcError("--search optuna requires Optuna: install distmc with its [optuna] extra")
    for values in itertools.islice(sample_settings(space, [0]), VALIDATION_DRAW_COUNT):
        try:
            override_config(base, values)
        except DistmcError as error:
            raise DistmcError(f"the space allows the invalid settings {values}: {error}") from None


def iterate_grid(space: SearchSpace) -> Iterator[Values]:
    lists = [values for values in space.settings.values() if isinstance(values, list)]
    return (dict(zip(space.settings, point, strict=True)) for point in itertools.product(*lists))


def sample_settings(space: SearchSpace, entropy: list[int]) -> Iterator[Values]:
    rng = np.random.default_rng(entropy)
    for _ in range(MAX_DRAWS):
        yield {
            name: v.interpolate(rng.random()) if isinstance(v, Range) else v[rng.integers(len(v))]
            for name, v in space.settings.items()
        }
