"""Samples with the original model's outputs for them, recorded once for many trials."""

import pickle
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from tempfile import SpooledTemporaryFile, gettempdir
from typing import IO

from lpconvert.errors import OutputError
from lpconvert.evaluate.measure import Measurement, Yardstick
from lpconvert.runtime import Session
from lpconvert.samples import Samples
from lpconvert.samples.run import Step, first_samples, run_samples

_MAX_BYTES_IN_MEMORY, _MAX_BYTES = 4 << 20, 256 << 20


@dataclass(frozen=True)
class Bench:
    samples: Samples
    reference: Iterable[Step]

    def first(self, count: int) -> "Bench":
        """A part that is held in memory, and so can be sent to a worker."""
        return Bench(first_samples(self.samples, count), list(islice(self.reference, count)))

    def at(self, indices: Sequence[int]) -> "Bench":
        """The same, for samples that are not a stream."""
        steps = {index: step for index, step in enumerate(self.reference) if index in indices}
        return Bench(self.samples.select([x] for x in indices), [steps[x] for x in indices])

    def measure(self, session: Session, yardstick: Yardstick) -> Measurement:
        return yardstick.measure(self.reference, session, self.samples)


@dataclass(frozen=True)
class _Recording:
    """The file has no name, so nothing but this process's own steps is ever unpickled."""

    file: IO[bytes]
    starts: Sequence[int]

    def __iter__(self) -> Iterator[Step]:
        for start in self.starts:
            self.file.seek(start)
            yield pickle.load(self.file)


@contextmanager
def recorded(original: Session, samples: Samples, limit: int) -> Iterator[Bench]:
    """At most `limit` samples. Large outputs go to disk, so that memory does not grow with them."""
    with SpooledTemporaryFile(_MAX_BYTES_IN_MEMORY, prefix="lpconvert-") as file:
        starts = []
        for step in run_samples(original, first_samples(samples, limit)):
            starts.append(file.tell())
            _write(step, file)
            if file.tell() > _MAX_BYTES:
                break
        yield Bench(first_samples(samples, len(starts)), _Recording(file, starts))


def _write(step: Step, file: IO[bytes]) -> None:
    try:
        pickle.dump(step, file, pickle.HIGHEST_PROTOCOL)
        file.flush()
    except OSError as error:
        with suppress(OSError):  # closing later would fail on the same bytes, and hide the message
            file.close()
        raise OutputError(
            f"cannot keep the original's outputs in {gettempdir()}: {error.strerror}. "
            "Point TMPDIR at a folder with more room."
        ) from error
