"""Which inputs of a node can carry the parts of an output into its result."""

import onnx_ir as ir

from lpconvert.analysis.constants import is_constant
from lpconvert.graph.flow import Flow
from lpconvert.graph.op_traits import ADDITIONS, ATTENTIONS, PRODUCTS, SELECTIONS, SHAPE_READERS
from lpconvert.graph.walk import input_at, is_op, producer_of

RESCALES = ("Add", "Clip", "Div", "Mul", "Neg", "Sub", "Where")
SUMS = (*ADDITIONS, "Mean")
ELEMENTWISE = (
    *(*RESCALES, *SUMS, "Abs", "Ceil", "Celu", "Elu", "Erf", "Exp", "Floor", "Gelu", "HardSigmoid"),
    *("HardSwish", "LeakyRelu", "Log", "Max", "Min", "Mish", "Pow", "PRelu", "Reciprocal", "Relu"),
    *("Round", "Selu", "Sigmoid", "Softplus", "Softsign", "Sqrt", "Tanh", "ThresholdedRelu"),
)
_MOVES_FIRST = (*SELECTIONS, "Cast", "Compress", "GatherElements", "GatherND", "Pad", "Trilu")


class LayerFlow:
    """The floats that come from a layer, and those that reach one. A mask or a shape is neither."""

    def __init__(self, graph: ir.Graph) -> None:
        flow = Flow(graph)
        layers = [node for node in flow.nodes if is_op(node, *PRODUCTS, *ATTENTIONS)]
        outputs = (x for node in layers for x in node.outputs)
        inputs = (x for node in layers for x in node.inputs if x is not None)
        self.results = flow.downstream(outputs, _reads_values, is_float)
        self.read = flow.upstream(inputs, _reads_values, is_float)


def is_float(value: ir.Value) -> bool:
    return value.dtype is None or value.dtype.is_floating_point()


def is_probability(value: ir.Value | None) -> bool:
    while node := producer_of(value, *_MOVES_FIRST, "ReduceMax"):
        value = node.inputs[0]
    if node := producer_of(value, "Mul", "Sqrt"):
        return all(map(is_probability, dict.fromkeys(node.inputs)))
    return producer_of(value, "HardSigmoid", "Sigmoid", "Softmax") is not None


def operands(elementwise: ir.Node) -> list[ir.Value]:
    """Those that are computed, without the condition of a Where."""
    inputs = elementwise.inputs[is_op(elementwise, "Where") :]
    return [x for x in inputs if x is not None and not is_constant(x)]


def moved_inputs(node: ir.Node) -> dict[int, ir.Value]:
    """The values that keep their identity in the result, by slot or by place in the sequence."""
    if is_op(node, "ConcatFromSequence"):
        return dict(enumerate(_items(node.inputs[0])))
    slots: range | tuple[int, ...] = (0,) if is_op(node, *_MOVES_FIRST) else ()
    if is_op(node, "Concat"):
        slots = range(len(node.inputs))
    elif is_op(node, "ScatterElements", "ScatterND"):  # as an assignment to a slice is exported
        slots = (0, 2)
    return {slot: x for slot, x in enumerate(node.inputs) if x is not None and slot in slots}


def _items(sequence: ir.Value | None) -> list[ir.Value]:
    """Empty unless the graph lists them, or appends them one by one."""
    appended: list[ir.Value | None] = []
    while (node := producer_of(sequence, "SequenceInsert")) and input_at(node, 2) is None:
        sequence = node.inputs[0]
        appended.insert(0, node.inputs[1])
    start = producer_of(sequence, "SequenceConstruct", "SequenceEmpty")
    return [x for x in (*start.inputs, *appended) if x is not None] if start else []


def _reads_values(node: ir.Node) -> bool:
    return not is_op(node, *SHAPE_READERS)
