"""What every executor promises, and how work travels to another process."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

from lpconvert.errors import ConfigError, ResourceError, brief
from lpconvert.progress import Event, Listener, reporting_to

Shared = TypeVar("Shared")
Item = TypeVar("Item")
Result = TypeVar("Result")
IfLost = Callable[[Item, ResourceError], Result]


class Executor(Protocol):
    workers: int

    def map(
        self,
        work: Callable[[Shared, Item], Result],
        shared: Shared,
        items: Sequence[Item],
        if_lost: IfLost[Item, Result] | None = None,
    ) -> Iterator[Result]:
        """Yield `work(shared, item)` exactly once for each item, in order.

        `work` runs again after its worker dies, so it must be safe to repeat. An item that keeps
        killing workers raises `ResourceError`, unless `if_lost` supplies a result in its place. A
        worker gets pickled copies, and may have another working directory: paths must be absolute.
        Progress that `work` reports inside `progress.in_job` reaches the caller's listener.
        """


class SerialExecutor:
    workers = 1

    def map(
        self,
        work: Callable[[Shared, Item], Result],
        shared: Shared,
        items: Sequence[Item],
        if_lost: IfLost[Item, Result] | None = None,
    ) -> Iterator[Result]:
        return (work(shared, item) for item in items)


def pack(value: object) -> bytes:
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ConfigError(
            f"cannot send the work to another process: {brief(error)}. "
            "Name functions as FILE.py:FUNC, or leave out --jobs and --scheduler."
        ) from error


def run_packed(work_and_shared: bytes, item: bytes, send: Listener) -> Any:
    """Each task unpacks a copy of its own, so tasks in one worker's threads share nothing."""

    def relay(event: Event) -> None:
        if event.job:  # shards of one stage would overwrite each other's counts
            send(event)

    work, shared = pickle.loads(work_and_shared)
    with reporting_to(relay):
        return work(shared, pickle.loads(item))
