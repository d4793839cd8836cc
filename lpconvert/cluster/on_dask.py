"""Work on a Dask cluster that someone else runs, for --scheduler."""

import pickle
import time
import uuid
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from lpconvert.cluster.base import IfLost, Item, Result, Shared, pack, run_packed
from lpconvert.errors import (
    ConfigError,
    LpconvertError,
    ModelError,
    ResourceError,
    SampleError,
    brief,
    raise_if_out_of_memory,
)
from lpconvert.progress import Event, current_listener, stage
from lpconvert.version import versions

CONNECT_SECONDS = 15.0
# Long enough for a cluster that scales up from nothing, or restarts its last worker.
NO_WORKER_SECONDS = 120.0
_POLL_SECONDS, _FETCH_SECONDS = 0.5, 900.0
_CHUNK_BYTES = 64 << 20
_DIED = (
    "every Dask worker that took up this work died, perhaps out of memory. "
    "Give the workers more memory or fewer threads."
)
_SAME_FILES = "Workers must see the same files at the same paths, those in TMPDIR included."


@stage("Connecting to the cluster")
def connect(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise ConfigError("--scheduler needs Dask: install lpconvert's 'cluster' extra.") from None
    try:
        return Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise ConfigError(f"cannot reach a Dask scheduler at {address}: {brief(error)}") from error


class DaskExecutor:
    def __init__(self, client: Any, address: str) -> None:
        self._client, self._address, self._versions = client, address, _compared_versions()
        self._topic = None
        with self._connected():
            if (listener := current_listener()) is not None:
                self._topic = f"lpconvert-{uuid.uuid4()}"
                client.subscribe_topic(self._topic, lambda x: listener(pickle.loads(x[1])))
            self._outcome(client.submit(bool, pure=False))  # this wakes an adaptive cluster
            answers = client.run(_compared_versions, on_error="return")
        for worker, theirs in answers.items():
            if isinstance(theirs, Exception):
                raise ConfigError(
                    f"the Dask worker {worker} cannot run lpconvert: {brief(theirs)}. "
                    f"Install lpconvert {self._versions['lpconvert']} there."
                )
            _require_same(self._versions, theirs, f"the Dask worker {worker}")
        self.workers = max(len(answers), 1)

    def map(
        self,
        work: Callable[[Shared, Item], Result],
        shared: Shared,
        items: Sequence[Item],
        if_lost: IfLost[Item, Result] | None = None,
    ) -> Iterator[Result]:
        from distributed import KilledWorker

        common, packed = pack((work, shared)), [pack(item) for item in items]
        outcomes = self._outcomes(common, packed)
        for item, its_bytes in zip(items, packed, strict=True):
            error, result = next(outcomes)
            if isinstance(error, KilledWorker):
                # Dask blames every task that a dead worker held. Running alone shows which it was.
                outcomes = iter(list(outcomes))
                error, result = next(self._outcomes(common, [its_bytes]))
            if isinstance(error, KilledWorker):
                if if_lost is None:
                    raise ResourceError(_DIED) from error
                result = if_lost(item, ResourceError(_DIED))
            elif isinstance(error, SampleError | ModelError):
                raise type(error)(f"on a Dask worker: {error} {_SAME_FILES}") from error
            elif error is not None:
                raise error
            yield result

    def _outcomes(self, common: bytes, items: list[bytes]) -> Iterator[tuple[Any, Any]]:
        """Each task's error or result. A future that has been read is dropped, to free it."""
        with self._connected():
            futures = self._submit(common, items)
            while futures:
                yield self._outcome(futures.popleft())

    def _submit(self, common: bytes, items: list[bytes]) -> deque[Any]:
        """The shared part goes once, as tasks: scattered data would be lost with its worker."""
        submit = self._client.submit
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            chunks = [
                submit(bytes, common[start : start + _CHUNK_BYTES], pure=False)
                for start in range(0, len(common), _CHUNK_BYTES)
            ]
            setting = self._versions, self._topic
            return deque(submit(_task, *setting, x, *chunks, pure=False) for x in items)

    def _outcome(self, future: Any) -> tuple[Any, Any]:
        """Dask itself would wait for ever on a cluster with no workers."""
        from distributed import KilledWorker

        last_worker_seen = time.monotonic()
        while time.monotonic() - last_worker_seen < NO_WORKER_SECONDS:
            try:
                error = future.exception(timeout=_POLL_SECONDS)
                return error, future.result(timeout=_FETCH_SECONDS) if error is None else None
            except KilledWorker as killed:  # the result was lost before it could be fetched
                return killed, None
            except TimeoutError:
                if self._client.nthreads():
                    last_worker_seen = time.monotonic()
        raise ResourceError(
            f"the Dask scheduler at {self._address} has had no workers for "
            f"{NO_WORKER_SECONDS:g} seconds. Start some with `dask worker`."
        )

    @contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            yield
        except LpconvertError:
            raise
        except Exception as error:  # Dask has many ways to say so, with no class in common
            raise_if_out_of_memory(error)
            raise ResourceError(
                f"lost the Dask scheduler at {self._address}: {brief(error)}"
            ) from error


def _compared_versions() -> dict[str, str]:
    found = versions()
    return found | {"python": ".".join(found["python"].split(".")[:2])}


def _require_same(ours: Mapping[str, str], theirs: Mapping[str, str], worker: str) -> None:
    differences = [
        f"{name} {theirs.get(name, 'missing')}, not {version}"
        for name, version in ours.items()
        if theirs.get(name) != version
    ]
    if differences:
        raise ConfigError(f"{worker} has {'; '.join(differences)}. Install the same versions.")


def _task(expected: Mapping[str, str], topic: str | None, item: bytes, *chunks: bytes) -> Any:
    from distributed import get_worker

    def send(event: Event) -> None:
        if topic is not None:
            get_worker().log_event(topic, pack(event))

    _require_same(expected, _compared_versions(), "a worker that joined later")
    return run_packed(b"".join(chunks), item, send)
