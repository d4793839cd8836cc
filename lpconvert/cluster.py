"""One way to spread work: in this process, over local processes, or over a Dask cluster."""

import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol, TypeVar

from lpconvert.errors import ConfigError, RunError, brief

Shared = TypeVar("Shared")
Item = TypeVar("Item")
Result = TypeVar("Result")

_CONNECT_SECONDS = 15


class Executor(Protocol):
    workers: int

    def map(
        self, work: Callable[[Shared, Item], Result], shared: Shared, items: Sequence[Item]
    ) -> Iterator[Result]:
        """Yield `work(shared, item)` once for each item, in order.

        `work` may run again after a worker dies, so it must be safe to repeat. With more than
        one worker everything is pickled.
        """


class SerialExecutor:
    workers = 1

    def map(
        self, work: Callable[[Shared, Item], Result], shared: Shared, items: Sequence[Item]
    ) -> Iterator[Result]:
        return (work(shared, item) for item in items)


class _ProcessExecutor:
    def __init__(self, pool: ProcessPoolExecutor, workers: int) -> None:
        self._pool, self.workers = pool, workers

    def map(
        self, work: Callable[[Shared, Item], Result], shared: Shared, items: Sequence[Item]
    ) -> Iterator[Result]:
        try:
            yield from self._pool.map(partial(work, shared), items)
        except BrokenProcessPool as error:
            raise RunError("a worker process died, perhaps out of memory. Lower --jobs.") from error


class _DaskExecutor:
    def __init__(self, client: Any) -> None:
        self._client, self.workers = client, max(len(client.nthreads()), 1)

    def map(
        self, work: Callable[[Shared, Item], Result], shared: Shared, items: Sequence[Item]
    ) -> Iterator[Result]:
        futures = [self._client.submit(work, shared, item, pure=False) for item in items]
        while futures:
            yield futures.pop(0).result()


@contextmanager
def open_executor(jobs: int = 1, scheduler: str | None = None) -> Iterator[Executor]:
    if scheduler is not None:
        with _connect(scheduler) as client:
            yield _DaskExecutor(client)
    elif jobs > 1:
        # Forking a process that holds ONNX Runtime's threads can deadlock.
        with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
            yield _ProcessExecutor(pool, jobs)
    else:
        yield SerialExecutor()


def _connect(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise ConfigError("--scheduler needs Dask: install lpconvert's 'cluster' extra.") from None
    try:
        return Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot reach a Dask scheduler at {address}: {brief(error)}") from error
