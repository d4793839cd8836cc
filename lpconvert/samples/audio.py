"""WAV and FLAC files as a model's waveform. Each is decoded once, into the spool."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lpconvert.errors import ConfigError, SampleError
from lpconvert.samples.inputs import Feed
from lpconvert.samples.preprocessor import PreprocessorConfig
from lpconvert.samples.spool import Spool
from lpconvert.samples.stored import MAX_SAMPLE_BYTES, Record, reading
from lpconvert.samples.waveform_inputs import WaveformInputs
from lpconvert.settings.options import SampleOptions
from lpconvert.wording import counted

# Attention's memory grows with the square of a clip's length. A stream's length costs only time.
_CLIP_SECONDS, _STREAM_SECONDS = 30, 600
_BLOCK_POINTS = 1 << 16
_APPLIED_KEYS = ("sampling_rate", "padding_value")
_WAVEFORM_KEYS = ("do_normalize", "feature_size")
_VARIANCE_FLOOR = 1e-7  # as in wav2vec 2.0's feature extractor


class AudioFeeds:
    """A file is one sample or, if `is_stream`, a stream of consecutive chunks."""

    def __init__(
        self,
        inputs: WaveformInputs,
        options: SampleOptions,
        config_file: Path | None,
        *,
        is_stream: bool,
    ) -> None:
        self._inputs, self._is_stream, self._max_length = inputs, is_stream, options.max_length
        self._rate, self._normalises, self._padding = options.sample_rate or 0, False, 0.0
        self.notes: list[str] = []
        self.config: Path | None = None
        """The preprocessor config, if it was used."""
        self.read: list[Path] = []
        self._cut: list[Path] = []
        if config_file is not None:
            self._apply(PreprocessorConfig(config_file))
        spec = inputs.waveform
        self.batch_size = options.batch_size or spec.fixed_batch if inputs.has_batch_axis else None
        if (options.batch_size or 1) > 1 and (is_stream or not inputs.has_batch_axis):
            why = "each file is a stream" if is_stream else f"'{spec.name}' has no batch axis"
            raise ConfigError(f"audio files cannot be batched, since {why}. Drop --batch-size.")
        self._step = inputs.fixed_length or options.max_length or 0
        if is_stream and not self._step:
            raise ConfigError(
                f"the input '{spec.name}' is {spec.describe()}, which does not say how much audio "
                "a step takes. Give the number of points with --max-length, such as 512."
            )

    def _apply(self, config: PreprocessorConfig) -> None:
        if "sampling_rate" not in config.values:
            self.notes.append(f"{config.path} says nothing of audio.")
            return
        self.config = config.path
        self._rate = self._rate or config.whole("sampling_rate", config.values["sampling_rate"])
        self._padding = config.number("padding_value", 0)
        applied = [
            *_APPLIED_KEYS,
            *["padding_side"] * (config.values.get("padding_side") != "left"),
        ]
        # Otherwise it describes features, which a model that takes a waveform computes itself.
        if config.values.get("feature_size", 1) == 1 and self._inputs.waveform.dtype != np.int16:
            self._normalises = config.switch("do_normalize", config.is_for("Wav2Vec2"))
            applied += _WAVEFORM_KEYS
        self.notes += config.not_applied(applied)

    def records(self, files: Sequence[Path], spool: Spool, source: Path) -> list[Record]:
        self._survey(files, source)
        if self._is_stream:
            records = []
            for path in self.read:
                records += spool.add_labelled(
                    [(str(path), self._steps(path))], str(path), str(path)
                )
        else:
            records = spool.add_labelled(self._clips(), str(source))
        if self._cut and (self._is_stream or self._limit != self._max_length):
            fix = " --max-length sets the number of points." * (not self._step)
            read = counted(len(self.read), "audio file")
            were = "was cut to its" if len(self._cut) == 1 else "were cut to their"
            self.notes.append(
                f"{len(self._cut):,} of {read}, such as {self._cut[0]}, "
                f"{were} first {self._limit / self._rate:.3g} s.{fix}"
            )
        return records

    def describe(self) -> str:
        channels = "Mono" if self._inputs.stereo_axis is None else "Stereo"
        text = f"{channels} audio at {self._rate:,} Hz"
        text += ", with zero mean and unit variance" * self._normalises
        if self._is_stream:
            return f"{text}, in steps of {self._step:,} points"
        if self._inputs.fixed_length:
            return f"{text}, cut or padded to {self._step:,} points"
        return text + f", up to {self._step:,} points" * bool(self._step)

    @property
    def _limit(self) -> int:
        """How many points of a file are used."""
        if self._is_stream:
            return max(self._step, _STREAM_SECONDS * self._rate)
        limits = filter(None, (self._inputs.fixed_length, self._max_length))
        return min(limits, default=_CLIP_SECONDS * self._rate)

    def _survey(self, files: Sequence[Path], source: Path) -> None:
        """Leave out the files without sound, and settle the rate."""
        rates: dict[int, Path] = {}
        empty: list[Path] = []
        for path in files:
            with _opened(path) as file:
                if file.frames:
                    rates.setdefault(file.samplerate, path)
                (self.read if file.frames else empty).append(path)
        if not self.read:
            raise SampleError(f"{source} holds no sound: its audio has a length of 0.")
        if not self._rate and len(rates) > 1:
            found = " and ".join([f"{path} is at {x:,} Hz" for x, path in rates.items()][:2])
            raise SampleError(f"{found}. Give the model's rate with --sample-rate.")
        if not self._rate:
            [self._rate] = rates
            self.notes.append(
                f"Nothing says which rate the model expects, so audio kept its own {self._rate:,} "
                "Hz. Give the model's with --sample-rate."
            )
        if empty:
            self.notes.append(f"Audio files of length 0 were passed over, such as {empty[0]}.")

    def _clips(self) -> Iterator[tuple[str, Feed]]:
        """Each padded to the fixed length, or to the longest of its batch."""
        size = self.batch_size or 1
        for start in range(0, len(self.read), size):
            batch = {path: self._sound(path) for path in self.read[start : start + size]}
            length = self._inputs.fixed_length or max(map(len, batch.values()))
            for path, sound in batch.items():
                yield str(path), self._feed(sound, length)

    def _steps(self, path: Path) -> Feed:
        """Stacked, with the last one padded."""
        sound, step = self._sound(path), self._step
        feeds = [self._feed(sound[at : at + step], step) for at in range(0, len(sound), step)]
        return {name: np.stack([feed[name] for feed in feeds]) for name in feeds[0]}

    def _feed(self, sound: np.ndarray, length: int) -> Feed:
        padded = np.full((length, sound.shape[1]), self._padding, np.float32)
        padded[: len(sound)] = sound
        return self._inputs.feed(padded, len(sound), self._rate)

    def _sound(self, path: Path) -> np.ndarray:
        """[time, channels]. No more of a long file is decoded than is used."""
        channels = 1 if self._inputs.stereo_axis is None else 2
        with _opened(path) as file:
            import soxr

            ratio = self._rate / file.samplerate
            # A second more than is used keeps the resampler's edge out of the result.
            wanted = min(file.frames, int(self._limit / ratio) + file.samplerate)
            if 4 * channels * wanted * max(ratio, 1) > MAX_SAMPLE_BYTES:
                raise SampleError(
                    f"{path} expands past the limit of {MAX_SAMPLE_BYTES >> 30} GiB. "
                    "Check --sample-rate and --max-length."
                )
            sound = np.empty((wanted, channels), np.float32)
            for at in range(0, wanted, _BLOCK_POINTS):
                part = sound[at : at + _BLOCK_POINTS]
                block = file.read(len(part), "float32", always_2d=True)
                if len(block) < len(part):
                    raise ValueError("it is shorter than its header says")
                part[:] = block if file.channels == channels else block.mean(1, keepdims=True)
            if not np.isfinite(sound).all():
                raise SampleError(f"{path} holds NaN or infinity. Fix or remove it.")
            if ratio != 1:
                sound = soxr.resample(sound, file.samplerate, self._rate)
        if not len(sound):
            raise SampleError(f"{path} is shorter than one point at {self._rate:,} Hz. Remove it.")
        self._cut += [path] * (len(sound) > self._limit)
        sound = sound[: self._limit]
        if self._normalises:
            return (sound - sound.mean()) / np.sqrt(sound.var() + _VARIANCE_FLOOR)
        return sound


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        import soundfile
        import soxr  # noqa: F401
    except (ImportError, OSError) as error:  # OSError: soundfile finds no libsndfile
        raise SampleError(
            "reading audio needs soundfile and soxr. Run: pip install 'lpconvert[audio]'"
        ) from error
    # Python opens the file, so that a missing one is not reported as a damaged one.
    with reading(path), path.open("rb") as raw:
        try:
            with soundfile.SoundFile(raw.fileno(), closefd=False) as file:
                yield file
        except soundfile.LibsndfileError as error:
            raise ValueError(error.error_string.rstrip(".")) from error
