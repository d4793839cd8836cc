"""The changes between opsets that onnx's converter refuses or gets wrong.

What an op means at an opset is what ONNX Runtime computes for it there.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.constants import constant_array
from lpconvert.analysis.symbolic_shapes import static_size
from lpconvert.errors import ModelError
from lpconvert.graph.builder import Builder
from lpconvert.graph.edit import remove_node
from lpconvert.graph.walk import input_at, rank_of, required_input

# Until opset 13 these flatten all axes from `axis` on.
FLATTENING_OPS = ("Hardmax", "LogSoftmax", "Softmax")
# tf_half_pixel_for_nn is half a pixel ahead of half_pixel, which another rounding makes up for.
_HALF_A_PIXEL_ON = {"floor": "round_prefer_ceil", "round_prefer_floor": "ceil"}


class Change(NamedTuple):
    ops: tuple[str, ...]
    opset: int
    """It is made where a raise reaches this opset from below."""
    rewrite: Callable[[Builder, ir.Node], None]
    since: int = 1
    """The oldest opset that needs it."""


def _set(node: ir.Node, **attributes: str | int) -> None:
    node.attributes.update((x.name, x) for x in ir.convenience.convert_attributes(attributes))


def _replace(build: Builder, node: ir.Node, result: ir.Value) -> None:
    build.editor.substitute(node.outputs[0], result)
    remove_node(node)


def _like(build: Builder, data: ir.Value, role: str, numbers: object) -> ir.Value:
    return build.constant(role, np.asarray(numbers, (data.dtype or ir.DataType.FLOAT).numpy()))


def _spell_out_scaler(build: Builder, node: ir.Node) -> None:
    data, attributes = required_input(node, 0), node.attributes
    scale = attributes.get_float("alpha" if node.op_type == "Affine" else "scale", 1.0)
    shift: object = attributes.get_float("beta", 0.0)
    if (biases := attributes.get_floats("bias")) is not None:
        shift = np.reshape(biases, (-1, 1, 1))
    scaled = build.op("Mul", data, _like(build, data, "scale", scale))
    _replace(build, node, build.op("Add", scaled, _like(build, data, "shift", shift)))


def _spell_out_scaled_activation(build: Builder, node: ir.Node) -> None:
    """alpha * f(beta * x)"""
    data, op = required_input(node, 0), "Tanh" if node.op_type == "ScaledTanh" else "Softplus"
    alpha, beta = (
        _like(build, data, x, node.attributes.get_float(x, 1.0)) for x in ("alpha", "beta")
    )
    _replace(build, node, build.op("Mul", build.op(op, build.op("Mul", data, beta)), alpha))


def _spell_out_mean_variance(build: Builder, node: ir.Node) -> None:
    data, get = required_input(node, 0), node.attributes.get_int
    rank, is_across = min(rank_of(data) or 4, 4), get("across_channels", 0)
    axes = [axis for axis in range(rank) if axis != 1 or is_across]
    result = build.op("Sub", data, build.op("ReduceMean", data, axes=axes))
    if get("normalize_variance", 1):
        variance = build.op("ReduceMean", build.op("Mul", result, result), axes=axes)
        result = build.op("Div", result, build.op("Sqrt", variance))
    _replace(build, node, result)


def _spell_out_norm_by_position(build: Builder, node: ir.Node) -> None:
    """With `spatial` off, the statistics have the shape of a whole sample."""
    if node.attributes.get_int("spatial", 1) or len(node.outputs) > 1:
        return
    data, gain, bias, mean, variance = (required_input(node, slot) for slot in range(5))
    if rank_of(gain) == 1:
        del node.attributes["spatial"]
        return
    epsilon = _like(build, data, "epsilon", node.attributes.get_float("epsilon", 1e-5))
    scale = build.op("Div", gain, build.op("Sqrt", build.op("Add", variance, epsilon)))
    scaled = build.op("Mul", build.op("Sub", data, mean), scale)
    _replace(build, node, build.op("Add", scaled, bias))


def _drop_mask(build: Builder, node: ir.Node) -> None:
    """A Dropout's mask becomes boolean at opset 10, and turns from zeros to ones at 12."""
    data = required_input(node, 0)
    for mask in node.outputs[1:]:
        if mask.uses() or mask.is_graph_output():
            zeros = build.op("Less", data, data)
            zeros.type = ir.TensorType(ir.DataType.BOOL)
            zeros = build.op("Cast", zeros, to=int(mask.dtype or ir.DataType.BOOL))
            zeros.type = mask.type
            build.editor.substitute(mask, zeros)
    node.resize_outputs(1)


def _drop_unread_fill(build: Builder, node: ir.Node) -> None:
    if node.attributes.get_string("mode", "constant") != "constant":
        node.attributes.pop("value", None)


def _round_from_half_pixel(build: Builder, node: ir.Node) -> None:
    get = node.attributes.get_string
    rounding = _HALF_A_PIXEL_ON.get(get("nearest_mode", "round_prefer_floor"))
    is_nearest = get("mode", "nearest") == "nearest"
    if get("coordinate_transformation_mode") == "tf_half_pixel_for_nn" and is_nearest and rounding:
        _set(node, coordinate_transformation_mode="half_pixel", nearest_mode=rounding)


def _shield_from_bodies(build: Builder, node: ir.Node) -> None:
    """The converter cannot redirect a reader that is inside a subgraph."""
    result = node.outputs[0]
    if any(reader.graph is not node.graph for reader in result.consumers()):
        copy = build.editor.after(result, "Identity", [], f"{node.name}/Identity", result.dtype)
        build.editor.interpose(result, copy)


def _keep_resize_corners(build: Builder, node: ir.Node) -> None:
    """Older converters leave opset 11's defaults, which move every pixel by a half."""
    _set(node, coordinate_transformation_mode="asymmetric")
    if node.attributes.get_string("mode", "nearest") == "nearest":
        _set(node, nearest_mode="floor")


def _flatten_hardmax(build: Builder, node: ir.Node) -> None:
    """Older converters leave it as it is. Newer ones flatten it, and set its axis to -1."""
    data, result, axis = (
        required_input(node, 0),
        node.outputs[0],
        node.attributes.get_int("axis", 1),
    )
    if axis == -1:
        return
    shape = build.editor.before(node, "Shape", [data], f"{node.name}/Shape", ir.DataType.INT64)
    node.replace_input_with(0, build.op("Flatten", data, axis=axis))
    _set(node, axis=-1)
    restored = build.editor.after(result, "Reshape", [shape], f"{node.name}/Reshape", result.dtype)
    build.editor.interpose(result, restored)
    result.shape = None


def _keep_resize_rounding(build: Builder, node: ir.Node) -> None:
    """At opset 10 the nearest pixel is found by rounding up on an axis that shrinks, else down.

    Later opsets round every axis alike, so scales that may do both shrink first and enlarge after.
    ONNX Runtime skips a Resize that keeps the shape, as 1.05 may. So that the enlarging step is
    never skipped after a shrinking one, it doubles the shrunken axes, and a third step halves them.
    """
    if node.attributes.get_string("mode", "nearest") != "nearest":
        return
    scales = required_input(node, 2)
    known = constant_array(scales)
    if known is not None and (known >= 1).all():
        return
    if known is not None and (known <= 1).all():
        _set(node, nearest_mode="ceil")
        return
    one, two = (build.floats("scale", np.array(x)) for x in (1, 2))
    shrinks = build.editor.before(
        node, "Less", [scales, one], f"{node.name}/Less", ir.DataType.BOOL
    )

    def per_axis(shrinking: ir.Value, other: ir.Value) -> ir.Value:
        return build.editor.before(node, "Where", [shrinks, shrinking, other], f"{node.name}/Where")

    data, attributes = required_input(node, 0), {k: x.value for k, x in node.attributes.items()}
    for rounding, step in (("ceil", per_axis(scales, one)), ("floor", per_axis(two, scales))):
        attributes["nearest_mode"] = rounding
        data = build.op("Resize", data, node.inputs[1], step, **attributes)
    node.replace_input_with(0, data)
    node.replace_input_with(2, per_axis(build.floats("scale", np.array(0.5)), one))


def _retype_settings(build: Builder, node: ir.Node) -> None:
    """The converter turns a bound or a fill into an fp32 input, whatever the data's type."""
    dtype = required_input(node, 0).dtype
    for slot in (1, 2) if node.op_type == "Clip" else (2,):
        if dtype not in (None, ir.DataType.FLOAT) and (setting := input_at(node, slot)):
            cast = build.editor.before(
                node, "Cast", [setting], f"{node.name}/Cast", dtype, to=dtype
            )
            node.replace_input_with(slot, cast)


def _repeat_for_each_channel(build: Builder, node: ir.Node) -> None:
    """GroupNormalization's scale and bias were given for each group."""
    channels, groups = static_size(node.inputs[0], 1), node.attributes["num_groups"].as_int()
    if channels is None:
        raise ModelError(f"GroupNormalization '{node.name}' has an unknown number of channels.")
    group_of = [channel * groups // channels for channel in range(channels)]
    for slot in (1, 2):
        node.replace_input_with(slot, build.gather(required_input(node, slot), group_of))


def _restore_empty_axes(build: Builder, node: ir.Node) -> None:
    """The converter's Reshape back to the input's shape would read a length of 0 as "copy"."""
    flatten = required_input(node, 0).producer()
    if flatten is None or flatten.op_type != "Flatten":
        return
    for reader in node.outputs[0].consumers():
        shape = required_input(reader, 1).producer() if reader.op_type == "Reshape" else None
        if shape is not None and shape.op_type == "Shape" and shape.inputs[0] is flatten.inputs[0]:
            _set(reader, allowzero=1)


# These write the old opset's spelling, for the converter to raise.
BEFORE_CONVERTING = (
    Change(("BatchNormalization",), 9, _spell_out_norm_by_position, since=7),
    Change(("Affine", "ImageScaler", "Scale"), 10, _spell_out_scaler, since=7),
    Change(("MeanVarianceNormalization",), 9, _spell_out_mean_variance, since=7),
    Change(("ParametricSoftplus", "ScaledTanh"), 10, _spell_out_scaled_activation, since=7),
    Change(("Pad",), 11, _drop_unread_fill),
    Change(("Dropout",), 12, _drop_mask, since=7),
    Change(("Resize",), 13, _round_from_half_pixel),
    Change(FLATTENING_OPS, 13, _shield_from_bodies),
)
AFTER_CONVERTING = (
    Change(("Resize",), 11, _keep_resize_corners),
    Change(("Hardmax",), 13, _flatten_hardmax),
    Change(("Resize",), 11, _keep_resize_rounding, since=10),
    Change(("Clip", "Pad"), 11, _retype_settings),
    Change(FLATTENING_OPS, 14, _restore_empty_axes),
    Change(("GroupNormalization",), 21, _repeat_for_each_channel),
)
