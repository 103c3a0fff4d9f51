"""Graceful shutdown on SIGINT and SIGTERM: state is saved, and every `finally` block runs."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, Self

from distmc.errors import DistmcError


class InterruptHandler:
    """A context manager in which SIGINT and SIGTERM raise `KeyboardInterrupt`.

    On exit it restores the previous handlers and forwards any received signal to them.
    """

    def __init__(self) -> None:
        self._received_signal: int | None = None
        self._is_deferring = False
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        # Only the main thread can set signal handlers.
        if threading.current_thread() is threading.main_thread():
            for signum in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(signum) not in (signal.SIG_IGN, None):
                    self._previous_handlers[signum] = signal.signal(signum, self._handle_signal)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        for signum, handler in self._previous_handlers.items():
            signal.signal(signum, handler)
        # A DistmcError, such as a failed final checkpoint, takes precedence over the signal.
        if self._received_signal is None or isinstance(error, DistmcError):
            return
        if (handler := self._previous_handlers[self._received_signal]) is signal.SIG_DFL:
            raise SystemExit(128 + self._received_signal)
        handler(self._received_signal, None)
        raise KeyboardInterrupt  # the caller's handler returned, but the job has no result

    def is_requested(self) -> bool:
        """Return whether a signal has been received."""
        return self._received_signal is not None

    @contextmanager
    def defer_signals(self) -> Iterator[None]:
        """Defer the first signal to the end of the block, which must poll `is_requested`.

        A second signal raises `KeyboardInterrupt` immediately.
        """
        self._is_deferring = True
        try:
            yield
        finally:
            self._is_deferring = False
        if self.is_requested():
            raise KeyboardInterrupt

    def _handle_signal(self, signum: int, _: FrameType | None) -> None:
        should_defer = self._is_deferring and not self.is_requested()
        self._received_signal = signum
        if not should_defer:
            raise KeyboardInterrupt
