"""The report as one page that needs no network."""

import functools
from importlib import resources
from typing import TYPE_CHECKING, Any, NamedTuple

from markupsafe import Markup

from lpconvert.plan import Precision
from lpconvert.report import summary
from lpconvert.report.as_json import to_plain
from lpconvert.report.text import decibels, exclude_flag, file_size, number, percent, plain
from lpconvert.results import Report, judged, judged_logits
from lpconvert.wording import counted

if TYPE_CHECKING:
    import jinja2

# The page's script gets each node as a list in this order, which is far smaller than an object.
_NODE_FIELDS = (
    *("name", "op_type", "precision", "reason", "detail", "storage", "kernel", "scales"),
    *("low", "high", "headroom", "overflows", "underflows", "own_sqnr_db", "accumulated_sqnr_db"),
    "original_node",
)


class _Tile(NamedTuple):
    label: str
    value: str
    note: str


def to_html(report: Report) -> str:
    present = {node.precision for node in report.nodes}
    return _template().render(
        report=report,
        headline=summary.headline(report),
        tiles=_tiles(report),
        failures=summary.failures(report),
        overflow=summary.first_overflow(report),
        facts=summary.facts(report),
        ops=summary.op_table(report.ops),
        plotted=[x.value for x in Precision if x in present and x is not Precision.OTHER],
        outputs=summary.output_table(report),
        written=summary.continuation_table(report),
        kept=summary.fp32_table(report),
        worst=summary.worst_table(report),
        flags=[exclude_flag(name) for name in report.worst_nodes],
        has_evidence=any(node.evidence for node in report.nodes),
        data=_script_data(report),
    )


@functools.cache
def _template() -> "jinja2.Template":
    import jinja2  # slow to load, and most commands write no page

    folder = resources.files(__package__) / "templates"
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        finalize=_visible,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.globals["asset"] = lambda name: Markup((folder / name).read_text("utf-8"))
    return environment.from_string((folder / "page.html").read_text("utf-8"))


def _visible(value: Any) -> Any:
    return plain(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _tiles(report: Report) -> list[_Tile]:
    size, ratio = file_size(report.model.size_bytes), report.size_ratio
    tiles = [_Tile("Size", size, "" if ratio is None else f"{ratio:.2f} of the original")]
    if report.original is not None:
        tiles.append(_accuracy_tile(report))
    lowered = sum(map(summary.lowered_count, report.ops.values()))
    floats = lowered + sum(counts.get("fp32", 0) for counts in report.ops.values())
    if floats:
        note = f"{lowered:,} of {counted(floats, 'float or quantized node')}"
        tiles.append(_Tile("In low precision", percent(lowered / floats), note))
    how = report.measured
    speeds = {"Speed" if how.prompt_speedup is None else "Speed of a token": how.speedup}
    for label, speedup in (speeds | {"Speed of a prompt": how.prompt_speedup}).items():
        if speedup is not None:
            tiles.append(_Tile(label, f"{speedup:.2f}x", f"on ONNX Runtime {how.timed_on}"))
    return tiles


def _accuracy_tile(report: Report) -> _Tile:
    note = summary.samples_used(report.measured)
    gated, results = [x for x in report.outputs if x.gated], judged(report.outputs)
    if any(x.new_non_finite or x.lost_masks or x.shape_mismatches for x in gated):
        return _Tile("Accuracy", "Broken", note)
    if logits := judged_logits(report.outputs):
        return _Tile("Next token", number(logits.kl), f"KL divergence on {note}")
    if scores := [x.sqnr_db for x in results if x.sqnr_db is not None]:
        return _Tile("Worst output", decibels(min(scores)), f"SQNR on {note}")
    if shares := [x.equal_share for x in results if x.equal_share is not None]:
        return _Tile("Worst output", percent(min(shares)), f"equal on {note}")
    return _Tile("Accuracy", "Undefined" if report.outputs else "Not measured", "")


def _script_data(report: Report) -> dict[str, Any]:
    nodes = (node | (node["evidence"] or {}) for node in to_plain(report)["nodes"])
    limits = (check.limit for check in report.checks if check.limit_name == "min_sqnr")
    return {
        "fields": _NODE_FIELDS,
        "nodes": [[_visible(node.get(key)) for key in _NODE_FIELDS] for node in nodes],
        "quantized": [x.value for x in Precision if x.is_quantized],
        "budget": next(limits, None),
        "firstOverflow": _visible(report.first_overflow),
    }
