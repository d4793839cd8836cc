"""The options that say how samples are read. Plain data, so the command line loads it quickly."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class SampleOptions:
    batch_size: int | None = None
    # (input, output) pairs: each step's output is the next step's input.
    state: tuple[tuple[str, str], ...] = ()
    # (height, width). An image option that is None is read from the model's input.
    image_size: tuple[int, int] | None = None
    image_mean: tuple[float, ...] | None = None
    image_std: tuple[float, ...] | None = None
    image_channels: Literal["rgb", "bgr", "grey"] | None = None
    image_layout: Literal["nchw", "nhwc"] | None = None
