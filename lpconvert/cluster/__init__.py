"""One way to spread work: in this process, over local processes, or over a Dask cluster."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from lpconvert.cluster.base import Executor, SerialExecutor
from lpconvert.cluster.on_dask import DaskExecutor, connect
from lpconvert.cluster.processes import ProcessExecutor

__all__ = ["Executor", "SerialExecutor", "open_executor"]


@contextmanager
def open_executor(jobs: int = 1, scheduler: str | None = None) -> Iterator[Executor]:
    """Work that is still under way at the end of the block is abandoned."""
    if scheduler is not None:
        with connect(scheduler) as client:
            yield DaskExecutor(client, scheduler)
    elif jobs > 1:
        with closing(ProcessExecutor(jobs)) as executor:
            yield executor
    else:
        yield SerialExecutor()
