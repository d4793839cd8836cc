"""Write a Plan out as Q/DQ patterns, integer ops and int8 storage."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.layers import Layer, LayerKind, find_layers
from lpconvert.analysis.qdq import is_quantized_already
from lpconvert.graph.edit import Editor, remove_node, remove_unused, set_inputs
from lpconvert.graph.inference import infer_types
from lpconvert.graph.op_traits import CLAMPS, SHAPE_READERS
from lpconvert.graph.walk import all_nodes, input_at, is_op, name_of, required_input
from lpconvert.passes.edit_layers import append_op, bias_or_zeros, set_bias
from lpconvert.passes.guard_fusions import guard_chosen_axes
from lpconvert.passes.plain_layers import forget_written_ops
from lpconvert.plan import Decision, Plan, Precision
from lpconvert.precisions.int8.lower.adjacent import dequantize_weights
from lpconvert.precisions.int8.lower.block_qdq_fusion import block_qdq_fusion
from lpconvert.precisions.int8.lower.hard_gates import write_hard_gate
from lpconvert.precisions.int8.lower.im2col import channels_first, patches
from lpconvert.precisions.int8.lower.qdq import Adapters
from lpconvert.precisions.int8.lower.space_to_depth import fold_space_to_depth
from lpconvert.precisions.int8.lower.standard_products import INTEGER_PRODUCT, spell_out_products
from lpconvert.precisions.int8.lower.uint8_weights import store_weights_as_uint8
from lpconvert.precisions.int8.patterns import KEEPS_QPARAMS, data_inputs, fused_activation
from lpconvert.quant.quantized_weight import CalibrationResult
from lpconvert.target import Int8Conventions

_FLOAT = ir.DataType.FLOAT
_LSTM_FLOAT_INPUTS = 8
_FP8_IR_VERSION = 9


@dataclass(frozen=True)
class Int8Lowering:
    """What a plan leaves unsaid, by node name."""

    conventions: Int8Conventions
    integer_ops: frozenset[str] = frozenset()
    """Products and convolutions to write as an integer matrix product, not as a pattern."""
    uint8_weights: frozenset[str] = frozenset()
    dynamic: frozenset[str] = frozenset()
    """Those of `integer_ops` that find their input's scale as they run."""
    excluded_biases: frozenset[str] = frozenset()
    """Products whose Add the user keeps as it is."""
    sums: frozenset[str] = frozenset()
    """Adds to write as Sum while they are in float."""
    foldable: frozenset[str] = frozenset()
    """Convolutions that may take in the ops before them while in float, and such ops."""
    skips: Mapping[str, str] = field(default_factory=dict)
    """For each residual sum, the one input that is quantized."""


def lower_int8(
    model: ir.Model, plan: Plan, calibration: CalibrationResult, lowering: Int8Lowering
) -> ir.Model:
    lowered = model.clone()
    _Int8Lowerer(lowered, plan, calibration, lowering).run()
    for node in all_nodes(lowered.graph):
        if node.name in lowering.sums and not plan[name_of(node)].is_lowered:
            node.op_type = "Sum"
    remove_unused(lowered)
    forget_written_ops(lowered)
    if saturating := {name for name in lowering.uint8_weights if plan[name].is_lowered}:
        store_weights_as_uint8(lowered, saturating)
    if not lowering.conventions.microsoft_ops:
        spell_out_products(lowered, lowering.integer_ops)
    if lowering.conventions.precision is Precision.FP8:
        lowered.ir_version = max(lowered.ir_version, _FP8_IR_VERSION)
    infer_types(lowered)
    return lowered


class _Int8Lowerer:
    def __init__(
        self, model: ir.Model, plan: Plan, calibration: CalibrationResult, lowering: Int8Lowering
    ) -> None:
        self.plan, self.calibration, self.foldable = plan, calibration, lowering.foldable
        self.conventions, self.integer_ops = lowering.conventions, lowering.integer_ops
        self.layers, self.editor = find_layers(model), Editor(model)
        self.adapters = Adapters(self.editor, calibration, lowering.conventions.precision)
        self.skips, self.dynamic = lowering.skips, lowering.dynamic
        self.excluded_biases = lowering.excluded_biases
        self.nodes = [node for node in all_nodes(model.graph) if plan[name_of(node)].changes_model]

    def run(self) -> None:
        for node in self.nodes:
            layer, decision = self.layers.get(name_of(node)), self.plan[name_of(node)]
            if layer is not None:
                self._lower_layer(layer, decision)
            elif node.name in self.skips:
                names = [name_of(value) for value in data_inputs(node)]
                self._quantize_inputs(node, [names.index(self.skips[name_of(node)])])
            elif not is_op(node, *CLAMPS):  # those are part of the node before them
                self._quantize_inputs(node, range(len(data_inputs(node))))
                if self.conventions.cpu_kernels and is_op(node, "HardSigmoid", "HardSwish"):
                    write_hard_gate(node, self.adapters)
                self._quantize_result(node)
        in_float = [x for name, x in self.layers.items() if not self.plan[name].is_lowered]
        free = {name for name in self.foldable if not self.plan[name].is_lowered}
        for layer in in_float:
            fold_space_to_depth(layer, free, self.editor)
        if self.conventions.integer_results:
            block_qdq_fusion(in_float, self.editor)
            guard_chosen_axes(self.editor.model, self.editor)

    def _lower_layer(self, layer: Layer, decision: Decision) -> None:
        storage = decision.precision if decision.is_lowered else decision.storage
        is_quantized = storage is self.conventions.precision
        correction = self.calibration.bias_corrections.get(layer.name)
        if is_quantized and correction is not None:
            set_bias(layer, bias_or_zeros(layer) + correction, self.editor)
        is_stack = layer.kind is LayerKind.BATCHED and self.conventions.microsoft_ops
        is_explicit = is_stack or layer.name in self.integer_ops
        if is_quantized and self.conventions.needs_adjacent_dequantize:
            self._quantize_inputs(layer.node, layer.data_slots if decision.is_lowered else ())
            dequantize_weights(layer, self.adapters)
        elif layer.kind is LayerKind.TABLE:
            self._gather_narrow_rows(layer, storage)
        elif not decision.is_lowered:
            for weight in layer.weights:
                widened = self.adapters.widened(weight, storage)
                oriented = self.adapters.oriented(widened, weight.perm, layer.node)
                layer.node.replace_input_with(weight.slot, oriented)
        elif self.conventions.microsoft_ops and layer.kind is LayerKind.LSTM:
            self._write_integer_lstm(layer)
        elif is_explicit and layer.kind is LayerKind.CONV:
            self._write_im2col(layer)
        elif is_explicit:
            self._write_integer_product(layer)
        else:
            self._write_pattern(layer)

    def _quantize_inputs(self, node: ir.Node, slots: Collection[int]) -> None:
        for slot in slots:
            restored = self.adapters.dequantized(required_input(node, slot), node)
            node.replace_input_with(slot, restored)

    def _quantize_result(self, node: ir.Node) -> None:
        activation = fused_activation(node)
        is_fused = activation is not None and self.plan[name_of(activation)].is_lowered
        for result in filter(name_of, (activation if is_fused and activation else node).outputs):
            readers = result.consumers()
            if is_quantized_already(result):
                continue
            source = required_input(node, 0) if is_op(node, *KEEPS_QPARAMS) else result
            self.adapters.requantize(result, source)
            for reader in readers:
                if is_op(reader, *SHAPE_READERS):  # or all of it would be dequantized for them
                    reader.replace_input_with(0, result.consumers()[0].outputs[0])

    def _write_pattern(self, layer: Layer) -> None:
        node = layer.node
        if self.conventions.integer_results and self._needs_integer_bias(layer):
            self._quantize_bias(layer)
        self._quantize_inputs(node, layer.data_slots)
        for weight in layer.weights:
            # DQ has one scale axis, so a recurrent weight's directions are joined for it. And
            # ONNX Runtime fuses a stack's DQ into a kernel that then refuses its scales.
            as_matrix = (layer.kind is LayerKind.LSTM and weight.layout.groups > 1) or (
                layer.kind is LayerKind.BATCHED and self.conventions.integer_results
            )
            restored = self.adapters.dequantized_weight(weight, node, as_matrix=as_matrix)
            node.replace_input_with(weight.slot, restored)
        if self.conventions.integer_results and layer.kind is LayerKind.CONV:
            self._quantize_result(node)

    def _needs_integer_bias(self, layer: Layer) -> bool:
        """ONNX Runtime turns MatMul and Add into a Gemm where it knows the shape."""
        shape = layer.data.shape
        is_known = shape is not None and (len(shape) == 2 or shape.is_static())
        return layer.bias() is not None and (is_known or not is_op(layer.node, "MatMul"))

    def _quantize_bias(self, layer: Layer) -> None:
        found, editor, hint = layer.bias_slot(), self.editor, f"{layer.name}/bias"
        assert found is not None
        reader, slot = found
        weight_scales = self.calibration.weights[layer.weights[0].key].scales.reshape(-1)
        scales = np.float32(self.adapters.qparams(layer.data).scale) * weight_scales
        limits = np.iinfo(np.int32)
        integers = np.clip(np.rint(bias_or_zeros(layer) / scales), limits.min, limits.max)
        arrays = {"int32": integers.astype(np.int32), "scale": scales}
        inputs = [editor.constant(f"{hint}/{name}", x, reader.graph) for name, x in arrays.items()]
        restored = editor.before(reader, "DequantizeLinear", inputs, f"{hint}/DQ", axis=0)
        reader.replace_input_with(slot, restored)

    def _write_integer_product(self, layer: Layer) -> None:
        node, weight, adapters = layer.node, layer.weights[0], self.adapters
        order, is_stack = weight.layout.order, layer.kind is LayerKind.BATCHED
        perm = weight.perm if is_stack else None if order == (1, 0) else (1, 0)
        integers = adapters.oriented(adapters.stored(weight), perm, node)
        scales = adapters.weight_scales(weight, (-1,))
        if is_stack:  # the kernel wants a row of scales for each matrix
            stack = [weight.layout.shape[axis] for axis in order[1:-1]]
            rows = np.tile(self.calibration.weights[weight.key].scales.reshape(-1), (*stack, 1, 1))
            scales = self.editor.constant(f"{layer.name}/scale", rows, node.graph)
        data, scale, zero_point = self._integer_input(layer)
        inputs: list[ir.Value | None] = [data, integers, scale, scales, zero_point]
        found = layer.bias_slot() if layer.is_linear else None
        absorbs_add = self.conventions.microsoft_ops and layer.name not in self.excluded_biases
        if found is not None and (absorbs_add or found[0] is node):
            reader, slot = found
            inputs += [None, reader.inputs[slot]]
            if reader is not node:
                self.editor.substitute(reader.outputs[0], node.outputs[0])
                remove_node(reader)
        self._replace(node, INTEGER_PRODUCT, inputs)

    def _integer_input(self, layer: Layer) -> Sequence[ir.Value]:
        """With its scale and zero point."""
        if layer.name in self.dynamic:
            return self.adapters.dynamically_quantized(layer.data, layer.node)
        constants = self.adapters.qparam_constants(layer.data)
        return [self.adapters.quantized(layer.data, layer.node), *constants]

    def _write_im2col(self, layer: Layer) -> None:
        node, weight, adapters, editor = layer.node, layer.weights[0], self.adapters, self.editor
        data, scale, zero_point = self._integer_input(layer)
        rows = patches(layer, data, zero_point, editor)
        inputs = [rows, adapters.int8_matrices(weight, (weight.layout.k, -1)), scale]
        inputs += [adapters.weight_scales(weight, (-1,)), zero_point]
        bias = [None, node.inputs[2]] if input_at(node, 2) is not None else []
        product = editor.node(INTEGER_PRODUCT, [*inputs, *bias], layer.name, [_FLOAT])
        channels_first(layer, product, editor)
        product.name = node.name
        remove_node(node)

    def _write_integer_lstm(self, layer: Layer) -> None:
        node = layer.node
        inputs = [input_at(node, slot) for slot in range(_LSTM_FLOAT_INPUTS)]
        for weight in layer.weights:
            layout = weight.layout
            shape = layout.groups, layout.channels // layout.groups
            inputs[weight.slot] = self.adapters.int8_matrices(weight, (shape[0], -1, shape[1]))
            inputs += [self.adapters.weight_scales(weight, shape), self.adapters.zeros(shape)]
        attributes = {key: value for key, value in node.attributes.items() if key != "layout"}
        attributes.setdefault("hidden_size", ir.AttrInt64("hidden_size", layer.weights[1].layout.k))
        self._replace(node, "com.microsoft.DynamicQuantizeLSTM", inputs, **attributes)

    def _replace(
        self, old: ir.Node, op: str, inputs: list[ir.Value | None], **attributes: ir.Attr
    ) -> None:
        new = self.editor.node(op, inputs, name_of(old), [_FLOAT] * len(old.outputs), **attributes)
        old.prepend(new)
        for before, after in zip(old.outputs, new.outputs, strict=True):
            if before.name:
                self.editor.substitute(before, after)
            else:
                after.name = ""
        new.name = old.name
        remove_node(old)

    def _gather_narrow_rows(self, layer: Layer, storage: Precision | None) -> None:
        """Only the rows that are read are widened."""
        node, weight, editor, adapters = layer.node, layer.weights[0], self.editor, self.adapters
        stored = adapters.stored(weight, storage)
        rows, indices = node.outputs[0], required_input(node, 1)
        set_inputs(node, [adapters.oriented(stored, weight.perm, node), indices])
        widened = append_op(rows, "Cast", [], f"{layer.name}/Cast", editor, to=_FLOAT)
        rows.type = stored.type
        if storage is Precision.INT8:
            column = adapters.weight_scales(weight, (-1, *[1] * (len(weight.layout.shape) - 1)))
            scales = editor.before(node, "Gather", [column, indices], f"{layer.name}/scales")
            append_op(widened, "Mul", [scales], f"{layer.name}/Mul", editor)
