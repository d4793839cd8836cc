"""Carry out a 16-bit plan.

Every value is produced in one type and every slot asks for one. Where they differ there is one
adapter, shared by all who ask and placed where the value is produced.
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Container, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx_ir as ir

from lpconvert.graph.edit import Editor
from lpconvert.graph.flow import port_links
from lpconvert.graph.op_traits import CONTROL_FLOW, SHAPE_READERS
from lpconvert.graph.schemas import TYPE_ATTRIBUTES, float_slots
from lpconvert.graph.walk import (
    all_graphs,
    all_nodes,
    bodies,
    is_fp32,
    is_op,
    is_tensor_of,
    name_of,
    op_name,
    producer_of,
)
from lpconvert.model_io import ConvertedTensor
from lpconvert.passes.guard_fusions import guard_fusions
from lpconvert.plan import Plan
from lpconvert.precisions.half.rules.masks import MaskSaturation
from lpconvert.precisions.half.saturate_masks import clip_finite, saturate_masks
from lpconvert.runtime import cast_array

_FLOAT = ir.DataType.FLOAT
# A larger constant that is needed in both types is stored once, and cast as the model loads.
_MAX_DUPLICATE_BYTES = 1024


@dataclass(frozen=True)
class HalfLowering:
    """What a plan leaves unsaid, by name."""

    dtype: ir.DataType
    weights: Mapping[str, Collection[str]]
    """By node: the weights that `Decision.storage` applies to."""
    saturated: Container[str]
    """Constants whose finite values must stay finite."""
    masks: MaskSaturation
    interface: Container[str]
    """The model's inputs and outputs that become 16-bit."""


class _Use(NamedTuple):
    reader: ir.Node | ir.Graph
    """A graph reads its outputs."""
    slot: int
    wants_half: bool
    accepts_rounding: bool = False


def lower_half(model: ir.Model, plan: Plan, lowering: HalfLowering) -> ir.Model:
    """A new model. Nodes and their results keep their names."""
    model = model.clone()
    _HalfLowerer(model, saturate_masks(model, plan, lowering.masks), lowering).run()
    guard_fusions(model)
    return model


class _HalfLowerer:
    def __init__(self, model: ir.Model, plan: Plan, lowering: HalfLowering) -> None:
        self.model, self.plan, self.lowering, self.half = model, plan, lowering, lowering.dtype
        self.editor = Editor(model)
        self.uses: dict[ir.Value, list[_Use]] = defaultdict(list)
        self.narrowed: list[ir.Value] = []
        self.half_bodies: set[ir.Graph] = set()
        self.adapters: dict[ir.Value, ir.Value] = {}

    def run(self) -> None:
        graph, nodes = self.model.graph, list(all_nodes(self.model.graph))
        casts = [(node, _types_of(node)) for node in nodes if is_op(node, "Cast")]
        for node in nodes:
            self._visit(node)
        for scope in all_graphs(graph):
            for slot, value in enumerate(scope.outputs):
                if is_fp32(value):
                    is_half = scope is graph and value.name in self.lowering.interface
                    self.uses[value].append(_Use(scope, slot, is_half or scope in self.half_bodies))
        self.narrowed += (x for x in graph.inputs if x.name in self.lowering.interface)
        for value in self.narrowed:
            value.type = ir.TensorType(self.half)
        for value, uses in self.uses.items():
            if value.is_initializer():
                self._store(value, uses)
            self._adapt(value, [x for x in uses if x.wants_half != (value.dtype == self.half)])
        for node, types in casts:
            self._simplify_cast(node, types)

    def _visit(self, node: ir.Node) -> None:
        if is_op(node, *SHAPE_READERS):
            return
        decision = self.plan[name_of(node)]
        stored = self.lowering.weights.get(name_of(node), ()) if decision.storage else ()
        half_slots: Container[int] = ()
        # Widening the rows that are read, and not the table, keeps the table small in memory.
        if decision.is_lowered or (stored and is_op(node, "Gather")):
            slots = float_slots(node, self.model.opset_imports)
            half_slots = set(slots.inputs)
            self.narrowed += (node.outputs[slot] for slot in slots.outputs)
            if slots.outputs:
                self._set_type_attribute(node)
            if is_op(node, *CONTROL_FLOW):
                self.narrowed += (sink for source, sink in port_links(node) if is_fp32(source))
                self.half_bodies.update(bodies(node))
            if is_op(node, "QuantizeLinear"):
                node.attributes.pop("precision", None)
        for slot, value in enumerate(node.inputs):
            if value is not None and is_fp32(value):
                self.uses[value].append(_Use(node, slot, slot in half_slots, value.name in stored))

    def _set_type_attribute(self, node: ir.Node) -> None:
        name = TYPE_ATTRIBUTES.get(op_name(node))
        if name == "value":
            fill = node.attributes.get_tensor(name)
            data = np.zeros(1, np.float32) if fill is None else fill.numpy()
            node.attributes[name] = ir.AttrTensor(name, ir.Tensor(_saturate(data, self.half)))
        elif name is not None:
            node.attributes[name] = ir.AttrInt64(name, self.half)
        elif node.attributes.get_int("output_dtype") == _FLOAT:
            node.attributes["output_dtype"] = ir.AttrInt64("output_dtype", self.half)

    def _store(self, constant: ir.Value, uses: list[_Use]) -> None:
        """Give a constant the type that its readers allow."""
        tensor = constant.const_value
        assert tensor is not None
        is_saturated = constant.name in self.lowering.saturated
        convert = functools.partial(_saturate if is_saturated else cast_array, dtype=self.half)
        if all(use.wants_half or use.accepts_rounding for use in uses):
            constant.type = ir.TensorType(self.half)
            constant.const_value = ConvertedTensor(tensor, self.half, convert)
        elif any(use.wants_half for use in uses) and (
            is_saturated or tensor.nbytes <= _MAX_DUPLICATE_BYTES
        ):
            narrow = ConvertedTensor(tensor, self.half, convert)
            hint = f"{constant.name}/{self.half.short_name()}"
            self.adapters[constant] = self.editor.constant(hint, narrow, constant.graph)

    def _adapt(self, value: ir.Value, uses: list[_Use]) -> None:
        if not uses:
            return
        is_interface = any(use.reader is self.model.graph for use in uses)
        if value not in self.adapters:
            is_result = any(isinstance(use.reader, ir.Graph) for use in uses)
            origin = None if is_result else self._widened_from(value)
            self.adapters[value] = origin or self._cast(value)
        adapter = self.adapters[value]
        for reader, slot, *_ in uses:
            if isinstance(reader, ir.Node):
                reader.replace_input_with(slot, adapter)
            else:
                reader.outputs[slot] = adapter
        if is_interface:
            name = name_of(value)
            value.name = self.editor.fresh_name(f"{name}/uncast")
            adapter.name, adapter.doc_string = name, value.doc_string
            adapter.metadata_props.update(value.metadata_props)

    def _widened_from(self, value: ir.Value) -> ir.Value | None:
        """The 16-bit value that a Cast of the model's own made this one from."""
        if (producer := producer_of(value, "Cast")) is None or value.dtype != _FLOAT:
            return None
        return producer.inputs[0] if is_tensor_of(producer.inputs[0], self.half) else None

    def _cast(self, value: ir.Value) -> ir.Value:
        dtype = _FLOAT if value.dtype == self.half else self.half
        hint = f"{value.name}/to_{dtype.short_name()}"
        result = self.editor.after(value, "Cast", [], hint, dtype, to=int(dtype))
        result.shape = value.shape
        return result

    def _simplify_cast(self, node: ir.Node, old_types: tuple[ir.DataType | None, ...]) -> None:
        """A Cast of the model's own may now do nothing, or repeat an adapter."""
        source, dtype = node.inputs[0], node.outputs[0].dtype
        twin = None if source is None else self.adapters.get(source)
        if twin is not None and twin.dtype == dtype:
            node.replace_input_with(0, twin)
        types = _types_of(node)
        if types != old_types and types[0] == types[1]:
            node.op_type = "Identity"
            node.attributes.clear()


def _types_of(cast: ir.Node) -> tuple[ir.DataType | None, ...]:
    return tuple(None if x is None else x.dtype for x in (cast.inputs[0], cast.outputs[0]))


def _saturate(array: np.ndarray, dtype: ir.DataType) -> np.ndarray:
    return cast_array(clip_finite(array, float(ml_dtypes.finfo(dtype.numpy()).max)), dtype)
