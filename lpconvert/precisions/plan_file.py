"""Plans on disk: a team reviews one, commits it, and replays it on a retrained model."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir
import xxhash

from lpconvert.errors import ConfigError, suggestion
from lpconvert.graph.walk import all_nodes, op_name, stored_tensor
from lpconvert.plan import Decision, Plan, Precision, Reason
from lpconvert.settings.config import check_version
from lpconvert.settings.files import read_json
from lpconvert.target import load_target
from lpconvert.wording import counted

# Only a plan of `--dynamic` needs version 3. A reader of 2 would take it for one with blocks.
PLAN_VERSION, _STATIC_VERSION = 3, 2
_FORMAT = "lpconvert-plan"
# The weights may have changed, so a saved plan cannot rule in what a fresh look rules out.
_BINDING = {
    Reason.EXCLUDED,
    Reason.SCHEMA,
    Reason.TARGET,
    Reason.SEQUENCE,
    Reason.UNKNOWN_TYPE,
    Reason.NO_INTEGER_FORM,
    Reason.NEVER_VARIED,
    Reason.CONSTANT_RANGE,
    Reason.OVERFLOW,
    Reason.MASK,
    Reason.NOT_MEASURED,
    Reason.NOT_FLOAT,
    Reason.PREQUANTIZED,
    Reason.WEIGHTS_ONLY,
}

# A later release may fuse or smooth such nodes away, and the plan still means the same.
_NO_CHOICE = (Reason.NOT_FLOAT, Reason.NO_INTEGER_FORM, Reason.NOT_FED, Reason.UNLIKE_RANGES)


class SavedPlan(NamedTuple):
    plan: Plan
    fusions: Sequence[str]
    """The kinds of fusion that made the nodes which it names."""


def structure_hash(model: ir.Model) -> str:
    """Covers the nodes, their wiring and their weights' shapes, and no weight's name or values."""

    def source(value: ir.Value | None) -> Any:
        if value is None:
            return None
        if (tensor := stored_tensor(value)) is not None:
            return tensor.shape.numpy()
        producer = value.producer()
        return value.name if producer is None else (producer.name, value.index())

    nodes = [(n.name, op_name(n), [source(x) for x in n.inputs]) for n in all_nodes(model.graph)]
    return f"xxh3:{xxhash.xxh3_64_hexdigest(json.dumps(nodes).encode())}"


def plan_text(saved: SavedPlan, precision: Precision, target: str, structure: str) -> str:
    """JSON with one node to a line, so that a change reads well in a diff."""
    version = PLAN_VERSION if saved.plan.is_dynamic else _STATIC_VERSION
    header = {"format": _FORMAT, "version": version}
    header |= {"precision": precision, "target": target, "structure": structure}
    header["fusions"] = list(saved.fusions)
    if saved.plan.is_dynamic:
        header["dynamic"] = True
    lines = [f"  {json.dumps(key)}: {json.dumps(value)}," for key, value in header.items()]
    nodes = [
        f"    {json.dumps(name)}: {json.dumps({k: v for k, v in vars(decision).items() if v})}"
        for name, decision in saved.plan.decisions.items()
    ]
    return "\n".join(["{", *lines, '  "nodes": {', ",\n".join(nodes), "  }", "}", ""])


def read_plan(file: Path, precision: Precision, target: str, structure: str) -> SavedPlan:
    content = read_json(file)
    if content.get("format") != _FORMAT or not isinstance(content.get("nodes"), dict):
        raise ConfigError(f"{file} is not a plan. Write one with --save-plan.")
    check_version(content, file, PLAN_VERSION)
    for key, wanted in (("precision", precision), ("target", target)):
        if content.get(key) != wanted:
            raise ConfigError(f"{file} is a plan for {key} {content.get(key)}, not {wanted}.")
    if content.get("structure") != structure:
        raise ConfigError(
            f"{file} was made for a model with other nodes or shapes. "
            "Write a new one with --save-plan."
        )
    fusions = content.get("fusions", _fusions_of_version_1(precision, content["nodes"]))
    if not isinstance(fusions, list) or not all(isinstance(kind, str) for kind in fusions):
        raise ConfigError(f"{file}: 'fusions' must be a list of names.")
    nodes = {name: _decision(x, name, file, precision) for name, x in content["nodes"].items()}
    if not isinstance(is_dynamic := content.get("dynamic", False), bool):
        raise ConfigError(f"{file}: 'dynamic' must be true or false.")
    plan = Plan(nodes, is_dynamic)
    if precision is Precision.INT4 or plan.is_blockwise:
        _check_blocks(plan, file, load_target(target).blocks.sizes)
    return SavedPlan(plan, fusions)


def _fusions_of_version_1(precision: Precision, nodes: Iterable[str]) -> list[str]:
    """It did not record them. Its release fused attention only over long sequences."""
    kinds = ["cell", "linear", "batch_norm"]
    if precision is Precision.INT8:
        kinds += ["gelu", "hard_swish", "output_scale", "input_scale"]
        kinds += ["attention"] * any(name.endswith("/Attention") for name in nodes)
    return kinds


def replayable(saved: Plan, fresh: Plan) -> tuple[dict[str, Decision], list[str]]:
    """The saved decisions that are still safe, and warnings about the rest."""
    choices, refused = {}, []
    for name, now in fresh.decisions.items():
        then = saved.decisions.get(name, now)
        lowers_more = then.is_lowered and not now.is_lowered
        narrows_more = then.changes_model and not now.changes_model
        # A plan may lower a filter bank, but one that stays in fp32 keeps exact weights.
        is_exact = now.reason is Reason.NORMALISATION and narrows_more and not then.is_lowered
        if is_exact or ((lowers_more or narrows_more) and now.reason in _BINDING):
            refused.append(f"{name} ({now.reason})")
            then = now
        choices[name] = then
    warnings = []
    if refused:
        nodes, shown = counted(len(refused), "node"), ", ".join(refused[:3])
        warnings.append(f"The plan lowers {nodes} that must stay in fp32: {shown}.")
    # Not an error: new weights, or --no-fuse, can change which nodes survive simplification.
    decided = (name for name, x in saved.decisions.items() if x.reason not in _NO_CHOICE)
    if unknown := [name for name in decided if name not in fresh.decisions]:
        shown, hint = ", ".join(unknown[:3]), suggestion(unknown[0], fresh.decisions)
        nodes = counted(len(unknown), "node")
        warnings.append(f"The plan names {nodes} that the model lacks: {shown}.{hint}")
    return choices, warnings


def _decision(entry: Any, node: str, file: Path, lowest: Precision) -> Decision:
    try:
        storage = entry.get("storage")
        decision = Decision(
            Precision(entry["precision"]),
            Reason(entry.get("reason", Reason.INCLUDED)),
            str(entry.get("detail", "Set in the plan.")),
            None if storage is None else Precision(storage),
            entry.get("block_size"),
        )
    except (AttributeError, KeyError, ValueError) as error:
        raise ConfigError(f"{file}: node '{node}' has a malformed entry: {error}") from error
    held = {lowest, Precision.INT8} if lowest is Precision.INT4 else {lowest}
    storages = {None, *held, Precision.FP16 if lowest.is_quantized else lowest}
    if decision.storage not in storages or (decision.is_lowered and decision.precision not in held):
        problem = f"has a precision that a plan for {lowest} cannot hold"
        raise ConfigError(f"{file}: node '{node}' {problem}.")
    # A node that a reviewer raised to float may still carry its block size.
    is_quantized = decision.stores(Precision.INT4) or decision.stores(Precision.INT8)
    return decision if is_quantized else replace(decision, block_size=None)


def _check_blocks(plan: Plan, file: Path, sizes: Sequence[int]) -> None:
    for name, decision in plan.decisions.items():
        size, where = decision.block_size, f"{file}: node '{name}' has"
        if size is not None and (type(size) is not int or size not in sizes):
            taken = ", ".join(map(str, sorted(sizes)))
            raise ConfigError(f"{where} the block size {size!r}, and the target takes {taken}.")
        if decision.storage is not None:
            raise ConfigError(f"{where} a 'storage'. With blocks, set its 'precision' alone.")
