"""Parsing and importing of the `package.module:Class` paths that identify model classes."""

import importlib
import inspect
import re
import sys
from pathlib import Path
from typing import Any

from distmc.errors import DistmcError

# Constructor arguments that distmc passes to a custom model.
SIZE_PARAMETERS = ("levels", "node_features", "context_features")


def parse_import_path(text: str) -> str | None:
    """Normalize `text` to `package.module:Class`, or return None if it is not an import path.

    Also accepts `package.module.Class` and `package/module.py:Class`.
    """
    name = r"[^\W\d]\w*"
    match = re.fullmatch(rf"(?:\./)?({name}(?:[./]{name})*?)(?:\.py)?(:|\.(?=[A-Z]))({name})", text)
    return match and f"{match[1].replace('/', '.')}:{match[3]}"


def import_class(path: str) -> type:
    """Import the class at `path`, searching the working directory too, or raise `DistmcError`."""
    if (normalized := parse_import_path(path)) is None:
        raise DistmcError(f"model.module = {path!r}: give an import path, such as my_models:Net")
    module, _, name = normalized.partition(":")
    if (cwd := str(Path.cwd())) not in sys.path:  # like `python -m`; Ray workers inherit it
        sys.path.append(cwd)
    try:
        cls = getattr(importlib.import_module(module), name, None)
    except (ImportError, SyntaxError) as error:
        raise DistmcError(f"cannot import {module}: {error}") from None
    if not isinstance(cls, type):
        raise DistmcError(f"{module} has no class {name}")
    return cls


def get_default_options(path: str) -> dict[str, Any]:
    """Return the scalar constructor defaults of the class at `path`, except `SIZE_PARAMETERS`."""
    parameters = inspect.signature(import_class(path)).parameters.values()
    scalars = (p for p in parameters if isinstance(p.default, int | float | str))
    return {p.name: p.default for p in scalars if p.name not in SIZE_PARAMETERS}
