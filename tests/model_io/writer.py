"""Saves models from forked children that are interrupted, so that the signals are real.

Run as `python -m tests.model_io.writer FOLDER`; the tests read the JSON that it prints.
"""

import json
import os
import resource
import signal
import sys
from itertools import count
from pathlib import Path

import numpy as np
import onnx

from lpconvert.errors import OutputError
from lpconvert.model_io import load_model, stage_model
from lpconvert.model_io.locks import folder_lock
from tests.model_io.models import linear, listing, save, weights

# The calls that change what is on disk, or who may change it.
STEPS = {"open", "write", "fsync", "flock", "close", "replace", "unlink", "mkdir"}
SEEDS = range(3)


class Bench:
    def __init__(self, folder):
        self.inputs, self.output = folder / "in", folder / "out/m.onnx"
        paths = [save(linear(seed), self.inputs / f"{seed}.onnx", f"{seed}.bin") for seed in SEEDS]
        self.sources = [load_model(path) for path in paths]
        self.original = listing(self.inputs)

    def write(self, seed):
        source = self.sources[seed]
        with stage_model(
            source.model, self.output, external_data=True, protect=source.files
        ) as staged:
            staged.commit()

    def seed_on_disk(self):
        """Which model onnx itself finds, whole, at the output path."""
        w, b = map(onnx.numpy_helper.to_array, onnx.load(self.output).graph.initializer)
        (seed,) = (x for x in SEEDS if np.array_equal(w, weights(x)))
        assert np.array_equal(b, weights(seed, 160))
        return seed

    def state(self):
        assert listing(self.inputs) == self.original
        return {"seed": self.seed_on_disk(), "files": len(listing(self.output.parent))}


def fork(work, *arguments):
    if child := os.fork():
        return child
    status = 1
    try:
        work(*arguments)
        status = 0
    except KeyboardInterrupt:
        status = 130
    except OutputError as error:
        status = 2 if "cannot write" in str(error) else 1
    finally:
        os._exit(status)


def wait(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def signal_at_every_step(bench, number):
    def interrupted_write(step):
        steps = count()

        def watch(_frame, event, function):
            if event == "c_return" and function.__name__ in STEPS and next(steps) == step:
                signal.raise_signal(number)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.setprofile(watch)
        bench.write(1)

    for step in count():
        bench.write(0)
        after_next_run = bench.state()
        status = wait(fork(interrupted_write, step))
        yield {"status": status, "before": after_next_run, **bench.state()}
        if status == 0:
            return


def full_disk(bench):
    def limited_write(limit):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        bench.write(1)

    bench.write(0)
    for limit in (0, 100, 50_000, weights().nbytes - 1):
        yield {"status": wait(fork(limited_write, limit)), **bench.state()}


def three_writers(bench):
    def keep_writing(seed):
        for _ in range(15):
            bench.write(seed)
            with folder_lock(bench.output.parent):
                bench.seed_on_disk()

    statuses = [wait(child) for child in [fork(keep_writing, seed) for seed in SEEDS]]
    yield {"statuses": statuses, **bench.state()}


SCENARIOS = {
    "kill": lambda bench: signal_at_every_step(bench, signal.SIGKILL),
    "interrupt": lambda bench: signal_at_every_step(bench, signal.SIGINT),
    "full_disk": full_disk,
    "three_writers": three_writers,
}

if __name__ == "__main__":
    root = Path(sys.argv[1])
    print(json.dumps({name: list(run(Bench(root / name))) for name, run in SCENARIOS.items()}))
