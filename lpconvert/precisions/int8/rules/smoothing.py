"""Measure channels, and choose where smoothing and outlier decomposition pay for themselves."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.channel_regions import Region, axes_after_channels, find_region, free_offset
from lpconvert.analysis.cost import ELEMENT_COST, Shapes, elements, multiply_adds
from lpconvert.analysis.layers import Layer, LayerKind
from lpconvert.graph.walk import is_op, name_of
from lpconvert.plan import Plan, Precision
from lpconvert.precisions.int8.graph import Int8Graph
from lpconvert.progress import track
from lpconvert.quant.moments import ChannelStats
from lpconvert.quant.observers import Observe
from lpconvert.quant.smoothquant import Reader, Smoothing, best_smoothing, centring, widest_channels

# An added op must buy this many dB in its layers' own error for doubling their time.
_DB_PER_DOUBLING = 25.0
_MIN_GAIN_DB = 0.3
_OUTLIER_CHANNELS, _MIN_TO_SPLIT = 8, 128
# In multiply-adds. Along the last axis, ONNX Runtime's Gather copies one element at a time.
_GATHER_COST = 700.0
# For each element of a layer's result: the small product and the Add, as profiled on DistilBERT.
_SPLIT_RESULT_COST = 48.0


class Placement(Enum):
    """Where a step's scale goes."""

    FOLDED = auto()
    """Into whatever feeds and reads the value's region."""
    BEFORE_READERS = auto()
    AFTER_PRODUCER = auto()
    NOWHERE = auto()
    """The step only shifts, or leaves the range to run time."""


@dataclass(frozen=True)
class SmoothingStep:
    """One rewrite, by names."""

    placement: Placement
    smoothing: Smoothing
    value: str
    axes_after: int
    layers: Sequence[str]
    """The value's readers, or with `AFTER_PRODUCER` its producer."""
    quantized: Collection[str] = ()
    """The quantized values of a region."""
    outliers: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    """Channels that go round the readers, in float."""


@dataclass(frozen=True)
class _Site:
    """A quantized value with a known channel axis."""

    value: ir.Value
    channels: int
    axes_after: int
    readers: list[Layer]
    producer: Layer | None

    @property
    def may_scale(self) -> bool:
        """A tied or shared weight cannot take up a scale."""
        return all(layer.owns_weight for layer in self.readers)

    def step(self, placement: Placement, smoothing: Smoothing) -> SmoothingStep:
        layers = [x.name for x in self.readers or filter(None, [self.producer])]
        return SmoothingStep(placement, smoothing, name_of(self.value), self.axes_after, layers)


@dataclass(frozen=True)
class _Offer:
    """Smoothing by added ops."""

    smoothing: Smoothing
    outliers: np.ndarray
    price: float


def choose_smoothing(
    graph: Int8Graph,
    plan: Plan,
    shapes: Shapes,
    frozen: Collection[str],
    observe: Observe,
    groups: Sequence[int],
    *,
    allows_row_scales: bool,
) -> list[SmoothingStep]:
    """Steps to apply in order. The weights of `frozen` layers must not change.

    `groups` says which samples are near-duplicates, which must not test each other.
    """
    quantized = graph.quantized_values(plan)
    sites = list(_sites(graph, plan, quantized.values(), frozen))
    regions: dict[ir.Value, Region] = {}
    for site in sites:
        if site.value not in regions:
            region = find_region(site.value, site.channels, site.axes_after)
            regions |= dict.fromkeys(region.axes_after, region)
    halves = _halves(groups)
    # Only near-duplicates show that the sources are few, and so that ranges may not carry over.
    allows_row_scales &= bool(halves)

    def empty_stats(value: ir.Value) -> ChannelStats:
        channels, axis = regions[value].channels, -1 - regions[value].axes_after[value]
        return ChannelStats(axis, channels, halves, allows_row_scales and axis == -1)

    watches = {name: (name, empty_stats(x)) for name, x in quantized.items() if x in regions}
    stats = {name: x for name, x in observe(watches, "Measuring channels").items() if x.is_usable}
    chooser = _Chooser(graph, plan, shapes, stats, allows_row_scales)
    steps, done = list[SmoothingStep](), set[ir.Value]()
    for site in track(sites, "Smoothing", len(sites)):
        if site.value.name not in stats or site.value in done:
            continue
        region = regions[site.value]
        touches_frozen = any(layer.name in frozen for layer in (*region.producers, *region.readers))
        if graph.precision is Precision.FP8:
            steps += filter(None, [chooser.centred(site)])
        elif region.is_closed and not touches_frozen:
            done.update(region.axes_after)
            steps.append(chooser.in_region(region, site))
        elif step := chooser.at_readers(site) if site.readers else chooser.at_result(site):
            steps.append(step)
    return steps


def _halves(groups: Sequence[int]) -> bytes:
    """Each sample's half. Groups take turns, from the largest down."""
    turns = {group: turn % 2 for turn, (group, _) in enumerate(Counter(groups).most_common())}
    return bytes(turns[group] for group in groups) if len(turns) > 1 else b""


def _sites(
    graph: Int8Graph, plan: Plan, values: Collection[ir.Value], frozen: Collection[str]
) -> Iterator[_Site]:
    active = [
        layer
        for name, layer in graph.layers.items()
        if layer.is_linear and plan[name].is_lowered and name not in frozen
    ]
    writers = filter(graph.has_quantized_result, active)
    producers = {graph.propagation.result(layer.node): layer for layer in writers}
    readers: dict[ir.Value, list[Layer]] = {}
    for layer in active:
        readers.setdefault(layer.data, []).append(layer)
    for value in values:
        reading, producer = readers.get(value, []), producers.get(value)
        if reading and len({layer.kind for layer in reading}) == 1:
            first = reading[0]
            yield _Site(value, first.input_channels, axes_after_channels(first), reading, producer)
        elif producer is not None and not reading:
            channels = producer.layout.channels
            yield _Site(value, channels, axes_after_channels(producer), [], producer)


@dataclass
class _Chooser:
    graph: Int8Graph
    plan: Plan
    shapes: Shapes
    stats: Mapping[str, ChannelStats]
    allows_row_scales: bool
    _output_factors: dict[str, np.ndarray] = field(default_factory=dict)
    """By layer: what the steps so far will multiply its output channels by."""

    def in_region(self, region: Region, site: _Site) -> SmoothingStep:
        values = [value for value in region.axes_after if value.name in self.stats]
        layers = [layer for layer in region.readers if layer.data in values]
        readers = list(map(self._reader, layers))
        # A value that only an Add or a Mul reads matters as much as the region's others do.
        gains = sum(r.gains / (r.gains.mean() or 1.0) for r in readers) + np.zeros(region.channels)
        gains = gains if readers else np.ones(region.channels)
        others = [x for x in values if all(x is not layer.data for layer in layers)]
        readers += [Reader(self.stats[name_of(x)], gains) for x in others]
        is_alone = values == [site.value] and len(layers) == len(site.readers)
        best = self._best(readers, site if is_alone else None, scale=True, shift=False)
        if is_alone:
            best = self._perhaps_shifted(best, readers, site, scale=True)
        self._output_factors |= {layer.name: 1 / best.scale for layer in region.producers}
        return replace(site.step(Placement.FOLDED, best), quantized=set(map(name_of, values)))

    def at_readers(self, site: _Site) -> SmoothingStep | None:
        if self._is_in_chain(site.value):
            return None
        readers = list(map(self._reader, site.readers))
        plain = self._best(readers, site, scale=False, shift=False)
        offers = [self._offer(site, readers, count) for count in self._outlier_counts(site)]
        offer = max(offers, key=lambda x: _gain_db(plain, x.smoothing) - x.price)
        # Without a scale or outliers there is only a shift, which may come for nothing.
        needs_mul = site.may_scale or offer.outliers.size > 0
        if needs_mul and _gain_db(plain, offer.smoothing) > offer.price:
            step = site.step(Placement.BEFORE_READERS, offer.smoothing)
            return replace(step, outliers=offer.outliers)
        best = self._perhaps_shifted(plain, readers, site, scale=False)
        is_idle = best.shift is None and best.least_peak is None
        return None if is_idle else site.step(Placement.NOWHERE, best)

    def centred(self, site: _Site) -> SmoothingStep | None:
        """For fp8, which no scale refines."""
        readers = list(map(self._reader, site.readers))
        plain = self._best(readers, site, scale=False, shift=False)
        best = self._perhaps_shifted(plain, readers, site, scale=False)
        return None if best.shift is None else site.step(Placement.NOWHERE, best)

    def at_result(self, site: _Site) -> SmoothingStep | None:
        layer, value = site.producer, site.value
        if layer is None or not layer.owns_weight or is_op(value.producer(), "Clip"):
            return None
        if any(map(self._is_integer, value.consumers())):
            return None
        readers = [Reader(self.stats[name_of(value)], np.ones(site.channels))]
        plain, scaled = (self._best(readers, None, scale=x, shift=False) for x in (False, True))
        pays = _gain_db(plain, scaled) > self._price(value, [layer])
        return site.step(Placement.AFTER_PRODUCER, scaled) if pays else None

    def _reader(self, layer: Layer) -> Reader:
        weight, factors = layer.weights[0], self._output_factors.get(layer.name)
        array = weight.array() if factors is None else weight.with_outputs_scaled(factors)
        matrices = weight.layout.to_matrices(array)
        groups, _, outputs = matrices.shape
        by_position = matrices.reshape(groups, -1, layer.input_channels // groups, outputs)
        gains = np.einsum("gtcn,gtcn->gc", by_position, by_position).reshape(-1).astype(np.float64)
        peaks = np.abs(by_position[0]).max(axis=0) if groups == 1 else None
        return Reader(self.stats[name_of(layer.data)], gains, peaks, by_position.shape[1])

    def _outlier_counts(self, site: _Site) -> list[int]:
        """The price of splitting channels off is known only for ONNX Runtime's CPU kernels."""
        is_priced = self.graph.conventions.cpu_kernels and site.readers[0].kind is LayerKind.DENSE
        return [0, _OUTLIER_CHANNELS] if is_priced and site.channels >= _MIN_TO_SPLIT else [0]

    def _offer(self, site: _Site, readers: Sequence[Reader], count: int) -> _Offer:
        outliers, layers = widest_channels(readers, count), site.readers
        readers = [reader.without(outliers) for reader in readers]
        scaled = self._best(readers, site, scale=site.may_scale, shift=False)
        # Scaling and shifting together can pay where neither does alone.
        both = self._perhaps_shifted(scaled, readers, site, scale=site.may_scale)
        passes = 1 if both.shift is None or free_offset(layers) else 2
        price = passes * self._price(site.value, layers)
        if count:
            picked = elements(site.value, self.shapes) / site.channels * count
            results = sum(elements(layer.node.outputs[0], self.shapes) for layer in layers)
            time = _GATHER_COST * picked + _SPLIT_RESULT_COST * results
            price += self._time_price(time, layers)
        return _Offer(both, outliers, price)

    def _perhaps_shifted(
        self, plain: Smoothing, readers: list[Reader], site: _Site, *, scale: bool
    ) -> Smoothing:
        layers = site.readers
        if not layers or site.producer is not None or any(layer.is_padded for layer in layers):
            return plain
        price = 0.0 if free_offset(layers) else self._price(site.value, layers)
        for layer in layers:
            if layer.lacks_bias_slot:
                price += self._price(layer.node.outputs[0], layers)
        shifted = self._best(readers, site, scale=scale, shift=True)
        return shifted if _gain_db(plain, shifted) > price else plain

    def _best(
        self, readers: Sequence[Reader], site: _Site | None, *, scale: bool, shift: bool
    ) -> Smoothing:
        """With a `site`, its rows may each get a scale at run time."""
        if self.graph.precision is Precision.FP8:
            return centring(readers, shift=shift)
        symmetric, price = self.graph.conventions.symmetric, self._row_scales_price(site)
        return best_smoothing(
            readers, scale=scale, shift=shift, symmetric=symmetric, row_price_db=price
        )

    def _row_scales_price(self, site: _Site | None) -> float | None:
        if site is None or not self.allows_row_scales or site.producer is not None:
            return None
        layers, size = site.readers, elements(site.value, self.shapes)
        if layers[0].kind is not LayerKind.DENSE or self._is_in_chain(site.value):
            return None
        results = sum(elements(layer.node.outputs[0], self.shapes) for layer in layers)
        # Finding a peak writes nothing, and takes half as long as other passes.
        return self._time_price(ELEMENT_COST * (1.5 * size + 2 * results), layers)

    def _is_in_chain(self, value: ir.Value) -> bool:
        """Whether it is made in 8 bits, so that an added op would break an integer chain."""
        if (producer := value.producer()) is None or not self._is_integer(producer):
            return False
        layer = self.graph.layers.get(name_of(producer))
        return layer is None or self.graph.has_quantized_result(layer)

    def _is_integer(self, node: ir.Node) -> bool:
        return self.plan[name_of(node)].is_lowered and not is_op(node, "Gather", "LSTM")

    def _price(self, value: ir.Value, layers: Sequence[Layer]) -> float:
        """The gain in dB that justifies one more pass over `value`."""
        share = ELEMENT_COST * elements(value, self.shapes) / self._work(layers)
        return _MIN_GAIN_DB + _DB_PER_DOUBLING * min(share, 0.25)

    def _time_price(self, time: float, layers: Sequence[Layer]) -> float:
        return _MIN_GAIN_DB + _DB_PER_DOUBLING * time / self._work(layers)

    def _work(self, layers: Sequence[Layer]) -> float:
        """Their time on integer kernels."""
        return max(sum(multiply_adds(layer.node, self.shapes) for layer in layers) / 2, 1.0)


def _gain_db(before: Smoothing, after: Smoothing) -> float:
    return 10 * math.log10((before.error + 1e-30) / (after.error + 1e-30))
