"""What a report says, in words and tables that every format shares. No text here is escaped."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from lpconvert.plan import ALWAYS_COUNTED, Precision, Reason
from lpconvert.report.sources import source_lines
from lpconvert.report.text import NOTHING, decibels, file_size, number, percent
from lpconvert.results import Evidence, HowMeasured, NodeResult, OutputResult, Report
from lpconvert.wording import counted

LOW_PRECISIONS = [x.value for x in Precision if x not in (Precision.FP32, Precision.OTHER)]

_DATA = {
    "eval": "evaluation sample",
    "held-out": "held-out calibration sample",
    "calib": "calibration sample",
    "synthetic": "synthetic probe",
}
# Nodes with these reasons were never candidates, so they did not "stay" in fp32.
_NO_DECISION = {Reason.ADAPTER, Reason.NOT_FLOAT, Reason.UNCHANGED}
_SHAPES_SHOWN = 4


class Headline(NamedTuple):
    word: str
    tone: str
    """good, bad or neutral."""
    files: str


class Fact(NamedTuple):
    label: str
    lines: list[str]


@dataclass(frozen=True)
class TextTable:
    header: list[str]
    rows: list[list[str]]
    numeric: range = range(0)
    """The columns that align to the right."""


def headline(report: Report) -> Headline:
    if report.original is None:
        return Headline("MODEL", "neutral", report.model.path)
    files = f"{report.original.path} -> {report.model.path}"
    if not report.written and report.command != "compare":
        files += " (not written)"
    if report.passed is False:
        return Headline("FAILED", "bad", files)
    if not report.changed and report.command != "compare":
        return Headline("UNCHANGED", "neutral", files)
    is_lowered = any(x.storage or x.precision in LOW_PRECISIONS for x in report.nodes)
    if not is_lowered and report.command not in ("compare", "fuse"):
        return Headline("NOT LOWERED", "neutral", files)
    if report.passed is None:
        return Headline("NOT GATED", "neutral", files)
    return Headline("PASSED", "good", files)


def failures(report: Report) -> list[str]:
    return [check.detail for check in report.checks if not check.passed]


def op_table(
    ops: dict[str, dict[str, int]], total: dict[str, dict[str, int]] | None = None
) -> TextTable:
    """Lowered ops first, then float ones, each by count. The last row is the total."""

    def rank(op: str) -> tuple[int, int, int, str]:
        counts = ops[op]
        return -lowered_count(counts), -counts.get("fp32", 0), -sum(counts.values()), op

    def cells(counts: Iterable[int]) -> list[str]:
        return [f"{count:,}" if count else NOTHING for count in counts]

    every = (total or ops).values()
    sums = {x.value: sum(row.get(x, 0) for row in every) for x in Precision}
    columns = [x for x, count in sums.items() if count or x in ALWAYS_COUNTED]
    rows = [[op, *cells(ops[op].get(x, 0) for x in columns)] for op in sorted(ops, key=rank)]
    rows.append(["All nodes", *cells(sums[x] for x in columns)])
    return TextTable(["Op", *columns], rows, range(1, len(columns) + 1))


def lowered_count(counts: dict[str, int]) -> int:
    return sum(counts.get(precision, 0) for precision in LOW_PRECISIONS)


def output_table(report: Report) -> TextTable:
    """A row for each output and part, the worst first, without the metrics that none has."""
    failed = {check.output for check in report.checks if not check.passed}
    failed |= {check.part for check in report.checks if not check.passed}

    def rank(x: OutputResult) -> tuple[bool, bool, bool, float | None]:
        return x.name not in failed, not x.gated, x.sqnr_db is None, x.sqnr_db

    outputs = sorted(report.outputs, key=rank)
    rows = [_output_cells(x) for whole in outputs for x in (whole, *sorted(whole.parts, key=rank))]
    header = [key for key in (rows[0] if rows else ()) if any(x[key] != NOTHING for x in rows)]
    return TextTable(header, [[row[key] for key in header] for row in rows], range(1, len(header)))


def _output_cells(output: OutputResult) -> dict[str, str]:
    steps = output.sqnr_db_by_step or []
    ends = [steps[0], steps[-1]] if len(steps) > 1 else []
    remarks = " (spectrogram)" * output.is_spectrogram + " (not gated)" * (not output.gated)
    return {
        "Output": f"{output.name}{remarks}" or " ",
        "KL": number(output.kl),
        "SQNR": decibels(output.sqnr_db),
        "Worst sample": decibels(output.worst_sample_sqnr_db),
        "Cosine": NOTHING if output.cosine is None else f"{output.cosine:.6f}",
        "Max error": number(output.max_abs_error),
        "Top-1": percent(output.top1_agreement),
        "Equal": percent(output.equal_share),
        "Same rows": percent(output.paired_rows),
        "Lost masks": f"{output.lost_masks:,}" if output.lost_masks else NOTHING,
        "New NaN/inf": f"{output.new_non_finite:,}" if output.new_non_finite else NOTHING,
        "Wrong shape": f"{output.shape_mismatches:,}" if output.shape_mismatches else NOTHING,
        "First, last steps": ", ".join(map(decibels, ends)) or NOTHING,
    }


def continuation_table(report: Report) -> TextTable:
    rows = [
        [x.prompt, x.original, x.converted, f"{x.same_tokens} of {x.tokens}"]
        for x in report.continuations
    ]
    return TextTable(
        ["Prompt", "The original writes", "The result writes", "Same start"], rows, range(3, 4)
    )


def facts(report: Report) -> list[Fact]:
    oldest = None if report.engine else report.min_onnxruntime
    found = [
        Fact("Faster", report.hints),
        Fact("Size", [_size(report)]),
        Fact("Blocks", _blocks(report)),
        Fact("Samples", source_lines(report.sources)),
        Fact("Accuracy", _accuracy(report)),
        Fact("Budget", _budget(report)),
        Fact("Speed", _speed(report)),
        Fact("Engine", _engine(report)),
        Fact("Needs", [f"ONNX Runtime {oldest} or newer"] if oldest else []),
        Fact("Fusions", _fusions(report)),
        Fact("Search", _search(report)),
    ]
    return [fact for fact in found if fact.lines]


def tally(names: Iterable[str], most: int = 3) -> str:
    """`12 MatMul, 3 Add, 2 more`."""
    counts = Counter(names).most_common()
    parts = [f"{count:,} {name}" for name, count in counts[:most]]
    rest = sum(count for _, count in counts[most:])
    return ", ".join([*parts, f"{rest:,} more"] if rest else parts)


def _size(report: Report) -> str:
    text = file_size(report.model.size_bytes)
    if report.original is not None:
        text = f"{file_size(report.original.size_bytes)} -> {text}"
    if report.size_ratio is not None:
        text += f" ({report.size_ratio:.2f} of the original)"
    narrow = Counter(node.storage for node in report.nodes if node.storage)
    for storage, count in narrow.items():
        text += f"; {storage} weights in {counted(count, 'float node')}"
    return text


def _blocks(report: Report) -> list[str]:
    forms = Counter(
        (node.storage or node.precision, size)
        for node in report.nodes
        if node.op_type != "DequantizeLinear" and (size := (node.scales or {}).get("block_size"))
    )
    parts = [f"{counted(n, 'layer')} in {x}, blocks of {size}" for (x, size), n in forms.items()]
    return ["; ".join(parts)] if parts else []


def samples_used(how: HowMeasured) -> str:
    return counted(how.samples, _DATA.get(how.data, "sample"))


def _accuracy(report: Report) -> list[str]:
    how = report.measured
    if report.original is None:
        return []
    if how.data == "none":
        return [f"Not measured. {how.detail}".strip()]
    text = how.detail or f"Measured on {samples_used(how)}."
    lines = [text, *(_next_token(x, how) for x in report.outputs if x.kl is not None)]
    if how.emulated_sqnr_db is not None:
        real, emulated = decibels(how.gpu_sqnr_db), decibels(how.emulated_sqnr_db)
        lines.append(f"The worst output has {real} on the GPU, and {emulated} emulated on a CPU")
    return lines if how.metric is None else [*lines, f"Your metric: {how.metric:.6g}"]


def _next_token(logits: OutputResult, how: HowMeasured) -> str:
    text = f"Next token: KL {number(logits.kl)}, top-1 agreement {percent(logits.top1_agreement)}"
    if logits.perplexity is not None and how.data != "synthetic":  # that of random ids
        text += f", perplexity {logits.original_perplexity:.4g} -> {logits.perplexity:.4g}"
    text += f", over {counted(logits.tokens or 0, 'token')}"
    return (
        text if logits.step_kl is None else f"{text}; KL {number(logits.step_kl)} in single steps"
    )


def _budget(report: Report) -> list[str]:
    limits = {check.limit_name: check.limit for check in report.checks if check.limit is not None}
    if not limits:
        return []
    return [", ".join(f"{name.replace('_', '-')} {limit:g}" for name, limit in limits.items())]


def _speed(report: Report) -> list[str]:
    lines, how = [], report.measured
    if how.speedup is not None:
        text = f"{how.speedup:.2f}x the original's"
        if how.prompt_speedup is not None:
            text += f" for a token, {how.prompt_speedup:.2f}x for a prompt of {how.prompt_tokens}"
        lines.append(f"{text}, on ONNX Runtime {how.timed_on}")
    if how.cpu_nodes is not None:
        lines.append(f"{counted(len(how.cpu_nodes), 'node')} left on the CPU")
    return lines if report.engine else [*lines, *_kernels(report)]


def _engine(report: Report) -> list[str]:
    if (engine := report.engine) is None:
        return []
    sizes = (f"{name}:{'x'.join(map(str, x))}" for name, x in engine.shapes.items() if x)
    shown = list(islice(sizes, _SHAPES_SHOWN + 1))
    shown[_SHAPES_SHOWN:] = ["..."] * (len(shown) > _SHAPES_SHOWN)
    return [engine.detail, *[f"Shapes: {','.join(shown)}"] * bool(shown), *_kernels(report)]


def _kernels(report: Report) -> list[str]:
    kernels = [node.kernel for node in report.nodes if node.kernel]
    return [f"Kernels: {tally(kernels, most=4)}"] if kernels else []


def _fusions(report: Report) -> list[str]:
    groups: dict[tuple[str, str, str], list[str]] = {}
    for fusion in report.fusions:
        groups.setdefault((fusion.kind, fusion.status, fusion.reason), []).append(fusion.detail)
    return [
        f"{len(details):,} {kind} {status}".replace("_", " ")
        + ("" if status == "verified" else f": {details[0]}")
        for (kind, status, _), details in groups.items()
    ]


def _search(report: Report) -> list[str]:
    search = report.search
    if search is None:
        return []
    evaluations = counted(search.evaluations, "evaluation")
    if not search.kept:
        return [f"Changed nothing, after {evaluations}"]
    change = f"{decibels(search.sqnr_db_before)} -> {decibels(search.sqnr_db_after)}"
    if search.kl_after is not None:
        change = f"KL {number(search.kl_before)} -> {number(search.kl_after)}"
    lines = [
        f"{change} in {evaluations}, by raising "
        f"{counted(sum(len(kept.nodes) for kept in search.kept), 'node')}"
    ]
    for kept in sorted(search.kept, key=lambda kept: -(kept.kl_removed or kept.gain_db)):
        others = f" and {len(kept.nodes) - 1:,} more" if len(kept.nodes) > 1 else ""
        weights = f" with {kept.storage} weights" if kept.storage else ""
        first = "".join(kept.nodes[:1])
        gain = f"{kept.gain_db:+.1f} dB" if kept.kl_removed is None else f"{-kept.kl_removed:+.2g}"
        lines.append(f"{gain}  {first}{others} in {kept.precision}{weights}")
    return lines


def fp32_table(report: Report) -> TextTable:
    """What stayed in fp32, grouped by reason, with the group's commonest explanation."""
    groups: dict[str, list[NodeResult]] = {}
    for node in report.nodes:
        if node.precision == Precision.FP32 and node.reason not in _NO_DECISION:
            groups.setdefault(node.reason, []).append(node)
    rows = []
    for reason, nodes in sorted(groups.items(), key=lambda group: -len(group[1])):
        [(detail, _)] = Counter(node.detail for node in nodes).most_common(1)
        if reason == Reason.BUDGET and len(nodes) > 1:  # each has a gain of its own
            detail = "Kept by the search, to meet the budget."
        rows.append([reason, f"{len(nodes):,}", _op_list(nodes), detail])
    return TextTable(["Stayed in fp32", "Nodes", "Ops", "Why"], rows, range(1, 2))


def _op_list(nodes: list[NodeResult], most: int = 3) -> str:
    ops = [op for op, _ in Counter(node.op_type for node in nodes).most_common()]
    return ", ".join(ops[:most]) + (f" +{len(ops) - most}" if len(ops) > most else "")


def worst_table(report: Report) -> TextTable:
    by_name = {(x.evidence and x.evidence.original_node) or x.name: x for x in report.nodes}
    rows = []
    for name in report.worst_nodes:
        node = by_name.get(name)
        seen = (node and node.evidence) or Evidence()
        errors = [
            "overflows" if value is None and seen.overflows else decibels(value)
            for value in (seen.own_sqnr_db, seen.accumulated_sqnr_db)
        ]
        rows.append([name, node.op_type if node else NOTHING, *errors])
    return TextTable(["Adds the most error", "Op", "By itself", "Accumulated"], rows, range(2, 4))


def first_overflow(report: Report) -> str | None:
    name = report.first_overflow
    node = next((node for node in report.nodes if node.name == name), None)
    if node is None:
        return name
    text = f"{name} ({node.op_type}, {node.precision})"
    seen = node.evidence
    if seen is None or not seen.overflows:
        return text
    text += f": {counted(seen.overflows, 'value')} did not fit"
    if seen.low is None or seen.high is None:
        return text
    return f"{text}; in fp32 it reaches {number(max(seen.low, seen.high, key=abs))}"
