"""Instances of the ops, and of the common uses of ops, that no test of ONNX's builds in fp32.

Its tests of these ops use integers or doubles, or ask for something that TensorRT lacks.
The graphs of several ops add nothing to the table, and serve the test of conversions.
"""

from collections.abc import Iterator

import numpy as np
import onnx

from tools.operator_tests import Instance, forms

_OPSET = 22
_MATRIX, _IMAGE = "float[4, 8]", "float[1, 8, 6, 6]"
_GRAPHS = {
    "conv_1d": """(float[1, 8, 6] x, float[8, 8, 3] w, float[8] b) => (float[1, 8, 4] y)
        { y = Conv(x, w, b) }""",
    "conv_3d": """(float[1, 8, 4, 4, 4] x, float[8, 8, 3, 3, 3] w) => (float[1, 8, 2, 2, 2] y)
        { y = Conv(x, w) }""",
    "conv_depthwise": f"""({_IMAGE} x, float[8, 1, 3, 3] w, float[8] b) => (float[1, 8, 4, 4] y)
        {{ y = Conv<group = 8>(x, w, b) }}""",
    "conv_dilated_groups": f"""({_IMAGE} x, float[8, 4, 3, 3] w) => (float[1, 8, 2, 2] y)
        {{ y = Conv<group = 2, dilations = [2, 2]>(x, w) }}""",
    "cumsum": f"({_MATRIX} x) => ({_MATRIX} y) <int64 axis = {{1}}> {{ y = CumSum(x, axis) }}",
    "dequantize": f"""(int8[4, 8] x) => ({_MATRIX} y) <float s = {{0.5}}, int8 z = {{0}}>
        {{ y = DequantizeLinear(x, s, z) }}""",
    "einsum": f"""({_MATRIX} x, float[8, 8] w) => ({_MATRIX} y)
        {{ y = Einsum<equation = "ij,jk->ik">(x, w) }}""",
    "equal": f"({_MATRIX} x, {_MATRIX} z) => (bool[4, 8] y) {{ y = Equal(x, z) }}",
    "gru_after_product": """(float[5, 2, 16] x, float[16, 16] v, float[1, 48, 16] w)
        => (float[5, 1, 2, 16] y)
        { p = MatMul(x, v) t = Tanh(p) y = GRU<hidden_size = 16>(t, w, w) }""",
    "layer_norm": f"""({_MATRIX} x, float[8] g, float[8] b) => ({_MATRIX} y)
        {{ y = LayerNormalization(x, g, b) }}""",
    "loop": f"""({_MATRIX} x) => ({_MATRIX} y) <int64 n = {{3}}, bool go = {{1}}> {{
        y = Loop(n, go, x) <body = step (int64 i, bool c, {_MATRIX} s) => (bool d, {_MATRIX} t)
            {{ d = Identity(go) t = Add(s, s) }}> }}""",
    "nonzero": f"({_MATRIX} x) => (int64[2, n] y) {{ y = NonZero(x) }}",
    "quantize": f"""({_MATRIX} x) => (int8[4, 8] y) <float s = {{0.5}}, int8 z = {{0}}>
        {{ y = QuantizeLinear(x, s, z) }}""",
    "random_normal": f"() => ({_MATRIX} y) {{ y = RandomNormal<shape = [4, 8]>() }}",
    "random_normal_like": f"({_MATRIX} x) => ({_MATRIX} y) {{ y = RandomNormalLike(x) }}",
    "random_uniform": f"() => ({_MATRIX} y) {{ y = RandomUniform<shape = [4, 8]>() }}",
    "random_uniform_like": f"({_MATRIX} x) => ({_MATRIX} y) {{ y = RandomUniformLike(x) }}",
    "scan_total": f"""({_MATRIX} x, float[3, 8, 4] rows, float[8, 8] w) => ({_MATRIX} y) {{
        y = Scan(x, rows) <num_scan_inputs = 1, body = step ({_MATRIX} s, float[8, 4] row)
            => ({_MATRIX} t) {{ r = Transpose(row) p = MatMul(r, w) t = Add(s, p) }}> }}""",
    "trilu": f"({_MATRIX} x) => ({_MATRIX} y) {{ y = Trilu(x) }}",
}


_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def more_instances() -> list[Instance]:
    graphs = [*_GRAPHS.items(), *(x for op in _GATES for x in _recurrent(op))]
    return [form for name, text in graphs for form in forms(_instance(name, text))]


def _recurrent(op: str) -> Iterator[tuple[str, str]]:
    """One optional input or attribute at a time, so that a refusal can be laid to its cause."""
    rows, is_lstm = 8 * _GATES[op], op == "LSTM"
    optional = {"B": f"float[1, {2 * rows}]", "lens": "int32[2]", "h": "float[1, 2, 8]"}
    optional |= {"c": "float[1, 2, 8]", "P": "float[1, 24]"} if is_lstm else {}
    settings = ["clip = 3.0", 'direction = "reverse"', 'direction = "bidirectional"']
    settings += ["linear_before_reset = 1"] if op == "GRU" else []
    if is_lstm:
        settings.append('activations = ["HardSigmoid", "Tanh", "Tanh"]')

    def graph(declared: str = "", operands: str = "", setting: str = "layout = 0") -> str:
        ways = 2 if "bidirectional" in setting else 1
        weight = f"float[{ways}, {rows}, 8]"
        return f"""(float[5, 2, 8] x, {weight} W, {weight} R {declared})
            => (float[5, {ways}, 2, 8] y, float[{ways}, 2, 8] last)
            {{ y, last = {op}<hidden_size = 8, {setting}>(x, W, R {operands}) }}"""

    for skipped, (name, kind) in enumerate(optional.items()):
        yield f"{op}_with_{name}", graph(f", {kind} {name}", ', ""' * skipped + f", {name}")
    for number, setting in enumerate(settings):
        yield f"{op}_setting_{number}", graph(setting=setting)


def _instance(name: str, text: str) -> Instance:
    graph = onnx.parser.parse_graph(f"{name} {text}")
    model = onnx.helper.make_model_gen_version(
        graph, opset_imports=[onnx.helper.make_opsetid("", _OPSET)]
    )
    rng, feed = np.random.default_rng(0), {}
    for value in graph.input:
        tensor = value.type.tensor_type
        data = rng.uniform(1, 3, [size.dim_value for size in tensor.shape.dim])
        feed[value.name] = data.astype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    return Instance(name, model, feed)
