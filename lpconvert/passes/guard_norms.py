"""Keep ONNX Runtime's norm fusions from swallowing the Casts that they cannot do without.

Such a Cast is followed by a Reshape to its own shape, which copies nothing. A norm that is all of
one type after the Reshape is still fused.
"""

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.norm_fusion import mixed_norms
from lpconvert.graph.edit import Editor
from lpconvert.graph.walk import rank_of


def guard_norms(model: ir.Model) -> None:
    casts = dict.fromkeys(cast for norm in mixed_norms(model) for cast in norm.casts)
    if casts:
        editor = Editor(model)
        for cast in casts:
            _reshape_after(cast, editor)


def _reshape_after(cast: ir.Node, editor: Editor) -> None:
    value, hint = cast.outputs[0], f"{cast.name}/guard"
    uses = list(value.uses())
    if (rank := rank_of(value)) is not None:  # a size of 0 means "as it is"
        shape = editor.constant(f"{hint}/shape", np.zeros(rank, np.int64), cast.graph)
    else:
        shape = editor.after(value, "Shape", [], f"{hint}/shape", ir.DataType.INT64)
    reshape = editor.node("Reshape", [value, shape], hint, [value.dtype])
    reshape.outputs[0].shape = value.shape
    (shape.producer() or cast).append(reshape)
    for reader, slot in uses:
        reader.replace_input_with(slot, reshape.outputs[0])
