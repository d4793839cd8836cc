"""How stages tell whoever is watching about long work. Only the command line displays it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

Item = TypeVar("Item")
Listener = Callable[[str, int, int], None]
"""Called with a label, the steps done and the steps in all. Equal counts end the task."""

_listener: ContextVar[Listener | None] = ContextVar("progress listener", default=None)


@contextmanager
def reporting_to(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def advance(label: str, done: int, total: int) -> None:
    if (listener := _listener.get()) is not None:
        listener(label, done, total)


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
