"""Time a converted model against its original, for the report. No decision reads a timing."""

import math
import statistics
import time
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from lpconvert.runtime import Runtime

_TIMING_SECONDS, _MIN_TIMINGS = 0.5, 3


def measure_speedup(
    original: ir.Model, converted: ir.Model, feed: Mapping[str, Any], runtime: Runtime
) -> float:
    """The median ratio of one-thread latencies, interleaved so that noise hits both alike."""
    sessions = [runtime.open(model, threads=1) for model in (original, converted)]
    # Windows counts thread time in ticks far longer than a small model's run.
    is_fine = time.get_clock_info("thread_time").implementation.startswith("clock_gettime")
    clock = time.thread_time if is_fine else time.perf_counter
    ratios: list[float] = []
    deadline = time.perf_counter() + _TIMING_SECONDS
    while len(ratios) < _MIN_TIMINGS or (time.perf_counter() < deadline and len(ratios) < 200):
        spent = []
        for session in sessions:
            start = clock()
            session.run(feed)
            spent.append(max(clock() - start, math.ulp(1.0)))
        ratios.append(spent[0] / spent[1])
    return statistics.median(ratios)
