"""Time a converted model against its original, for the report. No decision reads a timing."""

import math
import statistics
import time
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from lpconvert.runtime import Session
from lpconvert.samples import Feed, Samples
from lpconvert.samples.run import first_calls

_TIMING_SECONDS, _MIN_TIMINGS = 0.5, 3
# From about here on a prompt is bound by arithmetic, as a longer one is, and not by memory.
_PROMPT_TOKENS = 64


class Speedups(NamedTuple):
    """The original's latency on one thread over the converted model's."""

    call: float
    """For a decoder with a cache, a call that adds one token."""
    prompt: float | None = None
    prompt_tokens: int | None = None


def measure_speedups(sessions: Sequence[Session], samples: Samples, *, on_gpu: bool) -> Speedups:
    """`sessions` are the original's and the converted model's, each on one thread."""
    ratio = partial(_median_ratio, sessions, on_gpu=on_gpu)
    first = first_calls(samples, 1)
    if not first.are_passages or len(first) < 2:
        return Speedups(ratio([first[0]] * 2))
    calls = first.calls(0).shortened(_PROMPT_TOKENS)
    prompt, step = calls.feed(0), calls.feed(1)
    steps = [step | first.carried(prompt, session.run(prompt)) for session in sessions]
    token = ratio(steps)
    if calls.decoder.tokens_in_a_call:  # it takes a prompt in steps too
        return Speedups(token)
    return Speedups(token, ratio([prompt] * 2), calls.ends[0])


def _median_ratio(sessions: Sequence[Session], feeds: Sequence[Feed], *, on_gpu: bool) -> float:
    """The runs are interleaved, so that noise hits both alike."""
    # Windows counts thread time in ticks far longer than a small model's run.
    is_fine = time.get_clock_info("thread_time").implementation.startswith("clock_gettime")
    clock = time.thread_time if is_fine and not on_gpu else time.perf_counter
    for session, feed in zip(sessions, feeds, strict=True) if on_gpu else ():
        session.run(feed)  # a GPU chooses and loads its kernels in the first run
    ratios: list[float] = []
    deadline = time.perf_counter() + _TIMING_SECONDS
    while len(ratios) < _MIN_TIMINGS or (time.perf_counter() < deadline and len(ratios) < 200):
        spent = []
        for session, feed in zip(sessions, feeds, strict=True):
            start = clock()
            session.run(feed)
            spent.append(max(clock() - start, math.ulp(1.0)))
        ratios.append(spent[0] / spent[1])
    return round(statistics.median(ratios), 2)
