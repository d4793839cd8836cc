"""Small graphs from ONNX's text syntax, and ways to run and score them."""

from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir

from lpconvert.graph.inference import check_valid
from lpconvert.graph.serde import from_proto
from lpconvert.graph.walk import all_nodes
from lpconvert.passes.prepare import prepare
from lpconvert.runtime import Runtime


def parse(text, opset=17, domains=(), **weights):
    """A ModelProto from a graph's text. Each node is named after its first output."""
    imports = ", ".join([f'"" : {opset}', *(f'"{domain}" : 1' for domain in domains)])
    proto = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> {text}")
    for name, array in weights.items():
        array = np.asarray(array)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    _name_nodes(proto.graph)
    return proto


def _name_nodes(graph):
    for node in graph.node:
        node.name = node.name or next(name for name in node.output if name)
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _name_nodes(attribute.g)


def prepared(text, opset=17, domains=(), **weights) -> ir.Model:
    model = from_proto(parse(text, opset, domains, **weights))
    prepare(model)
    return model


def run(model, **feed):
    return Runtime().open(model, threads=1).run(feed)


def op_counts(model):
    return Counter(node.op_type for node in all_nodes(model.graph))


def sqnr_db(expected, actual):
    expected, actual = np.asarray(expected, np.float64), np.asarray(actual, np.float64)
    assert expected.shape == actual.shape
    noise = np.square(expected - actual).sum()
    return 150.0 if noise == 0 else 10 * np.log10(np.square(expected).sum() / noise)


def rewritten(model, rewrite, feed):
    before, copy = run(model, **feed), model.clone()
    rewrite(copy)
    check_valid(copy)
    assert sqnr_db(before["y"], run(copy, **feed)["y"]) > 100
    assert np.array_equal(before["y"], run(model, **feed)["y"]), "the original changed"
    return dict(op_counts(copy))
