"""Order-preserving parallel maps with bounded prefetch, for functions that release the GIL."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from time import perf_counter
from typing import Protocol

import numba
import pyarrow as pa


def get_thread_count() -> int:
    """Return this process's thread limit: the lower of NUMBA_NUM_THREADS and Arrow's CPU count.

    Arrow's count follows OMP_NUM_THREADS, which Ray sets to the worker's CPU allocation.
    """
    return min(numba.config.NUMBA_NUM_THREADS, pa.cpu_count())


class Executor(Protocol):
    """A parallel `map`. On a cluster, `func` is sent once to each worker process."""

    def __call__[Task, Result](
        self, func: Callable[[Task], Result], tasks: Iterable[Task], /
    ) -> Iterator[Result]: ...


class TimedIterator[Result]:
    """Wraps an iterator and measures the time that its consumer spends blocked on it."""

    def __init__(self, results: Iterator[Result]) -> None:
        self._results, self._start_time, self._wait_seconds = results, perf_counter(), 0.0

    def __iter__(self) -> Iterator[Result]:
        wait_start = perf_counter()
        for result in self._results:
            self._wait_seconds += perf_counter() - wait_start
            yield result
            wait_start = perf_counter()

    @property
    def wait_fraction(self) -> float:
        """The blocked time as a fraction of the time since construction."""
        return self._wait_seconds / (perf_counter() - self._start_time)


def map_parallel[Task, Result](
    func: Callable[[Task], Result], tasks: Iterable[Task]
) -> Iterator[Result]:
    """The local `Executor`: map `func` over `tasks` on all available threads."""
    return map_in_background(func, tasks, get_thread_count(), 2 * get_thread_count())


def map_in_chunks[Task, Result](
    func: Callable[[Task], Result], tasks: Iterable[Task], size: int, mapper: Executor | None = None
) -> Iterator[Result]:
    """Map `func` over `tasks` in chunks of `size`, completing each chunk before yielding from it.

    `mapper` maps each chunk, and defaults to the built-in `map`. When the consumer uses every core
    and its cache, this is faster than a background thread.
    """
    remaining = iter(tasks)
    while chunk := list(islice(remaining, size)):
        yield from list(mapper(func, chunk) if mapper else map(func, chunk))


def map_in_background[Task, Result](
    func: Callable[[Task], Result], tasks: Iterable[Task], thread_count: int, prefetch_count: int
) -> Iterator[Result]:
    """Map `func` over `tasks` on a thread pool, up to `prefetch_count` tasks in advance."""
    with open_pool(thread_count) as pool:
        yield from prefetch_results((pool.submit(func, task) for task in tasks), prefetch_count)


@contextmanager
def open_pool(thread_count: int) -> Iterator[ThreadPoolExecutor]:
    """Yield a thread pool that cancels its queued tasks on exit."""
    pool = ThreadPoolExecutor(thread_count)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def prefetch_results[Result](futures: Iterable[Future[Result]], count: int) -> Iterator[Result]:
    """Yield the results of the lazily created `futures` in order, keeping `count` more pending."""
    pending: deque[Future[Result]] = deque()
    for future in futures:
        pending.append(future)
        if len(pending) > count:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
