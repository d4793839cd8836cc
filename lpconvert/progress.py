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

    @property
    def ended(self) -> bool:
        return self.total is not None and self.done >= self.total


class Remark(NamedTuple):
    label: str
    text: str


Event = Count | Remark
Listener = Callable[[Event], None]

_listener: ContextVar[Listener | None] = ContextVar("progress listener", default=None)


@contextmanager
def reporting_to(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def tell(event: Event) -> None:
    if (listener := _listener.get()) is not None:
        listener(event)


def advance(label: str, done: int, total: int | None) -> None:
    """Begin a stage or move it on. Equal counts end it."""
    tell(Count(label, done, total))


def remark(label: str, text: str) -> None:
    """A few words, such as the best result so far, to show with a stage's count until it ends."""
    tell(Remark(label, text))


@contextmanager
def stage(label: str) -> Iterator[None]:
    """Work of one step."""
    advance(label, 0, 1)
    try:
        yield
    finally:
        advance(label, 1, 1)


def track(items: Iterable[Item], label: str, total: int) -> Iterator[Item]:
    try:
        for done, item in enumerate(items):
            advance(label, done, total)
            yield item
    finally:
        advance(label, total, total)
