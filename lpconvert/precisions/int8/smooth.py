"""Measure channels, choose where smoothing pays for itself, and rewrite the fp32 model there."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.channel_regions import Region, axes_after_channels, find_region
from lpconvert.analysis.cost import ELEMENT_COST, Shapes, elements, multiply_adds
from lpconvert.analysis.layers import Layer, LayerKind
from lpconvert.calibrate import observe
from lpconvert.graph.edit import Editor, remove_unused
from lpconvert.graph.walk import is_op, name_of
from lpconvert.passes.rescale_channels import (
    free_offset,
    rescale_input,
    rescale_region,
    rescale_result,
    shift_input,
)
from lpconvert.passes.split_outlier_channels import split_outlier_channels
from lpconvert.plan import Plan
from lpconvert.precisions.base import Context
from lpconvert.precisions.int8.planner import Int8Graph
from lpconvert.quant.moments import ChannelStats
from lpconvert.quant.smoothquant import Reader, Smoothing, best_smoothing, widest_channels

# An added op must buy this many dB in its layers' own error for doubling their time.
_DB_PER_DOUBLING = 25.0
_MIN_GAIN_DB = 0.3
_BYPASSED_CHANNELS, _MIN_CHANNELS_TO_BYPASS = 8, 128
# In multiply-adds. Along the last axis, ONNX Runtime's Gather copies one element at a time.
_GATHER_COST = 700.0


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


@dataclass(frozen=True)
class _Offer:
    """Smoothing by added ops."""

    smoothing: Smoothing
    bypassed: np.ndarray
    price: float


def smooth(
    draft: Int8Graph, plan: Plan, context: Context, shapes: Shapes, frozen: Collection[str]
) -> dict[str, float]:
    """Rewrite `draft.model`, and return the headroom that smoothed values' grids need, by name."""
    assert context.samples is not None
    quantized = draft.quantized_values(plan)
    sites = _sites(draft, plan, quantized.values(), frozen)
    regions: dict[ir.Value, Region] = {}
    for site in sites:
        if site.value not in regions:
            region = find_region(site.value, site.channels, site.axes_after)
            regions |= dict.fromkeys(region.axes_after, region)
    watches = {
        name: (name, ChannelStats(-1 - regions[x].axes_after[x], regions[x].channels))
        for name, x in quantized.items()
        if x in regions
    }
    seen = observe(
        draft.model,
        context.samples,
        watches,
        context.runtime,
        context.executor,
        "Measuring channels",
    )
    stats = {name: found for name, found in seen.items() if found.is_usable}
    smoother = _Smoother(draft, plan, shapes, stats)
    done: set[ir.Value] = set()
    for site in sites:
        region = regions[site.value]
        if site.readers:  # an earlier shift may have put a bias in this value's place
            site = replace(site, value=site.readers[0].data)
        if site.value.name not in stats or site.value in done:
            continue
        touches_frozen = any(layer.name in frozen for layer in (*region.producers, *region.readers))
        if region.is_closed and not touches_frozen:
            region = find_region(site.value, site.channels, site.axes_after)
            done.update(region.axes_after)
            smoother.in_region(region, site)
        else:
            smoother.with_added_ops(site)
    remove_unused(draft.model)
    return {name_of(value): headroom for value, headroom in smoother.headrooms.items()}


def _sites(
    draft: Int8Graph, plan: Plan, values: Collection[ir.Value], frozen: Collection[str]
) -> list[_Site]:
    active = [
        x
        for x in draft.layers.values()
        if x.is_linear and plan[x.name].is_lowered and x.name not in frozen
    ]
    producers = {
        draft.propagation.result(x.node): x for x in active if draft.has_quantized_result(x)
    }
    readers: dict[ir.Value, list[Layer]] = {}
    for layer in active:
        readers.setdefault(layer.data, []).append(layer)
    sites = []
    for value in values:
        reading, producer = readers.get(value, []), producers.get(value)
        if reading and len({layer.kind for layer in reading}) == 1:
            sites.append(
                _Site(
                    value,
                    reading[0].input_channels,
                    axes_after_channels(reading[0]),
                    reading,
                    producer,
                )
            )
        elif producer is not None and not reading:
            channels = producer.weights[0].layout.channels
            sites.append(_Site(value, channels, axes_after_channels(producer), [], producer))
    return sites


def _reader(layer: Layer, stats: ChannelStats) -> Reader:
    matrices = layer.weights[0].matrices()
    groups, _, outputs = matrices.shape
    by_position = matrices.reshape(groups, -1, layer.input_channels // groups, outputs)
    gains = np.einsum("gtcn,gtcn->gc", by_position, by_position).reshape(-1).astype(np.float64)
    peaks = np.abs(by_position[0]).max(axis=0) if groups == 1 else None
    return Reader(stats, gains, peaks, kernel_positions=by_position.shape[1])


class _Smoother:
    def __init__(
        self, draft: Int8Graph, plan: Plan, shapes: Shapes, stats: dict[str, ChannelStats]
    ) -> None:
        self.draft, self.plan, self.shapes, self.stats = draft, plan, shapes, stats
        self.symmetric = not draft.has_integer_results
        self.editor = Editor(draft.model)
        self.headrooms: dict[ir.Value, float] = {}

    def in_region(self, region: Region, site: _Site) -> None:
        values = [value for value in region.axes_after if value.name in self.stats]
        layers = [layer for layer in region.readers if layer.data in values]
        readers = [_reader(layer, self.stats[name_of(layer.data)]) for layer in layers]
        # A value that only an Add or a Mul reads matters as much as the region's others do.
        gains = sum(r.gains / (r.gains.mean() or 1.0) for r in readers) + np.zeros(region.channels)
        gains = gains if readers else np.ones(region.channels)
        readers += [
            Reader(self.stats[name_of(x)], gains)
            for x in values
            if all(x is not y.data for y in layers)
        ]
        best = self._best(readers, scale=True, shift=False)
        if values == [site.value] and len(layers) == len(site.readers):
            best = self._perhaps_shifted(best, readers, site, scale=True, is_folded=True)
        rescale_region(region, best.scale, self.editor)
        self._finish(site, best, values)

    def with_added_ops(self, site: _Site) -> None:
        stats, producer = self.stats[name_of(site.value)], site.value.producer()
        layer = None if producer is None else self.draft.layers.get(name_of(producer))
        is_produced = producer is not None and self._is_integer(producer)
        is_produced &= layer is None or self.draft.has_quantized_result(layer)
        if not site.readers:
            self._at_result(site, stats)
        elif not is_produced:  # else an added op would break an integer chain
            readers = [_reader(layer, stats) for layer in site.readers]
            best = self._best(readers, scale=False, shift=False)
            offers = [self._offer(site, readers, count) for count in self._bypass_sizes(site)]
            offer = max(offers, key=lambda x: _gain_db(best, x.smoothing) - x.price)
            # Without a scale or a bypass there is only a shift, which may come for nothing.
            needs_mul = site.may_scale or offer.bypassed.size > 0
            if needs_mul and _gain_db(best, offer.smoothing) > offer.price:
                if offer.bypassed.size:
                    split_outlier_channels(site.readers, offer.bypassed, self.editor)
                rescale_input(site.readers, offer.smoothing.scale, self.editor, offer.bypassed)
                self._finish(site, offer.smoothing, [site.readers[0].data])
            else:
                best = self._perhaps_shifted(best, readers, site, scale=False, is_folded=True)
                self._finish(site, best, [])

    def _bypass_sizes(self, site: _Site) -> list[int]:
        """Its price is known only for ONNX Runtime's CPU provider."""
        if self.draft.target != "cpu" or site.readers[0].kind is not LayerKind.DENSE:
            return [0]
        return [0, *[_BYPASSED_CHANNELS] * (site.channels >= _MIN_CHANNELS_TO_BYPASS)]

    def _offer(self, site: _Site, readers: Sequence[Reader], bypass_size: int) -> _Offer:
        bypassed, layers = widest_channels(readers, bypass_size), site.readers
        readers = [reader.without(bypassed) for reader in readers]
        scaled = self._best(readers, scale=site.may_scale, shift=False)
        # Scaling and shifting together can pay where neither does alone.
        both = self._perhaps_shifted(scaled, readers, site, scale=site.may_scale, is_folded=False)
        price = self._price(site.value, layers) * (1 if both.shift is None else 2)
        if bypass_size:
            picked = elements(site.value, self.shapes) / site.channels * bypass_size
            results = sum(elements(layer.node.outputs[0], self.shapes) for layer in layers)
            time = _GATHER_COST * picked + (2 * ELEMENT_COST + bypass_size) * results
            price += _MIN_GAIN_DB + _DB_PER_DOUBLING * time / self._work(layers)
        return _Offer(both, bypassed, price)

    def _at_result(self, site: _Site, stats: ChannelStats) -> None:
        layer, value = site.producer, site.value
        if layer is None or not layer.owns_weight or is_op(value.producer(), "Clip"):
            return
        if any(map(self._is_integer, value.consumers())):
            return
        readers = [Reader(stats, np.ones(site.channels))]
        plain, scaled = (self._best(readers, scale=scale, shift=False) for scale in (False, True))
        if _gain_db(plain, scaled) > self._price(value, [layer]):
            rescale_result(layer, value, scaled.scale, self.editor)
            self.headrooms[value] = scaled.headroom

    def _perhaps_shifted(
        self,
        plain: Smoothing,
        readers: Sequence[Reader],
        site: _Site,
        *,
        scale: bool,
        is_folded: bool,
    ) -> Smoothing:
        layers = site.readers
        if not layers or site.producer is not None or any(layer.is_padded for layer in layers):
            return plain
        price = 0.0 if is_folded and free_offset(layers) else self._price(site.value, layers)
        for layer in layers:
            if is_op(layer.node, "MatMul") and layer.bias_slot() is None:
                price += self._price(layer.node.outputs[0], layers)
        shifted = self._best(readers, scale=scale, shift=True)
        return shifted if _gain_db(plain, shifted) > price else plain

    def _finish(self, site: _Site, best: Smoothing, values: list[ir.Value]) -> None:
        if best.shift is not None:
            shift_input(site.readers, best.shift / best.scale, self.editor)
            values = [site.readers[0].data]
        self.headrooms |= dict.fromkeys(values, best.headroom)

    def _best(self, readers: Sequence[Reader], *, scale: bool, shift: bool) -> Smoothing:
        return best_smoothing(readers, scale=scale, shift=shift, symmetric=self.symmetric)

    def _is_integer(self, node: ir.Node) -> bool:
        decision = self.plan.decisions.get(name_of(node))
        return decision is not None and decision.is_lowered and not is_op(node, "Gather", "LSTM")

    def _price(self, value: ir.Value, layers: Sequence[Layer]) -> float:
        """The gain in dB that justifies one more pass over `value`."""
        share = ELEMENT_COST * elements(value, self.shapes) / self._work(layers)
        return _MIN_GAIN_DB + _DB_PER_DOUBLING * min(share, 0.25)

    def _work(self, layers: Sequence[Layer]) -> float:
        """Their time on integer kernels."""
        return max(sum(multiply_adds(layer.node, self.shapes) for layer in layers) / 2, 1.0)


def _gain_db(before: Smoothing, after: Smoothing) -> float:
    return 10 * math.log10((before.error + 1e-30) / (after.error + 1e-30))
