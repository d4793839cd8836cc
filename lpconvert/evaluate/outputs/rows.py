"""Find the outputs whose rows the model chooses, as a detector does, and the axis of those rows.

Exporters spell the steps after a selection in many ways, so they are not read but tried: in a copy
of the model each selection repeats its first row, and the outputs show where that row went.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from lpconvert.errors import RunError
from lpconvert.evaluate.session import open_faithfully
from lpconvert.graph.edit import Editor
from lpconvert.graph.flow import Flow
from lpconvert.graph.op_traits import PRODUCTS, RANDOM_DRAWS, SLICE_INPUTS_OPSET
from lpconvert.graph.walk import is_op, name_of, nodes_of, opset_of
from lpconvert.runtime import Runtime
from lpconvert.samples.run import SampleResult

_DEFAULT_AXES = {"Compress": 0, "NonMaxSuppression": 0, "NonZero": 1, "TopK": -1}
# Each selection that feeds an output moves the rows behind it on by one.
_MOST_REPEATS = 128
# Not all: a column may number the rows.
_LEAST_KEPT = 0.75


@dataclass
class Selection:
    """The outputs that the same selections feed."""

    is_ranked: bool = False
    """Whether the order of the rows is itself a result."""

    axes: dict[str, int] = field(default_factory=dict)
    """By output: the axis along which its rows lie."""
    counts: list[str] = field(default_factory=list)
    """The outputs that say how many rows there are."""


def find_selections(
    model: ir.Model, runtime: Runtime, results: Iterable[SampleResult]
) -> list[Selection]:
    """`results` are the original's. They are read only as far as they are needed."""
    if not nodes_of(model, *_DEFAULT_AXES):
        return []
    model = model.clone()
    sources = _last_selections(model)
    found = {nodes: Selection(all(map(_ranks, nodes))) for nodes in sources.values()}
    editor = Editor(model)
    for node in dict.fromkeys(node for nodes in found for node in nodes):
        _repeat_first_row(node, editor)
    unsettled, originals = set(sources), []
    with suppress(RunError):  # a model that cannot bear the repeat is compared in order
        session = open_faithfully(model, runtime)
        for result in results if unsettled else ():
            originals.append(result.outputs)
            repeated = session.run(result.feed)
            for name in sorted(unsettled):
                if _settles(found[sources[name]], name, result.outputs[name], repeated[name]):
                    unsettled.remove(name)
            if not unsettled:
                break
    for name in sorted(unsettled):
        _join_if_alike(found[sources[name]], name, originals)
    return [selection for selection in found.values() if selection.axes]


def _last_selections(model: ir.Model) -> dict[str, tuple[ir.Node, ...]]:
    """For each output, the selections by a layer's results after which no other one comes."""
    flow = Flow(model.graph)

    def before(values: Iterable[ir.Value | None]) -> Mapping[ir.Value, None]:
        return flow.upstream(filter(None, values), lambda _: True, bool)

    layers = [x for node in nodes_of(model, *PRODUCTS) for x in node.outputs]
    learnt = flow.downstream(layers, lambda _: True, bool)
    selections = [x for x in nodes_of(model, *_DEFAULT_AXES) if _criterion(x) in learnt]
    # Where chance changes an output, a repeated row cannot be told from it.
    draws = [x for node in nodes_of(model, *RANDOM_DRAWS) for x in node.outputs]
    by_chance = flow.downstream(draws, lambda _: True, bool)
    found = {}
    for output in (x for x in model.graph.outputs if x not in by_chance):
        used = before([output])
        feeding = [node for node in selections if any(x in used for x in node.outputs)]
        earlier = before(x for node in feeding for x in node.inputs)
        last = tuple(node for node in feeding if not any(x in earlier for x in node.outputs))
        if last and isinstance(output.type, ir.TensorType):
            found[name_of(output)] = last
    return found


def _ranks(selection: ir.Node) -> bool:
    return is_op(selection, "TopK") and selection.attributes.get_int("sorted", 1) == 1


def _criterion(selection: ir.Node) -> ir.Value | None:
    return selection.inputs[is_op(selection, "Compress", "NonMaxSuppression")]


def _repeat_first_row(node: ir.Node, editor: Editor) -> None:
    axis = node.attributes.get_int("axis", _DEFAULT_AXES[node.op_type])

    def up_to(end: int, value: ir.Value) -> ir.Value:
        bounds = {"starts": [0], "ends": [end], "axes": [axis]}
        if opset_of(editor.model) < SLICE_INPUTS_OPSET:
            return editor.after(value, "Slice", [], "rows", value.dtype, **bounds)
        inputs = [editor.constant(key, np.array(x, np.int64), None) for key, x in bounds.items()]
        return editor.after(value, "Slice", inputs, "rows", value.dtype)

    for value in filter(name_of, node.outputs):
        rows = editor.after(value, "Identity", [], "rows", value.dtype)
        longer = editor.after(up_to(1, rows), "Concat", [rows], "rows", value.dtype, axis=axis)
        editor.interpose(value, up_to(-1, longer) if is_op(node, "TopK") else longer, rows)


def _settles(selection: Selection, name: str, original: np.ndarray, repeated: np.ndarray) -> bool:
    """Note what the repeat did to an output. False if it did nothing."""
    if original.shape != repeated.shape:
        sizes = enumerate(zip(original.shape, repeated.shape, strict=False))
        grown = [axis for axis, (before, after) in sizes if before != after]
        if len(grown) == 1 and _only_gained_rows(original, repeated, grown[0]):
            selection.axes[name] = grown[0]
        return True
    if _same(original, repeated).all():
        return False
    for axis in range(original.ndim):
        before, after = (np.moveaxis(x, axis, 0) for x in (original, repeated))
        moved_or_stayed = _same(before[:-1], after[1:]) | _same(before[1:], after[1:])
        if _same(before[0], after[0]).all() and moved_or_stayed.all():
            selection.axes[name] = axis
            return True
    if original.dtype.kind in "iuf" and np.isin(repeated - original, (0, 1)).all():
        selection.counts.append(name)
    return True


def _only_gained_rows(original: np.ndarray, repeated: np.ndarray, axis: int) -> bool:
    """A length may also change by chance, or with all of its values, as a voice's does."""
    before, after = (np.moveaxis(x, axis, 0) for x in (original, repeated))
    if before.ndim != after.ndim or (gained := len(after) - len(before)) < 0:
        return False
    kept = np.zeros(before.shape, bool)
    for shift in {*range(min(gained, _MOST_REPEATS)), gained}:
        kept |= _same(before, after[shift : shift + len(before)])
    return bool(kept.sum() >= _LEAST_KEPT * kept.size)


def _join_if_alike(selection: Selection, name: str, results: list[dict[str, np.ndarray]]) -> None:
    """Labels that were all the same did not show the repeat, but have the same rows."""
    for other, axis in selection.axes.items():
        if all(x[name].shape[: axis + 1] == x[other].shape[: axis + 1] for x in results):
            selection.axes[name] = axis
            return


def _same(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if np.asarray(a).dtype.kind != "f":
        return np.asarray(a == b)
    return np.isclose(a, b, rtol=1e-4, atol=1e-6, equal_nan=True)
