"""Store trained weights that would saturate as uint8, around a zero point of 128.

Weights from quantization-aware training cannot be rounded again to avoid x86's 16-bit pair
sums. ONNX Runtime's uint8-by-uint8 kernels are slower but never saturate, and the values are equal.
"""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.constants import constant_array
from lpconvert.graph.edit import Editor, remove_unused, set_inputs
from lpconvert.graph.walk import all_nodes, input_at, name_of, producer_of, required_input

_MIDDLE = 128


def store_weights_as_uint8(model: ir.Model, names: Collection[str]) -> None:
    """`names` are linear layers of a lowered model, each a Q/DQ pattern or an integer product."""
    editor, made = Editor(model), dict[ir.Value, ir.Value]()

    def shifted(integers: ir.Value) -> ir.Value:
        if integers not in made:
            array = np.asarray(constant_array(integers), np.int16) + _MIDDLE
            made[integers] = editor.constant(f"{integers.name}/uint8", array.astype(np.uint8), None)
        return made[integers]

    for node in [node for node in all_nodes(model.graph) if name_of(node) in names]:
        if restore := producer_of(required_input(node, 1), "DequantizeLinear"):
            for slot in (0, 2):
                restore.replace_input_with(slot, shifted(required_input(restore, slot)))
        else:
            middle = np.full(np.asarray(constant_array(node.inputs[3])).shape, _MIDDLE, np.uint8)
            inputs = [input_at(node, slot) for slot in range(max(len(node.inputs), 6))]
            inputs[1] = shifted(required_input(node, 1))
            inputs[5] = editor.constant(f"{node.name}/zero", middle, None)
            set_inputs(node, inputs)
    remove_unused(model)
