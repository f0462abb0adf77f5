"""An `Executor` that runs tasks on a Dask cluster."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any

from sensorpca.util.errors import UserError
from sensorpca.util.executors import Executor

_TIMEOUT_SECONDS = 30


@contextmanager
def open_executor(scheduler: str | None) -> Iterator[Executor | None]:
    """Connect to the Dask scheduler at the address `scheduler`. Yields None without one."""
    if scheduler is None:
        yield None
        return
    try:
        distributed = import_module("distributed")
    except ImportError:
        raise UserError(
            '--scheduler needs Dask: run pip install ".[cluster]" in the folder of the source'
        ) from None
    try:
        client = distributed.Client(scheduler, timeout=_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UserError(f"cannot reach a Dask scheduler at {scheduler}: {error}") from None
    with client:
        try:
            client.wait_for_workers(1, timeout=_TIMEOUT_SECONDS)
        except TimeoutError:
            raise UserError(f"the scheduler at {scheduler} has no workers") from None
        try:
            yield partial(_map_on_cluster, client)
        except distributed.KilledWorker:
            raise UserError("one task killed several workers: they may need more memory") from None


def _map_on_cluster[T, R](
    client: Any, function: Callable[[T], R], tasks: Iterable[T]
) -> Iterator[R]:
    # Two tasks a thread keep the workers busy, and bound the memory of uncollected results.
    max_pending = 2 * sum(client.nthreads().values())
    pending: deque[Any] = deque()
    for task in tasks:
        pending.append(client.submit(partial(function, task), pure=False))
        if len(pending) > max_pending:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
