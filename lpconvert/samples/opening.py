"""Opening a source of samples for a model."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from lpconvert.errors import ConfigError, SampleError
from lpconvert.samples.collection import Samples, Store
from lpconvert.samples.discover import Finder, is_image
from lpconvert.samples.inputs import Input, inputs_of
from lpconvert.samples.passed_over import passed_over, passed_over_note
from lpconvert.samples.spool import Loader, Spool, feeds_of
from lpconvert.samples.state import check_state
from lpconvert.samples.stored import Record
from lpconvert.settings.options import SampleOptions

SampleSource = Path | str | Iterable[Mapping[str, Any]] | Callable[[], Any]

# A mean and a standard deviation are all that is commonly saved among samples in their shape. They
# give way only to many more, since a real sample may have a few plots beside it.
_MOST_STRAYS, _FAR_MORE = 2, 4


def open_samples(source: SampleSource, model: ir.Model, options: SampleOptions) -> Samples:
    """Check the names and shapes of every sample, and the values of the first and the last."""
    check_state(options.state, model)
    opener, batch_size = _Opener(inputs_of(model), options), options.batch_size
    batched = opener.batched
    if batch_size and batched and all(x.fixed_batch not in (None, batch_size) for x in batched):
        raise ConfigError(
            f"--batch-size {batch_size} does not fit the input '{batched[0].name}', "
            f"which is {batched[0].describe()}."
        )
    if not isinstance(source, str | os.PathLike):
        return opener.from_feeds(source)
    path = Path(source)
    return opener.from_folder(path) if path.is_dir() else opener.from_files(path)[0]


@dataclass(frozen=True)
class _Opener:
    inputs: Sequence[Input]
    options: SampleOptions

    @property
    def state(self) -> list[Input]:
        return [spec for spec in self.inputs if spec.name in dict(self.options.state)]

    @property
    def fed(self) -> list[Input]:
        return [spec for spec in self.inputs if spec.name not in dict(self.options.state)]

    @property
    def batched(self) -> list[Input]:
        return [spec for spec in self.fed if spec.dims != () and not spec.is_sequence]

    def from_feeds(self, source: Iterable[Mapping[str, Any]] | Callable[[], Any]) -> Samples:
        name = str(source) if isinstance(source, Loader) else getattr(source, "__name__", "samples")
        spool = Spool(self.fed)
        if not (records := spool.add(feeds_of(source, name), name)):
            raise SampleError(f"{name} gave no feeds. An iterator can be used only once.")
        return self._checked(records, spool, self.options.batch_size)

    def from_folder(self, folder: Path) -> Samples:
        """A stray file gives way to the samples around it. What is left unread draws a warning."""
        samples, read = self.from_files(folder)
        unread = passed_over(folder, read, self.fed)
        if unread and (few := self._few_rows(samples)):
            with suppress(
                SampleError, ConfigError
            ):  # then the others are no samples for this model
                others, others_read = self.from_files(folder, strays=read)
                if len(others_read) >= _FAR_MORE * len(read) or len(others) >= _FAR_MORE * few:
                    unread = [*read, *(path for path in unread if path not in others_read)]
                    samples, read = others, others_read
        if unread:
            samples.notes.append(passed_over_note(folder, read, unread))
        return samples

    def from_files(
        self, source: Path, strays: Collection[Path] = ()
    ) -> tuple[Samples, Collection[Path]]:
        """The samples, and the files that they come from."""
        spool, batch_size, batched = Spool(self.fed), self.options.batch_size, self.batched
        finder = Finder(self.inputs, self.state, self.options, spool, strays)
        records = finder.records(source)
        if is_image(records[0]) and batched and len(batched[0].dims or ()) == 4:
            batch_size = batch_size or batched[0].fixed_batch
        return self._checked(records, spool, batch_size), finder.read

    def _checked(self, records: Sequence[Record], spool: Spool, batch_size: int | None) -> Samples:
        store = Store(records, self.fed, self.state, batch_size, keep_alive=spool)
        everything = range(len(store))
        for index in {0, everything[-1]}:
            store.read(index)
        starts = store.stream_starts() if self.state else everything
        return Samples(store, self.options.state, everything, starts)

    def _few_rows(self, samples: Samples) -> int:
        """How many rows the samples hold, if so few that they may be strays; else 0."""
        rows = len(samples)
        if rows <= _MOST_STRAYS and (spec := next(iter(self.batched), None)) and spec.dims:
            arrays = (feed[spec.name] for feed in samples if spec.name in feed)
            rows = sum(array.shape[spec.batch_axis] for array in arrays)
        return rows if rows <= _MOST_STRAYS else 0
