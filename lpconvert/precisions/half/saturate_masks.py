"""Give the lowered readers of a mask a copy that is raised to a floor. The others keep the mask.

The copy is made as early as it can be, so that layers which each cut or expand one mask share it.
An infinity stays one: a row of them must still give the NaN that a guard turns into zeros.
"""

import functools

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.mask_bounds import FP32_LARGEST
from lpconvert.graph.edit import Editor, remove_unused
from lpconvert.graph.walk import all_nodes, is_fp32, name_of, required_input, stored_tensor
from lpconvert.model_io import ConvertedTensor
from lpconvert.plan import Decision, Plan, Precision, Reason
from lpconvert.precisions.half.rules.masks import MaskSaturation

_FLOAT = ir.DataType.FLOAT
_IN_FP32 = Decision(Precision.FP32, Reason.ADAPTER, "")


def saturate_masks(model: ir.Model, plan: Plan, masks: MaskSaturation) -> Plan:
    """Edit an fp32 model, and return the plan with the added nodes."""
    readers = [x for x in all_nodes(model.graph) if x.name in masks.signs]
    readers = [x for x in readers if plan[name_of(x)].is_lowered]
    if not readers:
        return plan
    saturator = _Saturator(Editor(model), masks, plan[name_of(readers[0])])
    lowered = set(readers)
    for node in readers:
        for slot, sign in masks.signs[name_of(node)].items():
            if (value := required_input(node, slot)).producer() not in lowered:
                node.replace_input_with(slot, saturator.copy_of(value, sign))
    remove_unused(model)
    return Plan({**plan.decisions, **saturator.added})


class _Saturator:
    def __init__(self, editor: Editor, masks: MaskSaturation, lowered: Decision) -> None:
        self.editor, self.masks, self.lowered = editor, masks, lowered
        self.added: dict[str, Decision] = {}
        self.copy_of = functools.cache(self._copy_of)

    def _copy_of(self, value: ir.Value, sign: int) -> ir.Value:
        hint, node = f"{value.name}/saturated", value.producer()
        if (tensor := stored_tensor(value)) is not None:
            limit = functools.partial(clip_finite, largest=self.masks.floor)
            return self.editor.constant(hint, ConvertedTensor(tensor, _FLOAT, limit), value.graph)
        if node is not None and node.name in self.masks.moves:
            inputs = [self.copy_of(x, sign) if x and is_fp32(x) else x for x in node.inputs]
            twin = self.editor.node(node.op_type, inputs, hint, [_FLOAT], **node.attributes)
            node.append(twin)
            self.added[name_of(twin)] = self.lowered
            result = twin.outputs[0]
        else:
            result = self._limited(value, sign, hint)
        result.shape = value.shape
        return result

    def _limited(self, value: ir.Value, sign: int, hint: str) -> ir.Value:
        def against(op: str, size: float, dtype: ir.DataType) -> ir.Node:
            number = self.editor.constant(hint, np.float32(sign * size), value.graph)
            node = self.editor.after(value, op, [number], hint, dtype).producer()
            assert node is not None
            self.added[name_of(node)] = _IN_FP32
            return node

        last = against("Max" if sign < 0 else "Min", self.masks.floor, _FLOAT)
        if value.name not in self.masks.infinite:
            return last.outputs[0]
        is_infinite = against("Less" if sign < 0 else "Greater", FP32_LARGEST, ir.DataType.BOOL)
        inputs = [is_infinite.outputs[0], value, last.outputs[0]]
        last.append(choice := self.editor.node("Where", inputs, hint, [_FLOAT]))
        self.added[name_of(choice)] = _IN_FP32
        return choice.outputs[0]


def clip_finite(array: np.ndarray, largest: float) -> np.ndarray:
    return np.where(np.isinf(array), array, np.clip(array, -largest, largest))
