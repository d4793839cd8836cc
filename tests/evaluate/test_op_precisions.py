from collections import Counter

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lpconvert.evaluate.op_precisions import count_ops, describe_nodes
from lpconvert.graph.inference import infer_types
from lpconvert.graph.serde import from_proto, proto_graphs
from lpconvert.plan import Decision, Plan, Precision, Reason
from tests.helpers import parse

GRID = {"s": np.float32(0.1), "z": np.uint8(0), "w8": np.ones((4, 4), np.int8)}


def typed(proto):
    model = from_proto(proto)
    infer_types(model)
    return model


def described(text, **options):
    return {node.name: node for node in describe_nodes(typed(parse(text, **options)), None)}


def precisions(text, **options):
    return {name: node.precision for name, node in described(text, **options).items()}


def test_a_node_counts_in_the_float_type_that_it_computes_in():
    found = precisions(
        """g(float[4] x, uint8[4] image) => (int64 best, bfloat16[4] b, uint8[?] big, double[4] d) {
            h = Cast<to = 10>(x)
            two = Constant<value = float16 {16384}>()
            twice = Mul(h, two)
            best = ArgMax<keepdims = 0>(twice)
            b = Cast<to = 16>(twice)
            scales = Constant<value = float[1] {2}>()
            big = Resize(image, , scales)
            wide = Cast<to = 11>(image)
            d = Neg(wide)
        }"""
    )
    assert found == {
        **dict.fromkeys(["h", "two", "twice", "best"], "fp16"),
        **{"b": "bf16", "scales": "fp32"},
        **dict.fromkeys(["big", "wide", "d"], "other"),
    }


def test_ops_between_dequantize_and_quantize_are_int8():
    found = precisions(
        """g(float[4, 4] x) => (float[4, 4] y, float[4, 4] t) {
            xq = QuantizeLinear(x, s, z)
            xd = DequantizeLinear(xq, s, z)
            w = DequantizeLinear(w8, s)
            product = MatMul(xd, w)
            clamp = Relu(product)
            pq = QuantizeLinear(clamp, s, z)
            moved = Transpose(pq)
            pd = DequantizeLinear(moved, s, z)
            sum = Add(pd, xd)
            second_clamp = Relu(sum)
            sq = QuantizeLinear(second_clamp, s, z)
            sd = DequantizeLinear(sq, s, z)
            mixed = Add(sd, x)
            float_clamp = Relu(mixed)
            mq = QuantizeLinear(float_clamp, s, z)
            y = DequantizeLinear(mq, s, z)
            t = Tanh(sd)
        }""",
        **GRID,
    )
    assert {name for name in found if found[name] != "int8"} == {"mixed", "float_clamp", "t"}


def test_integer_ops_and_lookups_in_int8_tables_are_int8():
    found = precisions(
        """g(float[4, 4] x, int64[2] ids, uint8[4] bytes) => (int32[4, 4] p, int8[2, 4] rows,
                uint8[2] picked) {
            q, scale, zero = DynamicQuantizeLinear(x)
            p = MatMulInteger(q, w8, zero)
            rows = Gather(w8, ids)
            picked = Gather(bytes, ids)
        }""",
        **GRID,
    )
    assert found == {"q": "int8", "p": "int8", "rows": "int8", "picked": "other"}


@pytest.mark.parametrize(
    ("widening", "storage"),
    [
        ("w = DequantizeLinear(w8, s)", "int8"),
        ("c = Cast<to = 1>(w8)  w = Mul(c, s)", "int8"),
        ("c = Cast<to = 1>(w8)  m = Mul(s, c)  w = Transpose(m)", "int8"),
        ("w = Cast<to = 1>(w16)", "fp16"),
        ("w = Transpose(w32)", None),
        ("q = QuantizeLinear(w32, s)  w = DequantizeLinear(q, s)", None),
    ],
)
def test_widened_weights_leave_a_node_float_and_set_its_storage(widening, storage):
    nodes = described(
        f"g(float[4, 4] x) => (float[4, 4] y) {{ {widening}  y = MatMul(x, w) }}",
        w16=np.ones((4, 4), np.float16),
        w32=np.ones((4, 4)),
        **GRID,
    )
    product = nodes.pop("y")
    assert (product.precision, product.storage) == ("fp32", storage)
    assert not any(node.storage for node in nodes.values())


def test_function_bodies_count_once_in_the_type_that_they_are_called_with():
    model = typed(
        parse(
            """g(float16[4] x) => (float16[4] z) { y = local.Twice(x)  z = local.Twice(y) }
            <domain: "local", opset_import: ["" : 17]>
            Twice(a) => (c) { b = Add(a, a)  size = Shape(b)  n = Abs(size)  c = Reshape(b, n) }""",
            domains=["local"],
        )
    )
    counts = {op: dict(+Counter(row)) for op, row in count_ops(describe_nodes(model, None)).items()}
    assert counts == {
        "Twice": {"fp16": 2},
        "Abs": {"other": 1},
        **{op: {"fp16": 1} for op in ("Add", "Reshape", "Shape")},
    }
    assert [node.name for node in describe_nodes(model, None)][2:] == ["b", "size", "n", "c"]


def test_types_are_carried_past_an_unknown_op():
    text = "g(float16[4] x) => (float[4] y) { a = my.Op(x)  b = Neg(a)  y = Cast<to = 1>(b) }"
    assert precisions(text, domains=["my"]) == {"a": "fp16", "b": "fp16", "y": "fp32"}


def test_the_plan_gives_reasons_and_never_precisions():
    model = typed(parse("g(float[4] x) => (float16[4] y) { a = Neg(x)  y = Cast<to = 10>(a) }"))
    plan = Plan({"a": Decision(Precision.FP16, Reason.FOLLOW, "It follows.")})
    planned, added = describe_nodes(model, plan)
    assert (planned.precision, planned.reason, planned.detail) == ("fp32", "follow", "It follows.")
    assert added.reason == "adapter"
    assert {node.reason for node in describe_nodes(model, None)} == {"unchanged"}


STEPS = [
    "{y} = Abs({x})",
    "{y}h = Cast<to = 10>({x})  {y} = Cast<to = 1>({y}h)",
    "{y}q = QuantizeLinear({x}, s, z)  {y} = DequantizeLinear({y}q, s, z)",
    "{y}c = Constant<value_float = 2.0>()  {y} = Mul({x}, {y}c)",
    "{y} = If(c) <then_branch = a() => (float[4] {y}a) {{ {y}a = Neg({x}) }},"
    " else_branch = b() => (float[4] {y}b) {{ {y}b = Identity({x}) }}>",
]


@given(st.lists(st.sampled_from(STEPS), min_size=1, max_size=8))
def test_counts_sum_to_the_nodes_in_the_file(steps):
    body = "  ".join(step.format(x=f"v{i}", y=f"v{i + 1}") for i, step in enumerate(steps))
    proto = parse(f"g(float[4] v0, bool c) => (float[4] v{len(steps)}) {{ {body} }}", **GRID)
    onnx.checker.check_model(proto)
    written = Counter(node.op_type for graph in proto_graphs(proto.graph) for node in graph.node)
    counts = count_ops(describe_nodes(typed(proto), None))
    assert {op: sum(row.values()) for op, row in counts.items()} == written
    assert all(list(row) == ["fp32", "fp16", "bf16", "int8", "other"] for row in counts.values())
