"""Models and samples of a chosen size, with weights distributed as trained ones are."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

WIDE, NARROW = 2048, 16
DENIED_OP = "Tanh"
IMAGE = (1, 3, 64, 64)


def write_wide_model(path: Path, size: float, *, external: bool) -> None:
    """MatMuls and Relus with `size` bytes of weights. External ones are written one at a time."""
    rng, nodes, weights = np.random.default_rng(0), [], []
    for layer in range(round(size / (4 * WIDE * WIDE))):
        weight = _weight(rng, f"w{layer}", (WIDE, WIDE), fan_in=WIDE)
        if external:
            weight = moved_out(
                numpy_helper.to_array(weight), weight.name, path.with_suffix(".data")
            )
        weights.append(weight)
        nodes.append(helper.make_node("MatMul", [f"x{layer}", weight.name], [f"p{layer}"]))
        nodes.append(helper.make_node("Relu", [f"p{layer}"], [f"x{layer + 1}"]))
    _save(path, nodes, weights, ("batch", WIDE), ("batch", WIDE))


def write_long_model(path: Path, node_count: int, width: int = NARROW) -> None:
    """Residual blocks of ten small nodes, one of which is DENIED_OP."""
    rng, nodes, weights = np.random.default_rng(0), [], []
    last = "x0"
    for block in range(node_count // 10):
        up, down, bias, shift, gain = (f"{x}{block}" for x in ("up", "down", "b", "s", "g"))
        weights += [_weight(rng, name, (width, width), fan_in=width) for name in (up, down)]
        weights += [_weight(rng, name, (width,), fan_in=100) for name in (bias, shift)]
        weights.append(_weight(rng, gain, (width,), fan_in=node_count))
        steps = [
            *(("MatMul", up), ("Add", bias), ("Relu",)),
            *(("MatMul", down), ("Add", shift), (DENIED_OP,)),
            *(("Mul", gain), ("Neg",), ("Add", last), ("Relu",)),
        ]
        for op, *operands in steps:
            name = f"{op}{len(nodes)}"
            nodes.append(helper.make_node(op, [last, *operands], [f"{name}:0"], name))
            last = f"{name}:0"
    _save(path, nodes, weights, ("batch", width), ("batch", width))


def write_convolutional_model(path: Path, layers: int = 6, channels: int = 32) -> None:
    """Few weights and large activations, so that memory shows what is kept of each sample."""
    rng, nodes, weights = np.random.default_rng(0), [], []
    for layer in range(layers):
        depth = channels if layer else IMAGE[1]
        weights.append(_weight(rng, f"w{layer}", (channels, depth, 3, 3), fan_in=9 * depth))
        nodes.append(
            helper.make_node("Conv", [f"x{layer}", f"w{layer}"], [f"p{layer}"], pads=[1] * 4)
        )
        nodes.append(helper.make_node("Relu", [f"p{layer}"], [f"x{layer + 1}"]))
    _save(path, nodes, weights, IMAGE, (1, channels, *IMAGE[2:]))


def write_samples(folder: Path, count: int, shape: tuple[int, ...]) -> None:
    rng = np.random.default_rng(1)
    folder.mkdir()
    for index in range(count):
        np.savez(folder / f"{index:04d}.npz", x0=rng.standard_normal(shape, np.float32))


def moved_out(array: np.ndarray, name: str, data_file: Path) -> TensorProto:
    """Append a float32 array to the file, and return the tensor that points to it."""
    stub = TensorProto(name=name, data_type=TensorProto.FLOAT, dims=array.shape)
    stub.data_location = TensorProto.EXTERNAL
    with data_file.open("ab") as file:
        offset, length = file.tell(), file.write(array.data)
    for key, value in {"location": data_file.name, "offset": offset, "length": length}.items():
        stub.external_data.add(key=key, value=str(value))
    return stub


def _weight(
    rng: np.random.Generator, name: str, shape: tuple[int, ...], fan_in: int
) -> TensorProto:
    array = rng.standard_normal(shape, np.float32) * np.float32(np.sqrt(2 / fan_in))
    return numpy_helper.from_array(array, name)


def _save(
    path: Path,
    nodes: list[onnx.NodeProto],
    weights: list[TensorProto],
    input_shape: tuple[int | str, ...],
    output_shape: tuple[int | str, ...],
) -> None:
    source = helper.make_tensor_value_info("x0", TensorProto.FLOAT, input_shape)
    result = helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, output_shape)
    graph = helper.make_graph(nodes, path.stem, [source], [result], weights)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    path.write_bytes(model.SerializeToString())
