"""Work in local processes, for --jobs."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Lock
from typing import Any

from lpconvert.cluster.base import IfLost, Item, Result, Shared, pack, run_packed
from lpconvert.errors import ResourceError
from lpconvert.progress import Event, Listener, current_listener

# Forking a process that holds ONNX Runtime's threads can deadlock.
_SPAWN = multiprocessing.get_context("spawn")
_DIED = (
    "a worker process died, most likely out of memory. Lower --jobs. "
    "From Python, call lpconvert under `if __name__ == '__main__':`."
)
# A process that a user's loader left behind may keep the pipe open.
_LAST_EVENTS_SECONDS = 1.0
_to_parent: tuple[Connection, Lock]
"""Set in a worker."""


class ProcessExecutor:
    """Processes start with the first work that they get."""

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self._pool: _Pool | None = None

    def map(
        self,
        work: Callable[[Shared, Item], Result],
        shared: Shared,
        items: Sequence[Item],
        if_lost: IfLost[Item, Result] | None = None,
    ) -> Iterator[Result]:
        common, packed = pack((work, shared)), [pack(item) for item in items]
        futures = deque(self._submit(common, item) for item in packed)
        for place, item in enumerate(items):
            future = futures.popleft()
            if _is_broken(future):
                # One death breaks the whole pool. Running alone shows whether this item did it.
                self.close()
                future = self._submit(common, packed[place])
                if _is_broken(future):
                    self.close()
                futures = deque(
                    self._submit(common, later) if _is_broken(earlier) else earlier
                    for earlier, later in zip(futures, packed[place + 1 :], strict=True)
                )
            if not _is_broken(future):
                yield future.result()
            elif if_lost is not None:
                yield if_lost(item, ResourceError(_DIED))
            else:
                raise ResourceError(_DIED)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()
        self._pool = None

    def _submit(self, common: bytes, item: bytes) -> Future[Any]:
        self._pool = self._pool or _Pool(self.workers)
        return self._pool.submit(common, item)


class _Pool:
    """Processes that end as soon as this one lets go of them, or is itself killed."""

    def __init__(self, workers: int) -> None:
        self._watched, self._lifeline = _SPAWN.Pipe(duplex=False)
        self._events, self._sender = _SPAWN.Pipe(duplex=False)
        self._relay = threading.Thread(
            target=_relay, args=(self._events, current_listener()), daemon=True
        )
        self._relay.start()
        handed = self._watched, self._sender, _SPAWN.Lock()
        self._processes = ProcessPoolExecutor(workers, _SPAWN, _start_worker, handed)
        self._unfinished: set[Future[Any]] = set()

    def submit(self, common: bytes, item: bytes) -> Future[Any]:
        try:
            future = self._processes.submit(run_packed, common, item, _send)
        except BrokenProcessPool as error:
            future = Future()
            future.set_exception(error)
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        return future

    def close(self) -> None:
        if not all(future.done() for future in self._unfinished.copy()):
            self._lifeline.close()  # idle workers get to remove their temporary files instead
        self._processes.shutdown()
        self._lifeline.close()
        self._watched.close()
        self._sender.close()
        self._relay.join(_LAST_EVENTS_SECONDS)


def _is_broken(future: Future[Any]) -> bool:
    return isinstance(future.exception(), BrokenProcessPool)


def _relay(events: Connection, listener: Listener | None) -> None:
    with events, suppress(EOFError, OSError):
        while True:
            event = events.recv()
            if listener is not None:
                listener(event)


def _send(event: Event) -> None:
    sender, lock = _to_parent
    with lock:
        sender.send(event)


def _start_worker(lifeline: Connection, sender: Connection, lock: Lock) -> None:
    global _to_parent
    _to_parent = sender, lock

    def exit_when_cut() -> None:
        with suppress(EOFError, OSError):
            lifeline.recv_bytes()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to report
    threading.Thread(target=exit_when_cut, daemon=True).start()
