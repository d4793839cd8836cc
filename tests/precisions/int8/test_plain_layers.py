"""Einsum's dense layers and ONNX Runtime's fused layers are quantized like their plain forms."""

import json

import numpy as np
import pytest

from lpconvert.graph.walk import all_nodes
from lpconvert.passes.plain_layers import make_layers_plain
from tests.helpers import parse, prepared, rewritten
from tests.precisions.int8.support import kernel, normal_feeds, quantize, weight

MICROSOFT = ["com.microsoft"]


def plain(model):
    make_layers_plain(model, lambda _: False)


def dims(count, name):
    return ", ".join(f"{name}{axis}" for axis in range(count))


def einsum_ops(rng, equation, data, kernel_shape, *, first=False, bias=None, has_rank=True):
    x, w = np.float32(rng.normal(size=data)), rng.normal(size=kernel_shape)
    rank = np.einsum(equation.replace(" ", ""), *((w, x) if first else (x, w))).ndim
    model = prepared(
        f"""g (float[{dims(len(data), "d")}] x) => (float[{dims(rank, "e")}] y) {{
            v = Relu(x)
            p = Einsum<equation="{equation}">({"w, v" if first else "v, w"})
            y = Add(p, b)
        }}""",
        w=w,
        b=rng.normal(size=bias or ()),
    )
    if not has_rank:
        next(all_nodes(model.graph)).outputs[0].shape = None
    return rewritten(model, plain, {"x": x})


@pytest.mark.parametrize("seed", range(40))
def test_any_dense_equation_computes_the_same_as_a_matmul(seed):
    rng = np.random.default_rng(seed)
    first, is_explicit = rng.integers(2, size=2)
    # ONNX Runtime takes capitals only where the result is given.
    letters = list(rng.permutation(list("abcdefXYZ" if is_explicit else "abcdef")))
    rows, summed, channels = ([letters.pop() for _ in range(rng.integers(x, 3))] for x in (0, 1, 1))
    rows += ["..."] * rng.integers(2)
    sizes = {x: [int(rng.integers(2, 5))] for x in (*rows, *summed, *channels)}
    sizes["..."] = [2, 3][: rng.integers(3)]
    terms = [list(rng.permutation(x)) for x in (rows + summed, summed + channels, rows + channels)]
    data, held, result = ([size for x in term for size in sizes[x]] for term in terms)
    operands = ["".join(term) for term in (terms[1::-1] if first else terms[:2])]
    equation = " , ".join(operands) + f" -> {''.join(terms[2])}" * is_explicit
    bias = tuple(result[rng.integers(len(result)) :]) if is_explicit else None
    ops = einsum_ops(rng, equation, data, held, first=first, bias=bias)
    assert ops["MatMul"] == 1 and "Einsum" not in ops


def test_an_ellipsis_of_unknown_rank_needs_no_rank(rng):
    ops = einsum_ops(rng, "...cd,ecfd->...ef", (2, 3, 4, 5), (2, 4, 3, 5), has_rank=False)
    assert "Einsum" not in ops


@pytest.mark.parametrize(
    ("equation", "data", "held"),
    [
        ("bhd,hde->bhe", (2, 3, 4), (3, 4, 5)),
        ("ab,c->abc", (2, 3), (4,)),
        ("aab,bc->ac", (2, 2, 3), (3, 4)),
        ("ab,bc->c", (2, 3), (3, 4)),
        ("ab,bc->ac", (2, 3), (1, 4)),
    ],
)
def test_other_equations_are_left(rng, equation, data, held):
    assert einsum_ops(rng, equation, data, held)["Einsum"] == 1


def keras_block(rng):
    return parse(
        """g (float[batch, length, 128] x) => (float[batch, length, 128] y) {
            heads = Einsum<equation="abc,cde->abde">(x, w)
            biased = Add(heads, b)
            r = Relu(biased)
            y = Einsum<equation="ecd,abcd->abe">(v, r)
        }""",
        w=weight(rng, 128, 4, 32),
        b=rng.normal(size=(4, 32)),
        v=weight(rng, 128, 4, 32),
    )


def test_dense_einsums_run_on_integer_kernels(tmp_path, rng):
    feeds = normal_feeds(rng, x=(1, 32, 128))
    result = quantize(tmp_path, keras_block(rng), feeds)
    assert result.kernels()["MatMulIntegerToFloat"] == 2
    assert result.sqnr_db(normal_feeds(rng, 2, x=(3, 7, 128))) > 30
    assert not any(node.metadata_props for node in result.proto.graph.node)


@pytest.mark.parametrize(
    ("options", "reasons", "left"),
    [
        ({"exclude_nodes": ["heads"]}, ["excluded", "allow"], 1),
        ({"exclude_ops": ["Einsum"], "include_nodes": ["y"]}, ["excluded", "allow"], 1),
        ({"include_ops": ["Einsum"]}, ["allow", "allow"], 0),
    ],
)
def test_overrides_name_the_einsum(tmp_path, rng, options, reasons, left):
    feeds = normal_feeds(rng, x=(1, 1, 128))  # too little work to be quantized unasked
    options = {"ignore_speed": "exclude_nodes" in options} | options
    result = quantize(tmp_path, keras_block(rng), feeds, **options)
    assert [result.node(name).reason for name in ("heads", "y")] == reasons
    assert result.ops.get("Einsum", 0) == left


def test_a_plan_that_kept_an_einsum_in_float_replays(tmp_path, rng):
    proto, feeds, file = keras_block(rng), normal_feeds(rng, x=(1, 32, 128)), tmp_path / "plan.json"
    quantize(tmp_path, proto, feeds, save_plan=file)
    plan, kept = json.loads(file.read_text()), {"precision": "fp32", "reason": "no_integer_form"}
    plan["nodes"] = dict.fromkeys(("heads", "y"), kept | {"storage": "fp16"})
    plan["nodes"] |= dict.fromkeys(("biased", "r"), kept)
    file.write_text(json.dumps(plan))
    result = quantize(tmp_path, proto, feeds, plan=file)
    assert len(result.tensors(np.float16)) == 2 and result.sqnr_db(feeds) > 60
    assert not any("plan" in warning for warning in result.report.warnings)


def test_a_weight_tied_to_a_table_is_stored_once(tmp_path, rng):
    proto = parse(
        """g (int64[1, 32] ids) => (float[1, 32, 256] y) {
            e = Gather(w, ids)
            y = Einsum<equation="btd,vd->btv">(e, w)
        }""",
        w=weight(rng, 256, 128),
    )
    result = quantize(tmp_path, proto, [{"ids": rng.integers(256, size=(1, 32))} for _ in range(8)])
    assert [x.size for x in result.tensors(np.int8) if x.size > 256] == [256 * 128]
    assert result.node("y").precision == "int8"


def test_fused_convolutions_stay_in_8_bits(tmp_path, rng):
    proto = parse(
        """g (float[1, 32, 16, 16] x) => (float[1, 32, 16, 16] y) {
            a = com.microsoft.FusedConv<activation="Relu", pads=[1, 1, 1, 1]>(x, w)
            y = com.microsoft.FusedConv<activation="Relu", pads=[1, 1, 1, 1]>(a, v)
        }""",
        domains=MICROSOFT,
        w=kernel(rng, 32, 32, 3, 3),
        v=kernel(rng, 32, 32, 3, 3),
    )
    feeds = normal_feeds(rng, x=(1, 32, 16, 16))
    result = quantize(tmp_path, proto, feeds)
    assert result.kernels()["QLinearConv"] == 2 and result.sqnr_db(feeds) > 28
