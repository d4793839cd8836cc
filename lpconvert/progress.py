"""How stages tell whoever is watching about long work. Only the command line displays it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, TypeVar

Item = TypeVar("Item")


class Count(NamedTuple):
    """How far a stage is. The total is None while it is not known."""

    label: str
    done: int
    total: int | None
    job: str = ""

    @property
    def ended(self) -> bool:
        return self.total is not None and self.done >= self.total


class Remark(NamedTuple):
    label: str
    text: str
    job: str = ""


class JobEnded(NamedTuple):
    """It ends all of the job's stages, which a worker that died has left open."""

    job: str
    outcome: str


Event = Count | Remark | JobEnded
Listener = Callable[[Event], None]

_listener: ContextVar[Listener | None] = ContextVar("progress listener", default=None)
_job: ContextVar[str] = ContextVar("progress job", default="")


@contextmanager
def reporting_to(listener: Listener | None) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def current_listener() -> Listener | None:
    return _listener.get()


@contextmanager
def in_job(name: str) -> Iterator[None]:
    """The block's stages belong to one of several conversions."""
    token = _job.set(name)
    try:
        yield
    finally:
        _job.reset(token)


def tell(event: Event) -> None:
    if (listener := _listener.get()) is not None:
        listener(event)


def advance(label: str, done: int, total: int | None) -> None:
    """Begin a stage or move it on. Equal counts end it."""
    tell(Count(label, done, total, _job.get()))


def remark(label: str, text: str) -> None:
    """A few words, such as the best result so far, to show with a stage's count until it ends."""
    tell(Remark(label, text, _job.get()))


@contextmanager
def stage(label: str) -> Iterator[None]:
    """Work of one step. It also decorates a function."""
    advance(label, 0, 1)
    try:
        yield
    finally:
        advance(label, 1, 1)


def track(items: Iterable[Item], label: str, total: int) -> Iterator[Item]:
    """The stage begins before the first item is made, which may be the long part."""
    try:
        advance(label, 0, total)
        for done, item in enumerate(items, 1):
            yield item
            advance(label, done, total)
    finally:
        advance(label, total, total)
