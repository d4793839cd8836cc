"""Opening a source of samples for a model."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from lpconvert.analysis.kv_cache import find_cache
from lpconvert.errors import ConfigError, SampleError
from lpconvert.progress import stage, track
from lpconvert.results import SamplesRead
from lpconvert.runtime import Session
from lpconvert.samples.collection import Samples
from lpconvert.samples.decoder import Decoder, find_decoder
from lpconvert.samples.discover import Finder, is_image
from lpconvert.samples.file_kinds import AUDIO_SUFFIXES, suffix_of
from lpconvert.samples.inputs import Feed, Input, inputs_of
from lpconvert.samples.passed_over import passed_over, passed_over_note, unread_by_suffix
from lpconvert.samples.preprocessor import preprocessor_file
from lpconvert.samples.spool import Loader, Spool, feeds_of
from lpconvert.samples.state import state_pairs
from lpconvert.samples.store import Store
from lpconvert.samples.stored import Record
from lpconvert.samples.text_feeds import TextFeeds, text_inputs
from lpconvert.samples.texts import read_passages, text_files
from lpconvert.samples.tokenizer import TextTokenizer, tokenizer_file
from lpconvert.samples.writer import GreedyWriter, can_write, generation_file
from lpconvert.settings.options import SampleOptions
from lpconvert.wording import counted

SampleSource = Path | str | Iterable[Mapping[str, Any]] | Callable[[], Any]

# A mean and a standard deviation are all that is commonly saved among samples in their shape. They
# give way only to many more, since a real sample may have a few plots beside it.
_MOST_STRAYS, _FAR_MORE = 2, 4
# The options that shape only some kinds of samples.
_KINDS_OF_OPTION = {
    "max_length": ("text", "audio"),
    "sample_rate": ("audio",),
    **dict.fromkeys(("image_size", "image_fit", "image_mean", "image_std"), ("images",)),
}


@stage("Reading the samples")
def open_samples(
    source: SampleSource,
    model: ir.Model,
    options: SampleOptions,
    model_path: Path | None = None,
    original: Callable[[], Session] | None = None,
) -> Samples:
    """Check the names and shapes of every sample, and the values of the first and the last.

    `original` gives the model to run, should samples of an encoder's output hold no token ids.
    """
    pairs, inputs = state_pairs(options.state, model), inputs_of(model)
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    texts = text_files(path, inputs) if path else []
    decoder = find_decoder(model, find_cache(model, pairs))
    if decoder and not (texts or decoder.grows):
        decoder = None  # only the samples can say what a cache of a fixed size holds
    writer = None
    if decoder and (texts or not pairs):
        if original and can_write(model, decoder):
            writer = GreedyWriter(decoder, generation_file(model_path), original)
        inputs, pairs = tuple(decoder.passage_inputs(needs_ids=not writer)), ()
    opener = _Opener(inputs, options, pairs, decoder, writer, preprocessor_file(model_path))
    opener.check_batch_size()
    tokenizer = tokenizer_file(model_path, options.tokenizer)
    if path and texts:
        return opener.from_text(path, texts, model, tokenizer)
    if path is None:
        assert not isinstance(source, str | os.PathLike)
        samples = opener.from_feeds(source)
    else:
        samples = opener.from_folder(path) if path.is_dir() else opener.from_files(path)[0]
    if options.tokenizer is not None:
        samples.tokenizer = TextTokenizer(tokenizer).compiled
    elif decoder:
        with suppress(SampleError):  # it would only show what the model writes
            samples.tokenizer = TextTokenizer(tokenizer).compiled
    return samples


def open_feeds(feeds: Iterable[Feed], model: ir.Model) -> Samples:
    """Feeds that are run as they are, even by a decoder."""
    return _Opener(inputs_of(model), SampleOptions()).from_feeds(feeds)


@dataclass(frozen=True)
class _Opener:
    inputs: Sequence[Input]
    options: SampleOptions
    pairs: tuple[tuple[str, str], ...] = ()
    decoder: Decoder | None = None
    writer: GreedyWriter | None = None
    config: Path | None = None

    @property
    def state(self) -> list[Input]:
        """The inputs that a stream of the user's own steps feeds back."""
        specs = self.decoder.past if self.decoder else self.inputs
        return [spec for spec in specs if spec.name in dict(self.pairs)]

    @property
    def fed(self) -> list[Input]:
        return [spec for spec in self.inputs if spec.name not in dict(self.pairs)]

    @property
    def batched(self) -> list[Input]:
        return [spec for spec in self.fed if spec.dims != () and not spec.is_sequence]

    def check_batch_size(self) -> None:
        size, batched = self.options.batch_size, self.batched
        if size and batched and all(x.fixed_batch not in (None, size) for x in batched):
            raise ConfigError(
                f"--batch-size {size} does not fit the input '{batched[0].name}', "
                f"which is {batched[0].describe()}."
            )

    def from_text(
        self, source: Path, files: Sequence[Path], model: ir.Model, tokenizer_path: Path | None
    ) -> Samples:
        tokens, tokenizer = text_inputs(model, self.decoder, source), TextTokenizer(tokenizer_path)
        encoder = TextFeeds(model, tokens, tokenizer, self.options, has_cache=bool(self.decoder))
        passages = (x for path in files for x in read_passages(path, is_one=path != source))
        spool = Spool(self.fed)
        if not (records := spool.add_labelled(encoder.feeds(passages), str(source))):
            raise SampleError(f"{source} holds no text.")
        samples = self._checked(records, spool, None)
        samples.notes, samples.tokenizer = list(encoder.notes()), tokenizer.compiled
        samples.notes += self._idle_options(source, "text")
        samples.origin = _origin(source, samples, files)
        if source.is_dir() and (unread := passed_over(source, files, self.fed)):
            samples.notes.append(passed_over_note(source, files, unread, self.fed))
        return samples

    def from_feeds(self, source: Iterable[Mapping[str, Any]] | Callable[[], Any]) -> Samples:
        name = str(source) if isinstance(source, Loader) else getattr(source, "__name__", "samples")
        spool = Spool(self.fed)
        if not (records := spool.add(feeds_of(source, name), name)):
            raise SampleError(f"{name} gave no feeds. An iterator can be used only once.")
        samples = self._checked(records, spool, self.options.batch_size)
        samples.notes += self._idle_options(name, "arrays")
        return samples

    def from_folder(self, folder: Path) -> Samples:
        """A stray file gives way to the samples around it. What is left unread draws a warning."""
        samples, read = self.from_files(folder)
        unread = passed_over(folder, read, self.fed)
        is_audio = any(suffix_of(path) in AUDIO_SUFFIXES for path in read)
        if unread and not is_audio and (few := self._few_rows(samples)):
            with suppress(
                SampleError, ConfigError
            ):  # then the others are no samples for this model
                others, others_read = self.from_files(folder, strays=read)
                if len(others_read) >= _FAR_MORE * len(read) or others.count >= _FAR_MORE * few:
                    unread = [*read, *(path for path in unread if path not in others_read)]
                    samples, read = others, others_read
        if unread:
            samples.notes.append(passed_over_note(folder, read, unread, self.fed))
        return samples

    def from_files(
        self, source: Path, strays: Collection[Path] = ()
    ) -> tuple[Samples, Collection[Path]]:
        """The samples, and the files that they come from."""
        spool, batch_size, batched = Spool(self.fed), self.options.batch_size, self.batched
        finder = Finder(self.inputs, self.state, self.options, spool, self.config, strays)
        records = finder.records(source)
        if finder.audio:
            batch_size = finder.audio.batch_size
        elif is_image(records[0]) and batched and len(batched[0].dims or ()) == 4:
            batch_size = batch_size or batched[0].fixed_batch
        samples = self._checked(records, spool, batch_size)
        media = [finder.audio] if finder.audio else list(finder.recipes.values())
        kind = "audio" if finder.audio else "images" if media else "arrays"
        samples.notes += [
            *(note for x in media for note in x.notes),
            *self._idle_options(source, kind),
        ]
        samples.origin = replace(
            _origin(source, samples, finder.read),
            preparation="; ".join(dict.fromkeys(x.describe() for x in media)) or None,
            preprocessor_config=next((str(x.config) for x in media if x.config), None),
        )
        return samples, finder.read

    def _idle_options(self, source: Path | str, kind: str) -> list[str]:
        return [
            f"--{name.replace('_', '-')} is for {' and '.join(kinds)}, and had no effect on the "
            f"{kind} of {source}."
            for name, kinds in _KINDS_OF_OPTION.items()
            if getattr(self.options, name) and kind not in kinds
        ]

    def _checked(self, records: Sequence[Record], spool: Spool, batch_size: int | None) -> Samples:
        decoder, state = self.decoder, self.state
        store = Store(records, self.fed, state, batch_size, spool, decoder)
        if decoder and state and _holds_passages(store, decoder):
            fed = [x for x in decoder.passage_inputs() if x.name not in dict(self.pairs)]
            store, state = Store(records, fed, (), batch_size, spool), []
        if self.writer:
            samples = self._with_ids(store, self.writer)
        elif decoder and not state:
            samples = Samples.of_passages(store, decoder)
        else:
            starts = store.stream_starts() if state else range(len(store))
            samples = Samples(store, self.pairs, range(len(store)), starts)
        for index in {0, len(samples) - 1}:
            samples[index]
        return samples

    def _with_ids(self, store: Store, writer: GreedyWriter) -> Samples:
        name, numbers = writer.decoder.tokens.ids.name, range(len(store))
        if not (lacking := [at for at in numbers if name not in store.shapes(at)]):
            return Samples.of_passages(store, writer.decoder)
        spool, labels = Spool(self.fed), map(store.label, track(numbers, "Decoding", len(store)))
        feeds = ((x, writer.completed(store.read(at), x)) for at, x in enumerate(labels))
        written = Store(spool.add_labelled(feeds, store.label(0)), self.fed, (), None, spool)
        samples = Samples.of_passages(written, writer.decoder)
        total = counted(len(store), "sample")
        samples.notes.append(
            f"The original wrote the '{name}' of {len(lacking):,} of {total}, such "
            f"as {store.label(lacking[0])}, which held none."
        )
        return samples

    def _few_rows(self, samples: Samples) -> int:
        """How many rows the samples hold, if so few that they may be strays; else 0."""
        rows = samples.count
        if rows <= _MOST_STRAYS and (spec := next(iter(self.batched), None)) and spec.dims:
            feeds = (samples[x[0]] for x in samples.streams) if samples.are_passages else samples
            arrays = (feed[spec.name] for feed in feeds if spec.name in feed)
            rows = sum(array.shape[spec.batch_axis] for array in arrays)
        return rows if rows <= _MOST_STRAYS else 0


def _origin(source: Path, samples: Samples, read: Collection[Path]) -> SamplesRead:
    return SamplesRead(str(source), samples.count, len(read), unread_by_suffix(source, read))


def _holds_passages(store: Store, decoder: Decoder) -> bool:
    """Whether no mask reaches back past its own ids, as those of a stream's steps would."""
    ids, mask, axis = decoder.tokens.ids, decoder.tokens.mask, decoder.tokens.axis
    if mask is None or mask.is_optional or not mask.dims:
        return False
    return all(x[mask.name][-1] == x[ids.name][axis] for x in map(store.shapes, range(len(store))))
