"""What `--effort` allows. Every bound is a count, so that no clock or machine changes a result."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Effort:
    survey_samples: int
    """For the coarse looks at ranges that decide which ops between layers stay in float."""
    fitting_samples: int | None
    """For smoothing, ranges and rounding. None stands for all."""
    rows_per_input: int
    """For rounding a layer's weights: how many rows of its input, as a multiple of their length."""
    dense_inputs: int
    convolution_inputs: int
    """A layer with more is rounded in parts, since the work grows with their square.

    Parts of 1,536 cost ResNet-50 0.1 dB, and DistilBERT 1.2 dB.
    """
    ranking_trials: int
    level_trials: int
    confirming_samples: int
    """From each set. A stream gives eight times as many steps."""
    confirming_work: float
    """In multiply-adds. It cuts the samples that were fitted on, to no fewer than were held out."""
    path_trials: int
    pruning_trials: int
    margin_steps: int
    resolution: float
    """In quantizing, no trial is run to save less than this share of the time or the size.

    In 16 bits that let pruning go on to plans that held by luck, at a cost of 3 dB on PaddleOCR.
    """


# On the benchmark's models, fewer ranking or level trials than these gave slower results.
NORMAL = Effort(
    survey_samples=6,
    fitting_samples=None,
    rows_per_input=6,
    dense_inputs=8192,
    convolution_inputs=1536,
    ranking_trials=64,
    level_trials=32,
    confirming_samples=64,
    confirming_work=4e10,
    path_trials=12,
    pruning_trials=12,
    margin_steps=3,
    resolution=0.02,
)
EFFORTS = {
    "fast": Effort(4, 32, 2, 1024, 512, 20, 8, 16, 0, 6, 0, 1, 0.1),
    "normal": NORMAL,
    "thorough": Effort(64, None, 64, 8192, 8192, 128, 64, 128, math.inf, 16, 24, 4, 0.0),
}
