"""Which nodes compute on quantized numbers, and in which format, whichever tool wrote them."""

from collections.abc import Callable, Iterable, Mapping

import onnx_ir as ir

from lpconvert.graph.op_traits import CLAMPS, LINEAR
from lpconvert.graph.walk import HALF_TYPES, input_at, producer_of
from lpconvert.plan import Precision, widest

_FORMAT_BY_PREFIX = {
    "INT16": Precision.INT16,
    "INT8": Precision.INT8,
    "FLOAT8": Precision.FP8,
    "INT4": Precision.INT4,
    "FLOAT4": Precision.FP4,
    "INT2": Precision.INT2,
}
QUANTIZED_TYPES = {
    dtype: precision
    for dtype in ir.DataType
    for prefix, precision in _FORMAT_BY_PREFIX.items()
    if dtype.name.removeprefix("U").startswith(prefix)
}
# Pixels, audio and indices come in these as well.
_PLAIN_INTEGERS = (Precision.INT16, Precision.INT8)
_FORMAT_BY_BITS = {2: Precision.INT2, 4: Precision.INT4, 8: Precision.INT8}
_INTEGER_PREFIXES = ("QLinear", "QOrdered", "DynamicQuantize", "MatMulInteger")
_INTEGER_OPS = {
    "ConvInteger",
    "DequantizeLinear",
    "QAttention",
    "QEmbedLayerNormalization",
    "QGemm",
}
# Ops whose weights are packed into bytes, and the attribute that says how tightly.
_PACKED = {"GatherBlockQuantized": "bits", "MatMulNBits": "bits", "QMoE": "expert_weight_bits"}
_ONE_FORMAT = {"MatMulBnb4": Precision.FP4, "MatMulFpQ4": Precision.INT4}
# Their other float inputs are settings, which no tool quantizes.
_ONE_DATA_INPUT = {"Clip", "Pad", "Resize", "Upsample"}

TypeOf = Callable[[ir.Value | None], ir.DataType | None]


def quantized_precision(
    node: ir.Node, found: Mapping[ir.Node, Precision], type_of: TypeOf
) -> Precision | None:
    """The format that a node computes in, if it is quantized. `found` holds the nodes before it."""

    def format_of(value: ir.Value | None) -> Precision | None:
        return QUANTIZED_TYPES.get(type_of(value) or ir.DataType.UNDEFINED)

    op, data = node.op_type, input_at(node, 0)
    read, made = format_of(data), format_of(next(iter(node.outputs), None))
    if op in _ONE_FORMAT:
        return _ONE_FORMAT[op]
    if op in _PACKED:
        return read if read not in (None, Precision.INT8) else _packed_format(node)
    if op == "QuantizeLinear":
        return made or Precision.INT8
    if op in _INTEGER_OPS or op.startswith(_INTEGER_PREFIXES):
        return read or Precision.INT8
    if op == "GemmFloat8":
        return read
    if made is not None and made not in _PLAIN_INTEGERS:
        return made
    if data is None:
        return None
    source = data.producer()
    before = found.get(source) if source is not None else None
    before = before if before is not None and before.is_quantized else None
    if read is not None:
        if op == "Gather" and (narrow := _widened_table(data)) is not None:
            return format_of(narrow)
        is_lookup = op == "Gather" and is_stored(data) and read is Precision.INT8
        moves = before is not None and all(format_of(x) is read for x in node.outputs)
        return read if is_lookup or moves else None
    if op in (*LINEAR, "LSTM"):
        return _widest_of((_dequantizer(x) for x in (data, input_at(node, 1))), found)
    # A quantizer's own clamp does a Relu's work, so that counts with the op before it.
    if op in CLAMPS and before is not None and _ends_in_quantizer(node.outputs[0]):
        return before
    operands = [data] if op in _ONE_DATA_INPUT else [x for x in node.inputs if _may_be_float(x)]
    results = [x for x in node.outputs if _may_be_float(x)]
    if not results or not all(map(_ends_in_quantizer, results)):
        return None
    return _widest_of((_producer(x, "DequantizeLinear") for x in operands), found)


def is_stored(value: ir.Value) -> bool:
    return value.is_initializer() or _producer(value, "Constant") is not None


def block_size_of(node: ir.Node) -> int | None:
    """How many of its weights share a scale, where it or their DequantizeLinear says so."""
    for holder in filter(None, [node, *map(_dequantizer, node.inputs)]):
        size = holder.attributes.get("block_size")
        if size is not None and size.type == ir.AttributeType.INT and not size.is_ref():
            return size.as_int() or None
    return None


def _widened_table(value: ir.Value) -> ir.Value | None:
    """Gather takes no type of fewer than 8 bits, so such a table comes through a Cast."""
    cast = _producer(value, "Cast")
    table = None if cast is None else input_at(cast, 0)
    return table if table is not None and is_stored(table) else None


def _packed_format(node: ir.Node) -> Precision:
    """The narrowest format that holds the weights."""
    attribute = node.attributes.get(_PACKED[node.op_type])
    bits = 4 if attribute is None or attribute.is_ref() else attribute.as_int()
    return next((x for most, x in _FORMAT_BY_BITS.items() if bits <= most), Precision.INT16)


def _widest_of(
    dequantizers: Iterable[ir.Node | None], found: Mapping[ir.Node, Precision]
) -> Precision | None:
    """None unless every operand has one. Those of int32 biases have no say."""
    nodes = list(dequantizers)
    if not nodes or None in nodes:
        return None
    formats = [found.get(x, Precision.INT8) for x in nodes if x and not dequantizes_bias(x)]
    return widest(formats or [Precision.INT8])


def dequantizes_bias(node: ir.Node) -> bool:
    data = input_at(node, 0) if node.op_type == "DequantizeLinear" else None
    return data is not None and data.dtype == ir.DataType.INT32


def _may_be_float(value: ir.Value | None) -> bool:
    floats = (None, ir.DataType.UNDEFINED, ir.DataType.FLOAT, *HALF_TYPES)
    return value is not None and bool(value.name) and value.dtype in floats


def _producer(value: ir.Value | None, op_type: str) -> ir.Node | None:
    """In any domain, since other tools write Q and DQ in their own."""
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type == op_type else None


def _dequantizer(value: ir.Value | None) -> ir.Node | None:
    """Perhaps behind a move, which runtimes push out of the way."""
    move = producer_of(value, "Reshape", "Transpose")
    return _producer(move.inputs[0] if move else value, "DequantizeLinear")


def _ends_in_quantizer(value: ir.Value, through_clamp: bool = True) -> bool:
    readers = value.consumers()
    others = [x for x in readers if x.op_type != "QuantizeLinear"]
    if not readers or value.is_graph_output() or (others and not through_clamp):
        return False
    return all(x.op_type in CLAMPS and _ends_in_quantizer(x.outputs[0], False) for x in others)
