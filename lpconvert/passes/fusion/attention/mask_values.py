"""What the graph shows about the numbers in a mask."""

import itertools
import math
from collections.abc import Hashable, Sequence

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.constants import constant_array, is_constant
from lpconvert.analysis.masks import MASK_BEFORE_SOFTMAX
from lpconvert.analysis.size_inference import Sizes
from lpconvert.graph.op_traits import RANDOM_DRAWS, SELECTIONS
from lpconvert.graph.walk import bodies, is_op, op_name, producer_of, required_input
from lpconvert.passes.fusion.attention.scores import ABSORBING, Step

LOWEST = float(np.finfo(np.float32).min)
_MAX_DEPTH = 10
_MAX_LEVELS = 4
_ARITHMETIC = {"Add": np.add, "Mul": np.multiply, "Sub": np.subtract}


def levels(value: ir.Value | None, sizes: Sizes, depth: int = _MAX_DEPTH) -> set[float] | None:
    """The few numbers that a mask can hold, if the graph shows them."""
    if value is None or not depth:
        return None
    found, node = None, value.producer()
    if is_constant(value) and (array := constant_array(value)) is not None:
        found = set(np.unique(array)[: _MAX_LEVELS + 1].astype(float).tolist())
    elif node is not None:
        found = _computed_levels(node, sizes, depth - 1)
    if found is None and value.dtype == ir.DataType.BOOL:
        return {0.0, 1.0}
    return found if found is not None and len(found) <= _MAX_LEVELS else None


def _computed_levels(node: ir.Node, sizes: Sizes, depth: int) -> set[float] | None:
    if is_op(node, "ConstantOfShape"):
        fill = node.attributes.get_tensor("value")
        return {0.0 if fill is None else float(fill.numpy().item())}
    if is_op(node, *SELECTIONS) or (
        is_op(node, "Cast") and node.outputs[0].dtype == ir.DataType.FLOAT
    ):
        return levels(node.inputs[0], sizes, depth)
    if not is_op(node, "Where", *_ARITHMETIC):
        return None
    operands = [levels(x, sizes, depth) for x in node.inputs]
    if is_op(node, "Where"):
        taken = [operands[1 if is_true else 2] for is_true in operands[0] or ()]
        return None if None in taken else {x for side in taken for x in side or ()}
    if None in operands:
        return None
    with np.errstate(all="ignore"):
        pairs = itertools.product(*(x or () for x in operands))
        return {float(_ARITHMETIC[node.op_type](*np.array(pair, np.float32))) for pair in pairs}


def is_idle(step: Step, sizes: Sizes) -> bool:
    """Whether the mask hides nothing, as the one that PyTorch writes for an image's patches."""
    return levels(step.mask, sizes) == {0.0 if step.fill is None or step.fills_where else 1.0}


def hides_keys(step: Step, sizes: Sizes) -> bool:
    return any(abs(x) >= MASK_BEFORE_SOFTMAX for x in levels(step.mask, sizes) or ())


def stays_finite(steps: Sequence[Step], sizes: Sizes) -> bool:
    """Whether no masked score can be minus infinity, so that no row of the Softmax is NaN."""
    found = [levels(x.mask, sizes) if x.fill is None else {x.fill} for x in steps]
    least = sum(
        min(z * y.factor for z in x) if x else -math.inf for x, y in zip(found, steps, strict=True)
    )
    return least >= LOWEST and all(map(math.isfinite, (y for x in found for y in x or ())))


def spelling(value: ir.Value | None, sizes: Sizes, depth: int = _MAX_DEPTH) -> Hashable:
    """Equal for the copies of a mask that each layer cuts and converts for itself."""
    if value is not None and (entries := sizes.entries(value)) is not None:
        return value.dtype, entries.shape, tuple(entries.reshape(-1))
    node = None if value is None else value.producer()
    if node is None or value is None or not depth or node.domain or any(bodies(node)):
        return value
    if is_op(node, *RANDOM_DRAWS, "Dropout", "Multinomial"):
        return value
    settings = {
        name: x.as_tensor().tobytes() if x.type == ir.AttributeType.TENSOR else x.value
        for name, x in node.attributes.items()
    }
    inputs = (spelling(x, sizes, depth - 1) for x in node.inputs)
    return op_name(node), value.dtype, value.index(), len(node.outputs), repr(settings), *inputs


def can_be_added(chain_steps: Sequence[Step], sizes: Sizes) -> bool:
    """Whether masks that select can be added instead, even in a row that they hide wholly.

    A mild fill becomes the lowest number, which then outweighs any other. So it must be the only
    one, and come after every scale and bias.
    """
    steps = [x for x in chain_steps if x.factor < 1 or (x.mask and not is_idle(x, sizes))]
    mild = [x for x in steps if x.fill is not None and x.fill > ABSORBING]
    if not mild:
        return True
    earlier, later = steps[: steps.index(mild[0])], steps[steps.index(mild[0]) :]
    are_biases = all(x.mask is None or (x.fill is None and _is_small(x.mask)) for x in earlier)
    return are_biases and all(x.fill == mild[0].fill for x in later)


def _is_small(term: ir.Value) -> bool:
    """Whether it is taken from a table that holds no mask."""
    while not is_constant(term) and (node := producer_of(term, *SELECTIONS)):
        term = required_input(node, 0)
    table = constant_array(term)
    return table is not None and bool((np.abs(table) < MASK_BEFORE_SOFTMAX).all())
