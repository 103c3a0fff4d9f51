"""Train recommenders from a table of ratings, on one machine or a Ray cluster."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from distmc.errors import DistmcError

if TYPE_CHECKING:
    from distmc.api import (
        compare,
        doctor,
        inspect,
        load,
        predict,
        prepare,
        recommend,
        report,
        serve,
        train,
        tune,
    )
    from distmc.dataset.pyg import SubgraphDataset
    from distmc.inference.recommender import Recommender

__all__ = [
    "DistmcError",
    "Recommender",
    "SubgraphDataset",
    "compare",
    "doctor",
    "inspect",
    "load",
    "predict",
    "prepare",
    "recommend",
    "report",
    "serve",
    "train",
    "tune",
]

_MODULES = {"Recommender": "distmc.inference.recommender", "SubgraphDataset": "distmc.dataset.pyg"}


def __getattr__(name: str) -> Any:
    # Import lazily: torch takes seconds to import, which would delay `distmc --help`.
    if name not in __all__:
        raise AttributeError(f"module 'distmc' has no attribute {name!r}")
    return getattr(import_module(_MODULES.get(name, "distmc.api")), name)
