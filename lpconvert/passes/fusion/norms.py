"""Replace a spelled-out layer or RMS norm by one op, which keeps its statistics in fp32 itself."""

import math
from collections.abc import Iterator
from functools import partial
from typing import ClassVar

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.spelled_norms import Result, SpelledNorm, norm_with_root
from lpconvert.graph.edit import move_shape_readers
from lpconvert.graph.walk import is_fp32, stored_tensor
from lpconvert.passes.fusion.rule import Match, Refusal, Rule

# The op needs a whole scale. One is made up for features, as many as the widest models have, but
# not for the several axes of an image.
_MAX_NEW_SCALE = 1 << 15
_OTHER_AXES = Refusal("other_axes", "It normalises other axes than the last ones.")
_UNKNOWN_SHAPE = Refusal("unknown_shape", "The size of a normalised axis is not fixed.")
_USED_ELSEWHERE = Refusal("used_elsewhere", "A step of the norm has another reader.")
_BROADCAST = Refusal("broadcast", "Its scale varies along an axis that is not normalised.")
_ADDS_WEIGHTS = Refusal("adds_weights", "The op would need a large scale that the model lacks.")


class _NormFusion(Rule):
    anchor_ops = ("BatchNormalization", "Pow", "Sqrt")
    op: ClassVar[str]
    is_centred: ClassVar[bool] = False

    def matches(self, anchor: ir.Node) -> Iterator[Match]:
        norm = norm_with_root(anchor, self.sizes)
        if norm is None or norm.is_centred != self.is_centred:
            return
        result = next((x for x in norm.results if not _refusal(norm, x)), norm.results[-1])
        name = f"{result.nodes[-1].name}/{'LayerNorm' if self.is_centred else 'RMSNorm'}"
        if refusal := _refusal(norm, result):
            yield refusal.of(name, result.nodes)
        else:
            detail = f"{len(result.nodes)} nodes spelled out one norm."
            yield Match(name, result.nodes, detail, partial(self._replace, norm, result, name))

    def _replace(self, norm: SpelledNorm, result: Result, name: str) -> ir.Node:
        assert norm.sizes is not None
        # A layer norm always gets a bias, which int8's smoothing can shift at no cost.
        bias = np.zeros(()) if result.bias is None else result.bias
        arrays = {"scale": result.scale} | ({"bias": bias} if self.is_centred else {})
        constants = [
            self._constant(f"{name}/{role}", _spread(array, norm.sizes), result)
            for role, array in arrays.items()
        ]
        fused = self.editor.node(
            self.op,
            [norm.source, *constants],
            name,
            [ir.DataType.FLOAT],
            axis=norm.axes[0],
            epsilon=norm.epsilon,
        )
        result.nodes[-1].prepend(fused)
        for value in result.like_source:
            move_shape_readers(value, norm.source)
        self.editor.substitute(result.value, fused.outputs[0])
        return fused

    def _constant(self, hint: str, array: np.ndarray, result: Result) -> ir.Value:
        """The model's own where it has it, so that norms that share one still do."""
        for value in (x for node in result.nodes for x in node.inputs if x is not None):
            tensor = stored_tensor(value) if is_fp32(value) else None
            if tensor is not None and np.array_equal(tensor.numpy(), array):
                return value
        return self.editor.constant(hint, array, result.value.graph)


class LayerNormFusion(_NormFusion):
    kind, op = "layer_norm", "LayerNormalization"
    opset = 17
    is_centred = True


class RmsNormFusion(_NormFusion):
    kind, op = "rms_norm", "RMSNormalization"
    opset = 23


class RuntimeRmsNormFusion(_NormFusion):
    kind, op = "runtime_rms_norm", "SimplifiedLayerNormalization"
    writes_runtime_ops = True


def _refusal(norm: SpelledNorm, result: Result) -> Refusal | None:
    if norm.axes != tuple(range(-len(norm.axes), 0)):
        return _OTHER_AXES
    if norm.sizes is None:
        return _UNKNOWN_SHAPE
    if result.is_used_elsewhere:
        return _USED_ELSEWHERE
    if not all(_fits(x, norm.sizes) for x in (result.scale, result.bias) if x is not None):
        return _BROADCAST
    allowed = max(result.scale.size, _MAX_NEW_SCALE if len(norm.axes) == 1 else 0)
    return _ADDS_WEIGHTS if math.prod(norm.sizes) > allowed else None


def _fits(array: np.ndarray, sizes: tuple[int, ...]) -> bool:
    padded = (1,) * array.ndim + sizes
    lines_up = all(a in (1, b) for a, b in zip(array.shape[::-1], padded[::-1], strict=False))
    return lines_up and bool((np.abs(array) <= np.finfo(np.float32).max).all())


def _spread(array: np.ndarray, sizes: tuple[int, ...]) -> np.ndarray:
    return np.broadcast_to(array.reshape(array.shape[-len(sizes) :]), sizes).astype(np.float32)
