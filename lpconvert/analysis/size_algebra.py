"""Arithmetic on the lengths of axes, some of which are known only at run time.

Two sizes that compare equal are equal in every run. Two that do not may be equal too.
"""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Dynamic:
    """A whole number times some unknowns, each with its power."""

    factor: int
    unknowns: frozenset[tuple[Hashable, int]]


Size = int | Dynamic


class Sum(NamedTuple):
    """An unknown that is a sum, as the length of a cache and its new tokens is."""

    terms: frozenset[Size]


class _Choice(NamedTuple):
    how: str
    among: frozenset[Size]


def unknown(key: Hashable) -> Dynamic:
    return Dynamic(1, frozenset({(key, 1)}))


def factors(size: Size) -> tuple[int, Counter[Hashable]]:
    if isinstance(size, int):
        return size, Counter()
    return size.factor, Counter(dict(size.unknowns))


def product(sizes: Iterable[Size]) -> Size:
    factor, unknowns = 1, Counter[Hashable]()
    for number, others in map(factors, sizes):
        factor, unknowns = factor * number, unknowns + others
    return _size(factor, unknowns)


def quotient(dividend: Size, divisor: Size) -> Size | None:
    """None unless it divides exactly, whatever the unknowns are."""
    (above, unknowns), (below, cancelled) = factors(dividend), factors(divisor)
    if not below or above % below or not cancelled <= unknowns:
        return None
    return _size(above // below, unknowns - cancelled)


def total(sizes: Iterable[Size]) -> Size:
    counts = Counter[Size]()
    for size in sizes:
        factor, unknowns = factors(size)
        inner = _only_unknown(_size(1, unknowns))
        for term in inner.terms if isinstance(inner, Sum) else [_size(1, unknowns)]:
            number, rest = factors(term)
            counts[_size(1, rest)] += factor * number
    terms = frozenset(product([term, count]) for term, count in counts.items() if count)
    return unknown(Sum(terms)) if len(terms) > 1 else next(iter(terms), 0)


def least(left: Size, right: Size) -> Size:
    if isinstance(left, int) and isinstance(right, int):
        return min(left, right)
    return left if left == right else unknown(_Choice("least", frozenset({left, right})))


def broadcast(sizes: Iterable[Size]) -> Size:
    """The length of a result, given that its operands did broadcast."""
    among = {x for size in sizes for x in _among(size, "broadcast") or [size] if x != 1}
    if fixed := [x for x in among if isinstance(x, int)]:
        return fixed[0]
    # A table of positions that is cut to a length broadcasts with that length only if it is enough.
    among -= {x for x in among if _among(x, "least") & among}
    if len(among) > 1:
        return unknown(_Choice("broadcast", frozenset(among)))
    return next(iter(among), 1)


def is_length(size: Size) -> bool:
    """Whether it is never negative."""
    factor, unknowns = factors(size)
    sums = (x for x in unknowns if isinstance(x, Sum))
    return factor >= 0 and all(is_length(term) for x in sums for term in x.terms)


def _size(factor: int, unknowns: Counter[Hashable]) -> Size:
    return Dynamic(factor, frozenset(unknowns.items())) if unknowns and factor else factor


def _only_unknown(size: Size) -> Hashable:
    factor, unknowns = factors(size)
    return next(iter(unknowns)) if factor == unknowns.total() == 1 else None


def _among(size: Size, how: str) -> frozenset[Size]:
    choice = _only_unknown(size)
    return choice.among if isinstance(choice, _Choice) and choice.how == how else frozenset()
