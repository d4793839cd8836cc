"""Opening a source of samples for a model."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir

from lpconvert.errors import ConfigError, SampleError
from lpconvert.samples.collection import Samples, Store
from lpconvert.samples.discover import Finder, is_image
from lpconvert.samples.inputs import inputs_of
from lpconvert.samples.spool import Loader, Spool, feeds_of
from lpconvert.samples.state import check_state
from lpconvert.settings.options import SampleOptions

SampleSource = Path | str | Iterable[Mapping[str, Any]] | Callable[[], Any]


def open_samples(source: SampleSource, model: ir.Model, options: SampleOptions) -> Samples:
    """Check the names and shapes of every sample, and the values of the first and the last."""
    batch_size = options.batch_size
    check_state(options.state, model)
    inputs = inputs_of(model)
    state = [spec for spec in inputs if spec.name in dict(options.state)]
    fed = [spec for spec in inputs if spec not in state]
    batched = [spec for spec in fed if spec.dims != () and not spec.is_sequence]
    if batch_size and batched and all(x.fixed_batch not in (None, batch_size) for x in batched):
        raise ConfigError(
            f"--batch-size {batch_size} does not fit the input '{batched[0].name}', "
            f"which is {batched[0].describe()}."
        )
    spool = Spool(fed)
    if isinstance(source, str | os.PathLike):
        records = Finder(inputs, state, options, spool).records(Path(source))
        if is_image(records[0]) and batched and len(batched[0].dims or ()) == 4:
            batch_size = batch_size or batched[0].fixed_batch
    else:
        name = str(source) if isinstance(source, Loader) else getattr(source, "__name__", "samples")
        records = spool.add(feeds_of(source, name), name)
        if not records:
            raise SampleError(f"{name} gave no feeds. An iterator can be used only once.")
    store = Store(records, fed, state, batch_size, keep_alive=spool)
    everything = range(len(store))
    for index in {0, everything[-1]}:
        store.read(index)
    return Samples(store, options.state, everything, store.stream_starts() if state else everything)
