"""An engine's layers, from the builder's description of them."""

import re
from dataclasses import dataclass

_HEAD = re.compile(r"(.*?), LayerType: (\w+), Inputs: (.*?), Outputs: ", re.DOTALL)
_TYPE = re.compile(r"Datatype: (\w+)")
_NODE = re.compile(
    r"\[ONNX Layer: (.*?)\](?=[\x1e\x1f]\[ONNX Layer: |\s*$)", re.DOTALL | re.MULTILINE
)


@dataclass(frozen=True)
class EngineLayer:
    name: str
    kind: str
    """As TensorRT spells it: gemm, correlation, kgen."""
    inputs: tuple[str, ...]
    constants: tuple[str, ...]
    """Each one's type, as TensorRT spells it: Half, Int8."""
    nodes: tuple[str, ...]
    """The ONNX nodes of whose work it does some or all."""


def read_layers(description: str) -> tuple[EngineLayer, ...]:
    layers = []
    for text in description.split("\nName: ")[1:]:
        if head := _HEAD.match(text):
            name, kind, operands = head.groups()
            inputs, _, constants = operands.partition("], Constants: [")
            read, stored = (tuple(_TYPE.findall(x)) for x in (inputs, constants))
            layers.append(EngineLayer(name, kind, read, stored, tuple(_NODE.findall(text))))
    return tuple(layers)
