"""Executors that run tasks in this process or on a cluster."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, Protocol


class Executor(Protocol):
    """A lazy, order-preserving `map`. The job, tasks and results must be picklable.

    A task whose worker dies is retried, so jobs must be idempotent.
    """

    def __call__[T, R](self, job: Callable[[T], R], tasks: Iterable[T], /) -> Iterator[R]: ...


class Cluster(NamedTuple):
    executor: Executor
    scratch_directory: Path  # shared by the workers, and removed by its creator


def execute_locally[T, R](job: Callable[[T], R], tasks: Iterable[T], /) -> Iterator[R]:
    return map(job, tasks)
