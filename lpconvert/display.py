"""What the command line shows while it works: bars on a terminal, and plain lines elsewhere."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from lpconvert.progress import Count, Event, JobEnded, Listener, Remark

if TYPE_CHECKING:
    from rich.console import Console

# The promise is 30 seconds. A native call that holds Python's lock delays a line.
HEARTBEAT_SECONDS = 20.0

_Key = tuple[str, str]
"""A job, which may be empty, and a label."""


def console(*, err: bool = False) -> "Console":
    from rich.console import Console

    made = Console(stderr=err, markup=False, highlight=False, emoji=False)
    if not made.is_terminal:  # a CI log has no width, and rich would assume 80
        made.width = max(made.width, 100)
    return made


def log(text: str) -> None:
    """One line on stderr. Losing its reader changes neither the work nor the exit code."""
    from lpconvert.report.text import plain

    if sys.stderr is None:
        return
    try:
        sys.stderr.write(f"{plain(text)}\n")
        sys.stderr.flush()
    except OSError:  # Python would try the same bytes again as it exits, and fail with 120
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), sys.stderr.fileno())


def showing_progress(quiet: bool) -> AbstractContextManager[Listener | None]:
    if quiet or sys.stderr is None:
        return nullcontext()
    can_redraw = sys.stderr.isatty() and console(err=True).is_interactive
    return _bars() if can_redraw else _lines()


@dataclass
class _OpenStage:
    count: Count
    remark: str = ""

    def details(self) -> str:
        done, total = self.count.done, self.count.total
        count = f"{done:,}" if total is None else f"{done:,} of {total:,}" * (total > 1)
        return ", ".join(filter(None, [count, self.remark]))

    def __str__(self) -> str:
        return (
            f"{self.count.label} ({details})" if (details := self.details()) else self.count.label
        )


def _update(stages: dict[_Key, _OpenStage], event: Event) -> None:
    """`stages` holds those under way, the outermost first."""
    if isinstance(event, JobEnded):
        for key in [key for key in stages if key[0] == event.job]:
            del stages[key]
        return
    key = event.job, event.label
    if isinstance(event, Remark):
        stages.setdefault(key, _OpenStage(Count(event.label, 0, 1, event.job))).remark = event.text
    elif event.ended:
        stages.pop(key, None)
    else:
        stages.setdefault(key, _OpenStage(event)).count = event


def _of_job(job: str, text: str) -> str:
    return f"{job}: {text}" if job else text


class ProgressLog:
    """A line when a stage first begins, and at each heartbeat one on all that is under way."""

    def __init__(self) -> None:
        self._stages: dict[_Key, _OpenStage] = {}
        self._announced: set[_Key] = set()
        self._start, self._lock = time.monotonic(), threading.RLock()

    def __call__(self, event: Event) -> None:
        with self._lock:
            _update(self._stages, event)
            if isinstance(event, JobEnded):
                self._write(event.job, event.outcome)
                self._announced = {key for key in self._announced if key[0] != event.job}
            elif (key := (event.job, event.label)) in self._stages and key not in self._announced:
                self._announced.add(key)
                self._write(event.job, f"{event.label}...")

    def beat(self) -> None:
        with self._lock:
            by_job: dict[str, list[str]] = {}
            for (job, _), stage in [*self._stages.items()]:
                by_job.setdefault(job, []).append(str(stage))
            for job, stages in (by_job or {"": ["Working"]}).items():
                self._write(job, " > ".join(stages))

    def _write(self, job: str, text: str) -> None:
        log(f"[{timedelta(seconds=int(time.monotonic() - self._start))}] {_of_job(job, text)}")


@contextmanager
def _lines() -> Iterator[Listener]:
    """The heartbeat has a thread of its own, since one native call may take minutes."""
    lines, is_over = ProgressLog(), threading.Event()

    def keep_beating() -> None:
        while not is_over.wait(HEARTBEAT_SECONDS):
            lines.beat()

    heart = threading.Thread(target=keep_beating, daemon=True)
    heart.start()
    try:
        yield lines
    finally:
        is_over.set()
        heart.join()


@contextmanager
def _bars() -> Iterator[Listener]:
    from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

    from lpconvert.report.text import plain

    stages: dict[_Key, _OpenStage] = {}
    tasks: dict[_Key, TaskID] = {}
    lock = threading.RLock()  # workers' events come on another thread
    title, details = (
        TextColumn(f"{{task.{x}}}", markup=False) for x in ("description", "fields[details]")
    )
    columns = title, BarColumn(20), TimeElapsedColumn(), details

    def show(event: Event) -> None:
        with lock:
            _update(stages, event)
            for key in tasks.keys() - stages.keys():
                bars.remove_task(tasks.pop(key))
            for key, stage in [*stages.items()]:
                if key not in tasks:
                    tasks[key] = bars.add_task(plain(_of_job(*key)), total=None, details="")
                done, total = stage.count.done, stage.count.total
                total = None if total == 1 else total  # a bar without a total pulses
                bars.update(tasks[key], completed=done, total=total, details=plain(stage.details()))

    with Progress(*columns, console=console(err=True), transient=True) as bars:
        yield show
