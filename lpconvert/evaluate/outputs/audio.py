"""Audio is compared by its magnitude spectrogram, since the ear does not hear a shift of phase."""

import numpy as np

# What vocoders are trained with at 16 to 24 kHz.
_WINDOW, _HOP = 1024, 256
_MIN_WAVEFORM = 4 * _WINDOW


def may_be_waveform(array: np.ndarray) -> bool:
    """One or two long rows of floats within -1..1, which change little from one to the next."""
    length = max(array.shape, default=0)
    if array.dtype.kind != "f" or length < _MIN_WAVEFORM or array.size > 2 * length:
        return False
    rows = np.moveaxis(array, array.shape.index(length), -1).astype(np.float64)
    return bool(np.abs(rows).max() <= 1 and np.diff(rows).var() < rows.var())


def spectrogram(waveform: np.ndarray) -> np.ndarray:
    """Time is the longest axis. Frames and frequencies replace it, as the last two axes."""
    waveform = np.atleast_1d(waveform).astype(np.float64)
    waveform = np.moveaxis(waveform, int(np.argmax(waveform.shape)), -1)
    padded = np.pad(waveform, [(0, 0)] * (waveform.ndim - 1) + [(_WINDOW // 2, _WINDOW // 2)])
    frames = np.lib.stride_tricks.sliding_window_view(padded, _WINDOW, axis=-1)[..., ::_HOP, :]
    window = np.hanning(_WINDOW)
    with np.errstate(invalid="ignore"):
        return np.abs(np.fft.rfft(frames * (window / window.sum())))
