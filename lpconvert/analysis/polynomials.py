"""Polynomials in a tensor x, mean(x), mean(x²) and one root, with arrays for coefficients.

An operation gives None where the result is no such polynomial, or is too large to be a norm's.
"""

import math
from typing import NamedTuple

import numpy as np

MAX_COEFFICIENT_SIZE = 1 << 18


class Powers(NamedTuple):
    x: int = 0
    mean: int = 0
    mean_square: int = 0
    root: int = 0


Terms = dict[Powers, np.ndarray]
"""No term is dropped for being zero, so a value with a power of x has every axis of x."""


def times(terms: Terms, factor: float) -> Terms:
    return {powers: np.asarray(x * factor) for powers, x in terms.items()}


def add(first: Terms, second: Terms) -> Terms | None:
    if not _broadcast(first, second):
        return None
    return {x: np.asarray(first.get(x, 0) + second.get(x, 0)) for x in first | second}


def multiply(first: Terms, second: Terms | None) -> Terms | None:
    if second is None or not _broadcast(first, second):
        return None
    terms: Terms = {}
    for left, a in first.items():
        for right, b in second.items():
            powers = Powers(*map(sum, zip(left, right, strict=True)))
            terms[powers] = np.asarray(terms.get(powers, 0) + a * b)
    return terms


def inverse(terms: Terms) -> Terms | None:
    (powers, factor), *others = terms.items()
    if others or powers != Powers(root=powers.root) or not factor.all():
        return None
    return {Powers(root=-powers.root): np.asarray(1 / factor)}


def mean(terms: Terms) -> Terms | None:
    """Over the axes of mean(x). Only x varies along them, so the coefficients must be scalars."""
    if not 0 < max(x.x for x in terms) <= 2 or any(x.size != 1 for x in terms.values()):
        return None
    means: Terms = {}
    for old, factor in terms.items():
        new = Powers(0, old.mean + (old.x == 1), old.mean_square + (old.x == 2), old.root)
        means[new] = np.asarray(means.get(new, 0) + factor.item())
    return means


def _broadcast(first: Terms, second: Terms) -> bool:
    """Whether the constants fit each other, as they need not in a branch that never runs."""
    try:
        shape = np.broadcast_shapes(*(x.shape for x in (*first.values(), *second.values())))
    except ValueError:
        return False
    return math.prod(shape) <= MAX_COEFFICIENT_SIZE
