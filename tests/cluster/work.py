"""Work for the tests' own worker processes, some of which ends the process that does it."""

import os
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from lpconvert.calibrate import observe
from lpconvert.errors import SampleError
from lpconvert.model_io import load_model
from lpconvert.passes.prepare import prepare
from lpconvert.quant.observers import Histogram
from lpconvert.runtime import Runtime
from lpconvert.samples import open_samples
from lpconvert.settings.options import SampleOptions

FATAL_LOADER = "import os\ndef feeds(): os._exit(1)"


@dataclass
class FatalHistogram(Histogram):
    """Ends its process partway through a shard, once."""

    fuse: Path = field(default_factory=Path)

    def observe(self, array, sample):
        super().observe(array, sample)
        if sample == 6 and self.fuse.is_file():
            self.fuse.unlink()
            os._exit(1)


def histograms(executor, empty):
    model = load_model(Path("model.onnx")).model
    prepare(model)
    samples = open_samples(Path("calib"), model, SampleOptions())
    watches = {name: (name, empty) for name in ("first", "last")}
    found = observe(model, samples, watches, Runtime(), executor)
    return {name: (x.range, np.ndarray.tobytes(x.counts)) for name, x in found.items()}


def element(array, index):
    if index < 0:
        os._exit(1)
    if index >= len(array):
        raise SampleError("past the end.")
    return int(array[index])


def linger(folder, _):
    Path(folder, f"{os.getpid()}.pid").touch()
    time.sleep(600)
