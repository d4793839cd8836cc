"""Every complaint that onnx's checker has about a model.

The checker stops at its first complaint, and overlooks what follows an op that it does not know.
So each cause is noted and taken out of a copy, which is then checked again.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import onnx
import onnx_ir as ir

from lpconvert.errors import brief
from lpconvert.graph.schemas import signature
from lpconvert.graph.serde import proto_bodies, proto_graphs, to_skeleton

CHECKER_ERRORS = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError)
_UNCHECKED = "lpconvert.unchecked"
# Nodes are renamed to their numbers. In a body or a function, the outer nodes are named first.
_NODE_NAMED = re.compile(r"\(op_type:[^,]*, node name: #(\d+)[^)]*\): (?:\[\w+\] )?")


@dataclass(frozen=True)
class Complaint:
    """Equal to another about the same op, since conversion renames nodes and raises opsets."""

    op: str
    cause: str
    text: str = field(compare=False)


def complaints(model: ir.Model) -> list[Complaint]:
    proto = to_skeleton(model).proto
    try:
        onnx.checker.check_model(proto, full_check=True)
    except CHECKER_ERRORS as error:
        found = list(dict.fromkeys(_Examination(proto).complaints()))
        return found or [_about_model(brief(error))]
    return []


def _about_model(text: str) -> Complaint:
    return Complaint("", text, text)


class _Examination:
    def __init__(self, proto: onnx.ModelProto) -> None:
        self.proto, self.graphs = proto, list(proto_graphs(proto.graph))
        self.opsets = {x.domain: x.version for x in proto.opset_import}
        self.nodes = [node for graph in self.graphs for node in graph.node]
        self.graph_node_count = len(self.nodes)
        self.nodes += (node for function in proto.functions for node in function.node)
        self.names = [node.name or next(iter(node.output), "") for node in self.nodes]
        for number, node in enumerate(self.nodes):
            node.name = f"#{number}"
        self.types = {
            info.name: info.type
            for graph in self.graphs
            for info in (*graph.input, *graph.value_info, *graph.output)
        }
        for tensor in (x for graph in self.graphs for x in graph.initializer):
            self.types[tensor.name] = onnx.helper.make_tensor_type_proto(tensor.data_type, None)

    def complaints(self) -> Iterator[Complaint]:
        yield from self._of_nodes()
        yield from self._of_structure()
        for node in self.nodes[: self.graph_node_count]:
            if node.domain == _UNCHECKED:
                self._cut_out(node)
        yield from self._of_inference()

    def _of_nodes(self) -> Iterator[Complaint]:
        """Each node against its schema. One that fails becomes a custom op."""
        context = onnx.checker.C.CheckerContext()
        context.ir_version = self.proto.ir_version
        scopes = [(self.proto, self.nodes[: self.graph_node_count])]
        for owner, nodes in (*scopes, *((x, list(x.node)) for x in self.proto.functions)):
            context.opset_imports = {x.domain: x.version for x in owner.opset_import}
            owner.opset_import.add(domain=_UNCHECKED, version=1)
            for node in (x for x in nodes if not proto_bodies(x)):
                try:
                    onnx.checker.check_node(node, context)
                except CHECKER_ERRORS as error:
                    yield self._about(node, str(error).partition("==> Context")[0])
                    node.domain = _UNCHECKED

    def _of_structure(self) -> Iterator[Complaint]:
        """What ONNX Runtime does without is filled in, so that it cannot hide the rest."""
        whole = onnx.ModelProto()
        whole.CopyFrom(self.proto)
        for graph in proto_graphs(whole.graph):
            if not graph.name:
                yield _about_model("A graph has no name.")
                graph.name = "graph"
        for info in (*whole.graph.input, *whole.graph.output):
            if info.type.WhichOneof("value") is None:
                yield _about_model(f"'{info.name}' has no declared type.")
                info.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
            if info.type.HasField("tensor_type") and not info.type.tensor_type.HasField("shape"):
                yield _about_model(f"'{info.name}' has no declared rank.")
                info.type.tensor_type.shape.SetInParent()
        try:
            onnx.checker.check_model(whole)
        except CHECKER_ERRORS as error:
            yield _about_model(brief(ValueError(self._with_names(str(error)))))

    def _of_inference(self) -> Iterator[Complaint]:
        while True:
            try:
                onnx.shape_inference.infer_shapes(self.proto, check_type=True, strict_mode=True)
                return
            except CHECKER_ERRORS as error:
                # Later lines may only follow from the first, so they wait for the next round.
                line = str(error).partition("\n")[0]
            named = list(_NODE_NAMED.finditer(line))
            in_graphs = [int(x[1]) for x in named if int(x[1]) < self.graph_node_count]
            if not in_graphs:
                yield _about_model(brief(ValueError(self._with_names(line))))
                return
            yield self._about(self.nodes[int(named[-1][1])], line[named[-1].end() :])
            yield from self._of_types(self.nodes[in_graphs[-1]])
            self._cut_out(self.nodes[in_graphs[-1]])

    def _of_types(self, node: onnx.NodeProto) -> Iterator[Complaint]:
        """onnx looks at a node's input types only once its shapes are right."""
        found = signature(node.domain, node.op_type, self.opsets.get(node.domain, 1))
        bound: dict[str, int] = {}
        for slot, name in enumerate(node.input):
            dtype = self.types[name].tensor_type.elem_type if name in self.types else 0
            if found is None or not dtype or found.input_parameter(slot) in found.mixed:
                continue
            parameter, kind = found.input_parameter(slot), ir.DataType(dtype).name.lower()
            is_admitted = f"tensor({kind})" in found.types.get(parameter, ())
            if not is_admitted or bound.setdefault(parameter, dtype) != dtype:
                yield self._about(node, f"Input {slot} cannot be of type {kind}.")

    def _cut_out(self, node: onnx.NodeProto) -> None:
        """Its results become inputs of the model, with the types that were declared for them."""
        graph = next((x for x in self.graphs if any(y.name == node.name for y in x.node)), None)
        if graph is None:
            return
        at = next(at for at, other in enumerate(graph.node) if other.name == node.name)
        del graph.node[at]
        for name in filter(None, node.output):
            source = self.proto.graph.input.add(name=f"{name}{node.name}")
            source.type.CopyFrom(self.types.get(name, onnx.TypeProto()))
            # Without a type, inference can check nothing that follows, as after any custom op.
            domain = "" if source.type.ByteSize() else _UNCHECKED
            graph.node.insert(
                at, onnx.helper.make_node("Identity", [source.name], [name], domain=domain)
            )

    def _about(self, node: onnx.NodeProto, message: str) -> Complaint:
        cause = re.sub(r"#\d+| with domain_version of \d+", "", message).strip()
        name = self.names[int(node.name[1:])]
        said = brief(ValueError(self._with_names(message)))
        return Complaint(node.op_type, cause, f"{node.op_type} node '{name}': {said}")

    def _with_names(self, message: str) -> str:
        names = {f"#{number}": name for number, name in enumerate(self.names)}
        return re.sub(r"#\d+", lambda x: names.get(x[0], x[0]), message)
