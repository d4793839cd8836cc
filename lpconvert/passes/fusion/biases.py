"""What the rules that absorb a bias share."""

import onnx_ir as ir

from lpconvert.analysis.features import Biased
from lpconvert.graph.edit import Editor, move_shape_readers
from lpconvert.graph.walk import rank_of


def take_bias(biased: Biased, editor: Editor) -> ir.Value:
    """The bias with the one axis that kernels want. Nothing reads the sum's shape afterwards."""
    move_shape_readers(biased.add.outputs[0], biased.data)
    if rank_of(biased.bias) == 1:
        return biased.bias
    return editor.constant(f"{biased.add.name}/bias", biased.vector(), biased.add.graph)
