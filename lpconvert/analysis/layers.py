"""The nodes that int8 concerns, and the weights that each one holds."""

import math
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.constants import constant_array, is_constant
from lpconvert.analysis.masks import holds_mask
from lpconvert.graph.op_traits import RECURRENT
from lpconvert.graph.walk import (
    all_nodes,
    input_at,
    is_fp32,
    is_op,
    name_of,
    op_name,
    producer_of,
    required_input,
    sole_consumer,
    stored_tensor,
)
from lpconvert.quant.layout import Layout
from lpconvert.quant.moments import Window

# A table of a few rows, such as token types, saves nothing and puts its error into every token.
_MIN_TABLE_ELEMENTS, _MIN_TABLE_SIDE = 512, 8
_MIN_OTHER_ELEMENTS = 4096
WRITTEN_AS = "lpconvert.written_as"
"""The key in a node's metadata of the op that it was rewritten from."""


class LayerKind(Enum):
    DENSE = auto()
    """Data times a weight matrix."""
    CONV = auto()
    BATCHED = auto()
    """Data times a stack of weight matrices."""
    WEIGHT_FIRST = auto()
    """A weight times data."""
    PRODUCT = auto()
    """Data times data, as in attention."""
    TRANSPOSED_CONV = auto()
    LSTM = auto()
    OTHER_RECURRENT = auto()
    TABLE = auto()
    OTHER = auto()
    """Any other op that holds a large constant."""


@dataclass(frozen=True)
class Weight:
    slot: int
    source: ir.Value
    """Where the data is stored. Layers that share it through a Transpose have the same source."""
    perm: tuple[int, ...] | None
    """How the node's input is transposed from the source."""
    layout: Layout
    """Of the source."""

    @property
    def key(self) -> tuple[str, Layout]:
        """Uses with the same key share one quantized weight."""
        return name_of(self.source), self.layout

    @property
    def size(self) -> int:
        return math.prod(self.layout.shape)

    @property
    def axis(self) -> int:
        """The output channel axis of the node's input."""
        axis = self.layout.order[self.layout.channel_rank - 1]
        return axis if self.perm is None else self.perm.index(axis)

    def array(self) -> np.ndarray:
        array = constant_array(self.source)
        assert array is not None
        return array

    def with_outputs_scaled(self, factors: np.ndarray) -> np.ndarray:
        return self.array() * factors.reshape(self.layout.channel_shape).astype(np.float32)

    def matrices(self) -> np.ndarray:
        return self.layout.to_matrices(self.array())


@dataclass(frozen=True)
class Layer:
    node: ir.Node
    kind: LayerKind
    weights: tuple[Weight, ...]
    data_slots: tuple[int, ...] = (0,)

    @property
    def name(self) -> str:
        return name_of(self.node)

    @property
    def data(self) -> ir.Value:
        return required_input(self.node, self.data_slots[0])

    @property
    def is_linear(self) -> bool:
        """Whether it has one weight, a channel axis on each side, and room for a bias."""
        return self.kind in (LayerKind.DENSE, LayerKind.CONV)

    @property
    def layout(self) -> Layout:
        """Of its first weight."""
        return self.weights[0].layout

    @property
    def input_channels(self) -> int:
        return self.layout.shape[self.layout.order[-1]] * self.layout.groups

    @property
    def is_depthwise(self) -> bool:
        return self.kind is LayerKind.CONV and self.layout.groups == self.input_channels > 1

    @property
    def owns_weight(self) -> bool:
        """Whether the weight can be rewritten without storing it twice."""
        source = self.weights[0].source
        return stored_tensor(source) is not None and sole_consumer(source) is self.node

    @property
    def window(self) -> Window | None:
        if self.kind is not LayerKind.CONV:
            return None
        layout, attributes = self.layout, self.node.attributes
        kernel = tuple(layout.shape[axis] for axis in layout.order[1:-1])
        return Window(
            kernel,
            tuple(attributes.get_ints("strides") or [1] * len(kernel)),
            tuple(attributes.get_ints("dilations") or [1] * len(kernel)),
            tuple(attributes.get_ints("pads") or [0] * 2 * len(kernel)),
            attributes.get_string("auto_pad") or "NOTSET",
            layout.groups,
        )

    @property
    def is_padded(self) -> bool:
        if (window := self.window) is None:
            return False
        return any(window.pads) or (window.auto_pad.startswith("SAME") and max(window.kernel) > 1)

    def bias_slot(self) -> tuple[ir.Node, int] | None:
        """Where a linear layer's bias is read. A MatMul's is in the Add that follows it."""
        if not is_op(self.node, "MatMul"):
            return (self.node, 2) if input_at(self.node, 2) is not None else None
        add = sole_consumer(self.node.outputs[0])
        if add is None or not is_op(add, "Add") or add.graph is not self.node.graph:
            return None
        slot = 1 - add.inputs.index(self.node.outputs[0])
        tensor = stored_tensor(add.inputs[slot])
        is_vector = tensor is not None and tensor.shape.numpy() == (self.layout.channels,)
        return (add, slot) if is_vector and not holds_mask(add.inputs[slot]) else None

    @property
    def lacks_bias_slot(self) -> bool:
        """Whether a bias would take a node of its own."""
        return is_op(self.node, "MatMul") and self.bias_slot() is None

    def bias(self) -> np.ndarray | None:
        if not self.is_linear or (found := self.bias_slot()) is None:
            return None
        return constant_array(found[0].inputs[found[1]])


def written_op(node: ir.Node) -> str:
    """The op as the user's model has it, which is what op lists and overrides name."""
    return node.metadata_props.get(WRITTEN_AS) or op_name(node)


def find_layers(model: ir.Model) -> dict[str, Layer]:
    """By node name, in graph order."""
    layers = (as_layer(node) for node in all_nodes(model.graph))
    return {layer.name: layer for layer in layers if layer is not None}


def as_layer(node: ir.Node) -> Layer | None:
    shapes = [_constant_shape(value) for value in node.inputs]
    if not node.outputs or is_constant(node.outputs[0]):
        return None
    if not node.domain and (layer := _known_layer(node, shapes)) is not None:
        return layer
    large = {i: x for i, x in enumerate(shapes) if x and math.prod(x) >= _MIN_OTHER_ELEMENTS}
    weights = tuple(_weight(node, slot, Layout.along(x, 0)) for slot, x in large.items())
    return Layer(node, LayerKind.OTHER, weights, ()) if weights and not _is_bias(node) else None


def _known_layer(node: ir.Node, shapes: list[tuple[int, ...] | None]) -> Layer | None:
    first, second, third = (*shapes, None, None, None)[:3]
    op, attributes = node.op_type, node.attributes

    def holding(kind: LayerKind, layout: Layout, slot: int = 1) -> Layer:
        data_slots = () if kind is LayerKind.TABLE else (1 - slot,)
        return Layer(node, kind, (_weight(node, slot, layout),), data_slots)

    if op == "Gather" and first and len(first) > 1 and attributes.get_int("axis", 0) == 0:
        layout = Layout.along(first, 0)
        if math.prod(first) >= _MIN_TABLE_ELEMENTS and min(first[0], layout.k) >= _MIN_TABLE_SIDE:
            return holding(LayerKind.TABLE, layout, slot=0)
    if op in RECURRENT and second and third:
        w, r = (Layout(shape, (0, 1, 2), 2, shape[0]) for shape in (second, third))
        kind = LayerKind.LSTM if op == "LSTM" else LayerKind.OTHER_RECURRENT
        return Layer(node, kind, (_weight(node, 1, w), _weight(node, 2, r)))
    if op == "ConvTranspose" and second:
        return holding(LayerKind.TRANSPOSED_CONV, Layout.along(second, 1))
    bias = input_at(node, 2)
    if op == "Conv" and second and (bias is None or (third and not holds_mask(bias))):
        order = (0, *range(2, len(second)), 1)
        return holding(LayerKind.CONV, Layout(second, order, groups=attributes.get_int("group", 1)))
    if op == "Gemm" and second and is_plain_gemm(node):
        return holding(LayerKind.DENSE, Layout.along(second, 1 - attributes.get_int("transB", 0)))
    if op == "Gemm" and first and not second:
        layout = Layout.along(first, attributes.get_int("transA", 0))
        return holding(LayerKind.WEIGHT_FIRST, layout, slot=0)
    if op != "MatMul" or not is_fp32(node.outputs[0]):
        return None
    if second and len(second) > 1:
        kind = LayerKind.DENSE if len(second) == 2 else LayerKind.BATCHED
        return holding(kind, Layout.along(second, -1))
    if first and len(first) > 1:
        return holding(LayerKind.WEIGHT_FIRST, Layout.along(first, -2), slot=0)
    return Layer(node, LayerKind.PRODUCT, (), (0, 1)) if first is None and second is None else None


def is_plain_gemm(node: ir.Node) -> bool:
    """Whether a Gemm with a constant weight is x W + b, with b a stored vector or absent."""
    attributes, bias = node.attributes, input_at(node, 2)
    if attributes.get_int("transA", 0) or attributes.get_float("alpha", 1.0) != 1:
        return False
    channels = (_constant_shape(node.inputs[1]) or (0, 0))[1 - attributes.get_int("transB", 0)]
    return bias is None or (
        attributes.get_float("beta", 1.0) == 1
        and _constant_shape(bias) == (channels,)
        and not holds_mask(bias)
    )


def _is_bias(node: ir.Node) -> bool:
    """Such an Add belongs to the MatMul before it, whose lowering rewrites its constant."""
    products = [producer_of(x, "MatMul") for x in node.inputs] if is_op(node, "Add") else []
    return any(
        x is not None and x.bias() is not None for x in map(as_layer, filter(None, products))
    )


def _constant_shape(value: ir.Value | None) -> tuple[int, ...] | None:
    if value is None or not is_fp32(value) or not is_constant(value):
        return None
    if value.shape is not None and value.shape.is_static():
        shape = value.shape.numpy()
    elif (array := constant_array(value)) is not None:
        shape = array.shape
    else:
        return None
    return None if 0 in shape else tuple(shape)


def _weight(node: ir.Node, slot: int, layout: Layout) -> Weight:
    value = required_input(node, slot)
    if (producer := producer_of(value, "Transpose")) is None:
        return Weight(slot, value, None, layout)
    perm = tuple(producer.attributes.get_ints("perm") or reversed(range(len(layout.shape))))
    return Weight(slot, required_input(producer, 0), perm, layout.before_transpose(perm))
