"""The inputs of a model that takes a waveform."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lpconvert.errors import SampleError
from lpconvert.samples.inputs import Dim, Feed, Input

_RATE = re.compile(r"sr|fs|rate|sampl(e|ing)_?rate", re.IGNORECASE)
_LENGTH = re.compile(r"(.*_)?(len|length|num_samples)s?", re.IGNORECASE)
# A `padding_mask` is left to loaders: it marks the padding in some models, and the rest in others.
_MASK = re.compile(r"((attention|input)_)?mask", re.IGNORECASE)
_FEATURES = re.compile(
    r"feat|mel($|[^o])|spec($|s|t|_)|fbank|mfcc|stft|embed|hidden", re.IGNORECASE
)


@dataclass(frozen=True)
class WaveformInputs:
    waveform: Input
    time_axis: int
    stereo_axis: int | None
    rate: Input | None
    length: Input | None
    mask: Input | None

    @property
    def fixed_length(self) -> int | None:
        size = (self.waveform.dims or ())[self.time_axis]
        return size if isinstance(size, int) else None

    @property
    def has_batch_axis(self) -> bool:
        return self.waveform.batch_axis not in (self.time_axis, self.stereo_axis)

    def feed(self, sound: np.ndarray, heard: int, rate: int) -> Feed:
        """One row. `sound` is [time, channels], and holds padding after `heard` points."""
        spec, points = self.waveform, len(sound)
        shape = [1] * len(spec.dims or ())
        shape[self.time_axis] = points
        if self.stereo_axis is not None:
            shape[self.stereo_axis] = 2
            sound = sound.T if self.stereo_axis < self.time_axis else sound
        if spec.dtype == np.int16:
            sound = np.rint(sound * 32768).clip(-32768, 32767).astype(np.int16)
        feed = {spec.name: sound.reshape(shape)}
        for other, value in (self.rate, rate), (self.length, heard):
            if other:
                feed[other.name] = np.full([1] * len(other.dims or ()), value)
        if self.mask:
            rank = len(self.mask.dims or shape)
            feed[self.mask.name] = np.array(np.arange(points) < heard, ndmin=rank)
        return feed


def waveform_inputs(inputs: Sequence[Input]) -> WaveformInputs:
    """`inputs` are those that samples must feed."""
    inputs = [spec for spec in inputs if not spec.is_optional]
    rate = next((x for x in inputs if _RATE.fullmatch(x.name)), None)
    length = next((x for x in inputs if _LENGTH.fullmatch(x.name) and x.dtype.kind in "iu"), None)
    mask = next((x for x in inputs if _MASK.fullmatch(x.name)), None)
    others = [spec for spec in inputs if spec not in (rate, length, mask)]
    if len(others) != 1:
        names = ", ".join(f"'{spec.name}'" for spec in others) or "none"
        raise SampleError(
            f"audio files feed one waveform, but the model's inputs are {names}. If some are a "
            "stream's state, add --state INPUT=OUTPUT. Otherwise make the feeds with --loader."
        )
    spec = others[0] if others[0].dims is not None else replace(others[0], dims=(None, None))
    dims = spec.dims or ()
    axes = [at for at, size in enumerate(dims) if not _counts_channels(size)]
    if len(axes) > 1 or (axes and "batch" in str(dims[axes[0]]).lower()):
        axes = [at for at in axes if at != spec.batch_axis]
    holds_sound = spec.dtype == np.int16 or "float" in spec.dtype.name
    is_shaped = len(axes) == 1 and len(dims) <= 3 and not spec.is_sequence
    if not (holds_sound and is_shaped) or _FEATURES.search(spec.name):
        raise SampleError(
            f"audio files cannot feed the input '{spec.name}', which is {others[0].describe()} and "
            "so takes no waveform. Compute its features, such as a mel spectrogram, with --loader."
        )
    stereo = (at for at, size in enumerate(dims) if size == 2 and (len(dims) == 2 or at))
    return WaveformInputs(spec, axes[0], next(stereo, None), rate, length, mask)


def takes_waveform(inputs: Sequence[Input]) -> bool:
    try:
        waveform_inputs(inputs)
    except SampleError:
        return False
    return True


def _counts_channels(size: Dim) -> bool:
    return size in (1, 2) or "channel" in str(size).lower()
