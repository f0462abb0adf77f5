"""Thread helpers for long NumPy or Polars calls, which release the GIL.

BLAS threads spin-wait, which on a busy machine costs far more than they save. BLAS is therefore
limited to one thread, and large products are split into tiles for a thread pool. That also makes
the rounding of a product independent of the core count.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import numpy  # noqa: F401 - loads the BLAS library, which threadpoolctl can only then find
from threadpoolctl import ThreadpoolController

_MAX_TILE_SIZE = 512
_MIN_CHANNELS_FOR_BLAS_THREADS = 2500


def submit_task[T](pool: ThreadPoolExecutor, function: Callable[[], T]) -> Callable[[], T]:
    """Submit `function`. The returned callable waits for the result, and may be called once."""
    try:
        return pool.submit(function).result
    except RuntimeError:  # pools shut down when the main thread exits; other threads may continue
        return function


def prefetch[T](items: Iterator[T]) -> Iterator[T]:
    """Yield `items`, computing each next one in a background thread. No item may be None.

    >>> list(prefetch(iter("abc")))
    ['a', 'b', 'c']
    """
    with ThreadPoolExecutor(1) as pool:
        wait_for_next = submit_task(pool, get_next := partial(next, items, None))
        while (item := wait_for_next()) is not None:
            wait_for_next = submit_task(pool, get_next)
            yield item


def split_into_tiles(channel_count: int) -> list[slice]:
    """Return one slice up to `_MAX_TILE_SIZE` channels, else an even number of equal slices."""
    tile_count = (
        2 * -(-channel_count // (2 * _MAX_TILE_SIZE)) if channel_count > _MAX_TILE_SIZE else 1
    )
    tile_size = -(-channel_count // tile_count)
    return [slice(start, start + tile_size) for start in range(0, channel_count, tile_size)]


def run_in_parallel[T](function: Callable[[T], object], parts: Sequence[T]) -> None:
    if len(parts) == 1:
        function(parts[0])
        return
    with limit_blas_threads():
        pool = _get_thread_pool(os.getpid())
        for wait in [submit_task(pool, partial(function, part)) for part in parts]:
            wait()


def limit_blas_threads() -> AbstractContextManager[None]:
    """Return a context manager that limits BLAS to one thread."""
    return _BlasThreadLimit(1)


def limit_blas_threads_permanently() -> None:
    """Limit BLAS to one thread for the rest of the process, which sensorpca must own."""
    limit_blas_threads().__enter__()


def select_blas_threads(channel_count: int) -> AbstractContextManager[None]:
    """Return a context manager that gives BLAS all cores if the matrix is large."""
    return (
        _BlasThreadLimit(_count_cores())
        if channel_count >= _MIN_CHANNELS_FOR_BLAS_THREADS
        else nullcontext()
    )


class _BlasThreadLimit(AbstractContextManager[None]):
    """Like threadpoolctl's `limit`, which would add a tenth to the time of a small refresh."""

    def __init__(self, thread_count: int) -> None:
        self._thread_count = thread_count

    def __enter__(self) -> None:
        self._previous_counts = [
            (blas, previous_count)
            for blas in _get_blas_libraries()
            if (previous_count := blas.num_threads) != self._thread_count
        ]
        for blas, _ in self._previous_counts:
            blas.set_num_threads(self._thread_count)

    def __exit__(self, *_: object) -> None:
        for blas, previous_count in self._previous_counts:
            blas.set_num_threads(previous_count)


@cache
def _get_blas_libraries() -> list[Any]:
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


@cache
def _get_thread_pool(_process_id: int) -> ThreadPoolExecutor:
    """Cached per process id, because threads do not survive a fork."""
    return ThreadPoolExecutor(_count_cores())


def _count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
