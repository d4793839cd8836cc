"""Store a weight that the graph works out from stored tensors, as weight normalisation does.

No layer can be quantized while its weight is computed. `fold_constants` leaves these, since they
read the stored tensor twice, and a saved plan names the nodes that it leaves.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.constants import FOLDABLE, is_constant
from lpconvert.errors import RunError
from lpconvert.graph.walk import is_fp32, is_op, name_of, required_input, stored_tensor
from lpconvert.passes.fusion.rule import Match, Refusal, Rule
from lpconvert.runtime import run_node

_REDUCTIONS = ("ReduceL1", "ReduceL2", "ReduceMean", "ReduceSum", "ReduceSumSquare")
_NORM_STEPS = ("Abs", "Clip", "Expand", "LpNormalization", "Max", "Pow", "Shape")
_SHARED = Refusal("shared_weight", "What the weight is computed from has another reader.")


class ComputedWeightFold(Rule):
    kind = "computed_weight"
    anchor_ops = ("Conv", "ConvTranspose", "Gemm", "MatMul")

    def matches(self, anchor: ir.Node) -> Iterator[Match]:
        weight = required_input(anchor, 1)
        if is_constant(weight) or not is_fp32(weight) or weight.is_graph_output():
            return
        if not (steps := _steps_to(weight)) or (array := _evaluate(steps, weight)) is None:
            return
        if array.nbytes > _freed_bytes(steps, weight):
            yield _SHARED.of(name_of(anchor), steps)
        else:
            detail = "Its weight is now stored, and no longer computed."
            yield Match(name_of(anchor), steps, detail, partial(self._store, anchor, array))

    def _store(self, layer: ir.Node, array: np.ndarray) -> ir.Node:
        weight = required_input(layer, 1)
        self.editor.substitute(weight, self.editor.constant("weight", array, weight.graph))
        return layer


def _steps_to(weight: ir.Value) -> list[ir.Node]:
    """In an order that can be run. Empty if it depends on anything but stored tensors."""
    steps: dict[ir.Node, None] = {}

    def is_computable(value: ir.Value | None, depth: int) -> bool:
        if value is None or (node := value.producer()) in steps:
            return True
        if node is None:
            return stored_tensor(value) is not None
        if depth == 0 or not is_op(node, *FOLDABLE, *_REDUCTIONS, *_NORM_STEPS):
            return False
        # Dividing integers by zero kills an older ONNX Runtime.
        if is_op(node, "Div") and not is_fp32(node.outputs[0]):
            return False
        if not all(is_computable(x, depth - 1) for x in node.inputs):
            return False
        steps[node] = None
        return True

    return list(steps) if is_computable(weight, depth=16) else []


def _evaluate(steps: list[ir.Node], weight: ir.Value) -> np.ndarray | None:
    arrays = {x: tensor.numpy() for x, tensor in _sources(steps).items()}
    for node in steps:
        try:
            results = run_node(node, [None if x is None else arrays[x] for x in node.inputs])
        except RunError:
            return None  # it may stand in a branch that never runs
        if results is None:
            return None
        arrays.update(zip(node.outputs, results, strict=True))
    return arrays[weight]


def _sources(steps: list[ir.Node]) -> dict[ir.Value, ir.TensorProtocol]:
    inputs = (x for node in steps for x in node.inputs if x is not None)
    return {x: tensor for x in inputs if (tensor := stored_tensor(x)) is not None}


def _freed_bytes(steps: list[ir.Node], weight: ir.Value) -> int:
    """Of the stored tensors that nothing would read once the weight is stored."""
    gone: set[ir.Node] = set()

    def is_freed(value: ir.Value) -> bool:
        return value is weight or (not value.is_graph_output() and gone >= {*value.consumers()})

    for node in reversed(steps):
        if all(map(is_freed, node.outputs)):
            gone.add(node)
    return sum(tensor.nbytes for x, tensor in _sources(steps).items() if is_freed(x))
