"""An actor that passes progress events from workers to the driver, and stop requests back."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from time import monotonic
from typing import Any

import ray

from distmc.runtime.progress import Progress

UPDATE_INTERVAL_SECONDS = 0.5
MAX_CONCURRENCY = 100_000  # each worker keeps one `wait_for_stop` call pending


class _EventQueue:
    """A queue of progress events, each the name of a `Progress` method and its arguments."""

    def __init__(self) -> None:
        self._events: list[tuple[str, tuple]] = []
        self._stop_requested = asyncio.Event()

    async def put_event(self, method: str, arguments: tuple) -> None:
        self._events.append((method, arguments))

    async def drain_events(self) -> list[tuple[str, tuple]]:
        events, self._events = self._events, []
        return events

    async def request_stop(self) -> None:
        self._stop_requested.set()

    async def wait_for_stop(self) -> None:
        await self._stop_requested.wait()


def create_event_queue() -> Any:
    """Start the actor on the driver's node, so that it survives the loss of any other node."""
    labels = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    actor_class: Any = ray.remote(num_cpus=0, label_selector=labels)(_EventQueue)
    return actor_class.options(max_concurrency=MAX_CONCURRENCY).remote()


@lru_cache(maxsize=1)  # every uncached call permanently occupies one of the actor's slots
def create_stop_check(queue: Any) -> Callable[[], bool]:
    """Return a predicate that is true after a stop request or the driver's exit.

    Calling the predicate sends no RPC.
    """
    request = queue.wait_for_stop.remote()
    return lambda: bool(ray.wait([request], timeout=0)[0])


class RemoteProgress(Progress, logging.Handler):
    """Forwards a worker's progress and log records to the driver through the event queue."""

    def __init__(self, queue: Any) -> None:
        logging.Handler.__init__(self)
        self._queue, self._last_update = queue, 0.0

    def log_message(self, text: str) -> None:
        self._send_event("log_message", text)

    def report_epoch(self, history: list[dict[str, float]], best_epoch: int) -> None:
        self._send_event("report_epoch", history, best_epoch)

    def update_task(self, task: str, done: int, total: int) -> None:
        if done in (0, total) or monotonic() - self._last_update > UPDATE_INTERVAL_SECONDS:
            self._last_update = monotonic()
            self._queue.put_event.remote("update_task", (task, done, total))

    def _send_event(self, method: str, *arguments: Any) -> None:
        """Block until the event is queued, so that the last one is not lost at worker exit."""
        with suppress(ray.exceptions.RayActorError):
            ray.get(self._queue.put_event.remote(method, arguments))

    def emit(self, record: logging.LogRecord) -> None:
        self.log_message(record.getMessage())
