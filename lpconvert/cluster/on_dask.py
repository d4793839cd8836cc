"""Work on a Dask cluster that someone else runs, for --scheduler."""

import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from typing import Any

from lpconvert.cluster.base import IfLost, Item, Result, Shared, pack, run_packed
from lpconvert.environment import versions
from lpconvert.errors import ConfigError, LpconvertError, RunError, brief

CONNECT_SECONDS = 15.0
# Long enough for a cluster that scales up from nothing, or restarts its last worker.
NO_WORKER_SECONDS = 120.0
_POLL_SECONDS = 0.5
_CHUNK_BYTES = 64 << 20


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
        self._wait(client.submit(bool, pure=False))  # an adaptive cluster starts workers for it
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

        futures = self._submit(pack((work, shared)), [pack(item) for item in items])
        for item in items:
            future = futures.popleft()
            try:
                self._wait(future)
                result = future.result()
            except KilledWorker as error:
                lost = RunError(
                    "every Dask worker that took up this work died, perhaps out of memory. "
                    "Give the workers more memory or fewer threads."
                )
                if if_lost is None:
                    raise lost from error
                result = if_lost(item, lost)
            except CancelledError as error:
                raise self._disconnected(error) from error
            except LpconvertError as error:
                raise type(error)(
                    f"on a Dask worker: {error} Workers must see the same files at the same "
                    "paths, those in TMPDIR included."
                ) from error
            yield result

    def _submit(self, common: bytes, items: list[bytes]) -> deque[Any]:
        """The shared part goes once, as tasks: scattered data would be lost with its worker."""
        submit = self._client.submit
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            chunks = [
                submit(bytes, common[start : start + _CHUNK_BYTES], pure=False)
                for start in range(0, len(common), _CHUNK_BYTES)
            ]
            return deque(submit(_task, self._versions, x, *chunks, pure=False) for x in items)

    def _wait(self, future: Any) -> None:
        """Dask itself would wait for ever on a cluster with no workers."""
        from distributed import wait

        last_worker_seen = time.monotonic()
        while not future.done():
            try:
                try:
                    wait(future, timeout=_POLL_SECONDS)
                except TimeoutError:
                    if self._client.nthreads():
                        last_worker_seen = time.monotonic()
            except (CancelledError, OSError) as error:
                raise self._disconnected(error) from error
            if time.monotonic() - last_worker_seen > NO_WORKER_SECONDS:
                raise RunError(
                    f"the Dask scheduler at {self._address} has had no workers for "
                    f"{NO_WORKER_SECONDS:g} seconds. Start some with `dask worker`."
                )

    def _disconnected(self, error: BaseException) -> RunError:
        return RunError(f"lost the Dask scheduler at {self._address}: {brief(error)}")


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


def _task(expected: Mapping[str, str], item: bytes, *chunks: bytes) -> Any:
    _require_same(expected, _compared_versions(), "a worker that joined later")
    return run_packed(b"".join(chunks), item)
