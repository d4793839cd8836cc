"""Run a model over samples, carrying its state from step to step."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from lpconvert.errors import RunError, SampleError
from lpconvert.samples import Feed, Samples


class Runnable(Protocol):
    def run(self, feed: Feed) -> dict[str, Any]: ...


class SampleResult(NamedTuple):
    sample: int
    """The sample's place in `samples`."""
    position: float
    """How far along its stream it is, from 0 up to 1."""
    feed: Feed
    outputs: dict[str, Any]


def run_samples(session: Runnable, samples: Samples) -> Iterator[SampleResult]:
    for stream in samples.streams:
        state: Feed = {}
        for step, index in enumerate(stream):
            feed = samples[index] | state
            try:
                outputs = session.run(feed)
            except RunError as error:
                fed_back = ", ".join(f"{name}={source}" for name, source in samples.state)
                where = f", with --state {fed_back}" if state and not samples.are_passages else ""
                raise SampleError(f"{samples.label(index)}{where}: {error}") from error
            state = samples.carried(feed, outputs)
            yield SampleResult(index, step / len(stream), feed, outputs)


def first_samples(samples: Samples, count: int) -> Samples:
    """At most `count` samples, in the order in which they run."""
    streams = []
    for stream in samples.streams:
        if count > 0:
            streams.append(stream[:count])
        count -= len(stream)
    return samples.select(streams)


def spread_samples(samples: Samples, count: int) -> Samples:
    """At most `count` whole streams, evenly spaced."""
    streams = samples.streams
    count = min(count, len(streams))
    return samples.select(streams[len(streams) * i // count] for i in range(count))


def first_calls(samples: Samples, count: int) -> Samples:
    """`first_samples`, but with a decoder's prompt and a step on its cache among them."""
    stepped = [x for x in samples.streams if len(x) > 1] if samples.are_passages else []
    if not stepped:
        return first_samples(samples, count)
    return first_samples(samples.select(stepped), max(count, 2))
