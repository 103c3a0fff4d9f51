"""Initializes Ray while preserving this process's signal handlers and environment."""

import logging
import os
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any


def init_ray(address: str, **options: Any) -> None:
    import ray

    sigterm_handler = signal.getsignal(signal.SIGTERM)
    # Ray would print worker logs with ANSI colors. `RemoteProgress` forwards the relevant records.
    ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **options)
    if sigterm_handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, sigterm_handler)  # `ray.init` replaced it


@contextmanager
def override_environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set the environment variables in `values` for the block, then restore them."""
    previous = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values.keys() - previous.keys():
            os.environ.pop(name, None)
        os.environ.update(previous)
