"""Numba's cache, keyed on a kernel's module and on every distmc module that it imports.

Numba's default key covers only the kernel's file, although functions and constants from other files
are compiled into the kernel too.
"""

import hashlib
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core import caching

_PACKAGE_PARENT = Path(__file__).parents[2]
_IMPORT = re.compile(rb"^from (distmc[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


def compile_kernel(**options: Any) -> Callable[[Callable], Any]:
    """Return a `numba.njit(**options)` decorator that caches if a cache directory is writable."""

    def compile_function(function: Callable) -> Any:
        dispatcher = numba.njit(**options)(function)
        previous = numba.config.CACHE_LOCATOR_CLASSES
        numba.config.CACHE_LOCATOR_CLASSES = ",".join(
            f"{__name__}.{locator.__name__}" for locator in _SourceStamp.__subclasses__()
        )
        try:
            if not numba.config.DISABLE_JIT:
                dispatcher.enable_caching()
        except RuntimeError:  # no directory is writable, so each process recompiles
            pass
        finally:
            numba.config.CACHE_LOCATOR_CLASSES = previous
        return dispatcher

    return compile_function


@cache
def hash_with_imports(source_file: Path) -> bytes:
    """Return the SHA-256 of `source_file` and its transitive distmc imports."""
    files, pending = set(), [source_file]
    while pending:
        if (file := pending.pop()) not in files:
            files.add(file)
            pending += _read_module(file)[1]
    return hashlib.sha256(b"".join(_read_module(file)[0] for file in sorted(files))).digest()


@cache
def _read_module(source_file: Path) -> tuple[bytes, list[Path]]:
    """Return the source of `source_file` and the paths of its top-level distmc imports."""
    source, candidates = source_file.read_bytes(), []
    for module, names in _IMPORT.findall(source):
        path = _PACKAGE_PARENT.joinpath(*module.decode().split("."))
        if path.is_dir():
            candidates += [path / f"{name}.py" for name in re.findall(r"\w+", names.decode())]
        candidates += [path.with_suffix(".py"), path / "__init__.py"]
    return source, [path for path in candidates if path.is_file()]


class _SourceStamp:
    _py_file: str
    _lineno: int

    def get_source_stamp(self) -> bytes:
        return hash_with_imports(Path(self._py_file))

    def get_disambiguator(self) -> str:
        """Return a cache file name suffix that contains the source hash.

        Numba unpickles the cache index before it compares source stamps, and unpickling fails if a
        class that the index refers to has moved.
        """
        return f"{self._lineno}-{self.get_source_stamp().hex()[:12]}"


# In Numba's lookup order: NUMBA_CACHE_DIR, the source's `__pycache__`, the user cache directory.
class ConfiguredLocator(_SourceStamp, caching.UserProvidedCacheLocator): ...


class InTreeLocator(_SourceStamp, caching.InTreeCacheLocator): ...


class UserLocator(_SourceStamp, caching.UserWideCacheLocator): ...
