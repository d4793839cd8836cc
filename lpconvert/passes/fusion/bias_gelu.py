"""Let a Gelu add the bias before it: Gelu(x + b) = BiasGelu(x, b), or FastGelu(x, b) by tanh."""

from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from lpconvert.analysis.features import Biased, as_biased, sole_data_reader
from lpconvert.graph.walk import input_at, is_op, required_input
from lpconvert.passes.fusion.biases import take_bias
from lpconvert.passes.fusion.rule import Match, Refusal, Rule

_FAST_GELU = "com.microsoft.FastGelu"
_USED_ELSEWHERE = Refusal("used_elsewhere", "The biased value has another reader.")


class BiasGeluFusion(Rule):
    kind = "bias_gelu"
    anchor_ops = ("Gelu", "com.microsoft.Gelu", _FAST_GELU)
    writes_runtime_ops = True

    def matches(self, anchor: ir.Node) -> Iterator[Match]:
        source = required_input(anchor, 0)
        if input_at(anchor, 1) is not None or (biased := as_biased(source, self.sizes)) is None:
            return
        name, absorbed = f"{anchor.name}/Bias", [biased.add, anchor]
        if sole_data_reader(source) is None:
            yield _USED_ELSEWHERE.of(name, absorbed)
        else:
            rewrite = partial(self._replace, anchor, biased, name)
            yield Match(name, absorbed, "The Gelu adds the bias itself.", rewrite)

    def _replace(self, gelu: ir.Node, biased: Biased, name: str) -> ir.Node:
        by_tanh = is_op(gelu, _FAST_GELU) or gelu.attributes.get_string("approximate") == "tanh"
        op = _FAST_GELU if by_tanh else "com.microsoft.BiasGelu"
        inputs = [biased.data, take_bias(biased, self.editor)]
        fused = self.editor.node(op, inputs, name, [ir.DataType.FLOAT])
        gelu.prepend(fused)
        self.editor.substitute(gelu.outputs[0], fused.outputs[0])
        return fused
