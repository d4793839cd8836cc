"""The weights that are rounded in blocks, each with all the layers that read it."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from lpconvert.analysis.layers import Layer, LayerKind
from lpconvert.quant.blocks import BlockWeight
from lpconvert.quant.input_noise import InputNoise

_ROWS_COMPARED_AT_ONCE = 1024


@dataclass(frozen=True, eq=False)
class Matrix:
    """[channels, K]. A table's rows are its channels, so a tied table and its head are one."""

    layers: tuple[Layer, ...]

    @property
    def name(self) -> str:
        return self.layers[0].name

    @property
    def channels(self) -> int:
        return self.layers[0].layout.channels

    @property
    def k(self) -> int:
        return self.layers[0].layout.k

    @property
    def size(self) -> int:
        return self.channels * self.k

    @property
    def products(self) -> list[Layer]:
        return [layer for layer in self.layers if layer.kind is LayerKind.DENSE]

    @property
    def is_table(self) -> bool:
        return len(self.products) < len(self.layers)

    def array(self) -> np.ndarray:
        return by_channel(self.layers[0])


@dataclass
class Fit:
    rounded: dict[Matrix, BlockWeight] = field(default_factory=dict)
    inputs: dict[Matrix, InputNoise] = field(default_factory=dict)
    """Of the matrices whose products a sample reached."""


def by_channel(layer: Layer) -> np.ndarray:
    return layer.weights[0].matrices()[0].T


def find_matrices(layers: Iterable[Layer]) -> list[Matrix]:
    """In graph order. Exporters store a tied table twice, so equal values count as one weight."""
    alike: dict[object, list[list[Layer]]] = defaultdict(list)
    found: list[list[Layer]] = []
    for layer in layers:
        array = by_channel(layer)
        candidates = alike[array.shape, array[-1, :8].tobytes()]
        readers = next((x for x in candidates if _share_weight(x[0], layer)), None)
        if readers is None:
            candidates.append(readers := [])
            found.append(readers)
        readers.append(layer)
    return [Matrix(tuple(readers)) for readers in found]


def _share_weight(first: Layer, second: Layer) -> bool:
    if first.weights[0].key == second.weights[0].key:
        return True
    left, right, step = by_channel(first), by_channel(second), _ROWS_COMPARED_AT_ONCE
    starts = range(0, len(left), step)
    return all(np.array_equal(left[at : at + step], right[at : at + step]) for at in starts)
