"""Run a model over samples, carrying its state from step to step."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from lpconvert.errors import RunError, SampleError
from lpconvert.runtime import Session
from lpconvert.samples import Feed, Samples


class Step(NamedTuple):
    sample: int
    """The sample's place in `samples`."""
    position: float
    """How far along its stream it is, from 0 up to 1."""
    feed: Feed
    outputs: dict[str, Any]


def run_samples(session: Session, samples: Samples) -> Iterator[Step]:
    for stream in samples.streams:
        state: Feed = {}
        for step, index in enumerate(stream):
            feed = samples[index] | state
            try:
                outputs = session.run(feed)
            except RunError as error:
                raise SampleError(f"{samples.label(index)}: {error}") from error
            state = {name: outputs[source] for name, source in samples.state}
            yield Step(index, step / len(stream), feed, outputs)
