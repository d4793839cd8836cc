"""Samples with the original model's outputs for them, recorded once for many trials."""

import math
import pickle
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from tempfile import SpooledTemporaryFile
from typing import IO

from lpconvert.evaluate.measure import Measurement, MetricSettings
from lpconvert.model_io.temporary import writing_temporary
from lpconvert.runtime import Session
from lpconvert.samples import Samples
from lpconvert.samples.run import Runnable, SampleResult, first_samples, run_samples

_MAX_BYTES_IN_MEMORY, _MAX_BYTES = 4 << 20, 256 << 20
# A language model's recording is limited by this instead: 0.8 GB for a vocabulary of 50,000.
_MAX_TOKENS = 4096


@dataclass(frozen=True)
class ReferenceOutputs:
    samples: Samples
    results: Iterable[SampleResult]

    def first(self, count: int) -> "ReferenceOutputs":
        """A part that is held in memory, and so can be sent to a worker."""
        results = list(islice(self.results, count))
        return ReferenceOutputs(first_samples(self.samples, count), results)

    def at(self, indices: Sequence[int]) -> "ReferenceOutputs":
        """The same, for samples that are not a stream."""
        steps = {index: step for index, step in enumerate(self.results) if index in indices}
        samples = self.samples.select([index] for index in indices)
        return ReferenceOutputs(samples, [steps[index] for index in indices])

    def measure(self, session: Runnable, metrics: MetricSettings) -> Measurement:
        return metrics.measure(self.results, session, self.samples)


@dataclass(frozen=True)
class _Recording:
    """The file has no name, so nothing but this process's own steps is ever unpickled."""

    file: IO[bytes]
    starts: Sequence[int]

    def __iter__(self) -> Iterator[SampleResult]:
        for start in self.starts:
            self.file.seek(start)
            yield pickle.load(self.file)


def within_token_limit(
    samples: Samples, metrics: MetricSettings, limit: int = _MAX_TOKENS
) -> Samples:
    """For a language model, whole passages until there are enough tokens to judge it by."""
    kind, tokens = metrics.kinds.next_token, 0
    for count, stream in enumerate(samples.streams, 1) if kind else ():
        tokens += sum(math.prod(kind.shape(samples[index])) for index in stream if kind)
        if tokens >= limit:
            return samples.select(samples.streams[:count])
    return samples


@contextmanager
def recorded(
    original: Session, samples: Samples, limit: int, metrics: MetricSettings
) -> Iterator[ReferenceOutputs]:
    """At most `limit` samples. Large outputs go to disk, so that memory does not grow with them."""
    samples = within_token_limit(first_samples(samples, limit), metrics)
    with SpooledTemporaryFile(_MAX_BYTES_IN_MEMORY, prefix="lpconvert-") as file:
        starts = []
        for step in run_samples(original, samples):
            starts.append(file.tell())
            _write(metrics.needed(step, samples), file)
            if file.tell() > _MAX_BYTES and metrics.kinds.next_token is None:
                break
        yield ReferenceOutputs(first_samples(samples, len(starts)), _Recording(file, starts))


def _write(step: SampleResult, file: IO[bytes]) -> None:
    with writing_temporary():
        try:
            pickle.dump(step, file, pickle.HIGHEST_PROTOCOL)
            file.flush()
        except OSError:
            with suppress(OSError):  # closing later would fail on the same bytes
                file.close()
            raise
