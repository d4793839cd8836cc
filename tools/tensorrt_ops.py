"""Derive the ops and types that TensorRT has by building them: `python -m tools.tensorrt_ops`.

It needs the `tensorrt` extra, and rewrites the last part of configs/targets/tensorrt.yaml.
Each instance of an op that builds in fp32 is built again in each 16-bit type. The op has that type
if none of them is refused. Where its schema lets operands differ in type, that is built too.
The refusals are printed.
"""

import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from lpconvert.analysis.float_formats import HALF_FORMATS
from lpconvert.engines import builder_name
from lpconvert.graph.op_traits import CONTROL_FLOW
from lpconvert.graph.schemas import TYPE_ATTRIBUTES, float_slots, optional_inputs, signature_of
from lpconvert.graph.walk import all_nodes, all_values, is_fp32, is_op, op_name, opset_of
from lpconvert.plan import Precision
from lpconvert.settings.options import CONFIGS
from lpconvert.target import with_input
from tools.more_instances import more_instances
from tools.operator_tests import Instance, operator_tests, refusal

_FILE = CONFIGS / "targets" / "tensorrt.yaml"
_MARK = "# `python -m tools.tensorrt_ops` writes all that follows"


@dataclass
class Table:
    built_ops: dict[str, list[Precision]] = field(default_factory=dict)
    one_float_type: list[str] = field(default_factory=list)

    def text(self) -> str:
        lines = [f"{_MARK}, by building each op.", f"# The builder was {builder_name()}."]
        lines += [f"one_float_type: [{', '.join(self.one_float_type)}]", "built_ops:"]
        lines += [f"  {row}: [{', '.join(types)}]" for row, types in self.built_ops.items()]
        return "\n".join([*lines, ""])


class _Trial(NamedTuple):
    builds: bool
    optional_inputs: list[str]


def derive(instances: Iterable[Instance]) -> Table:
    """An op that builds in no instance is left out."""
    by_op, table = defaultdict(list), Table()
    for instance in instances:
        node, *others = instance.model.graph.node
        if not others and refusal(instance.model, instance.feed) is None:
            by_op[f"{node.domain}.{node.op_type}".lstrip(".")].append(instance)
    for op in sorted(by_op):
        table.built_ops |= _rows(op, by_op[op])
        halves = (x.dtype for x in HALF_FORMATS.values() if x.precision in table.built_ops[op])
        if not all(x.builds for dtype in halves for x in _try(by_op[op], dtype, mixed=True)):
            table.one_float_type.append(op)
    return table


def _rows(op: str, instances: Sequence[Instance]) -> dict[str, list[Precision]]:
    """The op's types, and fewer for it with an optional input that explains its refusals."""
    blamed: dict[Precision, set[str]] = {Precision.FP32: set()}
    for precision, half in HALF_FORMATS.items():
        trials = _try(instances, half.dtype, mixed=False)
        harmless = {name for x in trials if x.builds for name in x.optional_inputs}
        suspects = [set(x.optional_inputs) - harmless for x in trials if not x.builds]
        if any(x.builds for x in trials) and all(suspects):
            blamed[precision] = set().union(*suspects)
    rows = {op: list(blamed)}
    for name in sorted(set().union(*blamed.values())):
        rows[with_input(op, name)] = [x for x in blamed if name not in blamed[x]]
    return rows


def _try(instances: Sequence[Instance], dtype: ir.DataType, *, mixed: bool) -> list[_Trial]:
    trials = []
    for instance in instances:
        if model := _retyped(instance.model, dtype, mixed=mixed):
            if (why := refusal(ir.to_proto(model), instance.feed)) is not None:
                print(f"{instance.name} in {dtype.short_name()}{' and f32' * mixed}: {why}")
            trials.append(_Trial(why is None, optional_inputs(model.graph[0], model.opset_imports)))
    return trials


def _retyped(proto: onnx.ModelProto, dtype: ir.DataType, *, mixed: bool) -> ir.Model | None:
    """The one node with its fp32 operands in `dtype`, or None if ONNX has no such form.

    With `mixed`, those that have a type parameter of their own stay in fp32.
    """
    model = ir.from_proto(proto)
    node = model.graph[0]
    if not node.domain:
        # bf16 came late to many schemas. TensorRT goes by the op, whatever the opset.
        model.opset_imports[""] = _opset_with(node, opset_of(model), dtype)
    slots = float_slots(node, model.opset_imports)
    main = {*(node.inputs[i] for i in slots.inputs), *(node.outputs[i] for i in slots.outputs)}
    free = _free_operands(node, model.opset_imports, dtype) - main
    if dtype not in slots.dtypes or (mixed and not free):
        return None
    values = all_values(model.graph) if is_op(node, *CONTROL_FLOW) else main
    for value in [*values, *(() if mixed else free)]:
        if value is not None and is_fp32(value):
            value.dtype = dtype
            if value.const_value is not None:
                value.const_value = _cast(value.const_value, dtype)
    if slots.outputs:
        for each in all_nodes(model.graph):
            _retype_attributes(each, dtype)
    return model if _is_valid(model) else None


def _is_valid(model: ir.Model) -> bool:
    """At a later opset the node may need other operands."""
    try:
        onnx.checker.check_model(ir.to_proto(model), full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False
    return True


def _opset_with(node: ir.Node, opset: int, dtype: ir.DataType) -> int:
    later = range(opset, onnx.defs.onnx_opset_version() + 1)
    return next((x for x in later if dtype in float_slots(node, {"": x}).dtypes), opset)


def _free_operands(node: ir.Node, opsets: Mapping[str, int], dtype: ir.DataType) -> set[ir.Value]:
    """The fp32 inputs for which the schema admits `dtype` too."""
    found, name = signature_of(node, opsets), f"tensor({dtype.name.lower()})"
    return {
        value
        for slot, value in enumerate(node.inputs)
        if found and value and is_fp32(value) and name in found.types[found.input_parameter(slot)]
    }


def _retype_attributes(node: ir.Node, dtype: ir.DataType) -> None:
    name = "value" if is_op(node, "Constant") else TYPE_ATTRIBUTES.get(op_name(node))
    if name == "value":
        if (tensor := node.attributes.get_tensor(name)) and tensor.dtype == ir.DataType.FLOAT:
            node.attributes[name] = ir.AttrTensor(name, _cast(tensor, dtype))
    elif name and node.attributes.get_int(name, ir.DataType.FLOAT) == ir.DataType.FLOAT:
        node.attributes[name] = ir.AttrInt64(name, dtype)


def _cast(tensor: ir.TensorProtocol, dtype: ir.DataType) -> ir.Tensor:
    with np.errstate(over="ignore"):
        return ir.Tensor(tensor.numpy().astype(dtype.numpy()), name=tensor.name)


def main() -> None:
    if builder_name() is None:
        sys.exit("TensorRT is needed: pip install -e '.[tensorrt]'")
    table = derive([*operator_tests(), *more_instances()])
    kept = _FILE.read_text().partition(_MARK)[0].rstrip()
    _FILE.write_text(f"{kept}\n\n{table.text()}")


if __name__ == "__main__":
    main()
