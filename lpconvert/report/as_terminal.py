"""The report on one screen. Every cell is a `Text`, so nothing in it is read as markup."""

from collections.abc import Iterator
from dataclasses import replace

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from lpconvert.report import summary
from lpconvert.report.summary import Fact, TextTable
from lpconvert.report.text import NOTHING, exclude_flag, plain
from lpconvert.results import Report
from lpconvert.wording import counted

_TONES = {"good": "bold green", "bad": "bold red", "neutral": "bold yellow"}
_LABEL_STYLES = {
    "Faster": "bold reverse cyan",
    "Missed": "bold red",
    "Overflow": "bold red",
    "Warning": "bold yellow",
}
# How much fits on one screen. With `verbose` nothing is left out.
_OP_ROWS, _OUTPUT_ROWS, _REASON_ROWS, _WORST_ROWS, _FACT_LINES = 14, 5, 6, 3, 4


def terminal(report: Report, *, low_only: bool = False, verbose: bool = False) -> RenderableType:
    word, tone, files = summary.headline(report)
    parts: list[RenderableType] = [Text.assemble((word, _TONES[tone]), "  ", plain(files))]
    for section in _sections(report, low_only, verbose):
        parts += [Text(), section]
    return Group(*parts)


def _sections(report: Report, low_only: bool, verbose: bool) -> Iterator[RenderableType]:
    if report.ops:
        yield _ops(report, low_only, may_fold=not verbose and report.original is not None)
    yield _facts(summary.facts(report), None if verbose else _FACT_LINES)
    if report.outputs:
        yield _table(summary.output_table(report), None if verbose else _OUTPUT_ROWS)
    if report.continuations:
        yield _table(summary.continuation_table(report))
    if (kept := summary.fp32_table(report)).rows:
        yield _reasons(kept, verbose)
    if report.worst_nodes:
        yield _worst(report, None if verbose else _WORST_ROWS)
    overflow = summary.first_overflow(report)
    problems = [
        Fact("Overflow", [] if overflow is None else [f"First at {overflow}"]),
        Fact("Missed", summary.failures(report)),
        Fact("Warning", report.warnings),
    ]
    if any(fact.lines for fact in problems):
        yield _facts(problems, None if verbose else _FACT_LINES)


def _ops(report: Report, low_only: bool, may_fold: bool) -> RenderableType:
    shown = {op: x for op, x in report.ops.items() if summary.lowered_count(x) or not low_only}
    folded = {}
    if may_fold and len(shown) > _OP_ROWS:
        folded = {op: x["other"] for op, x in shown.items() if sum(x.values()) == x["other"]}
    content = summary.op_table({op: shown[op] for op in shown if op not in folded}, report.ops)
    if folded:
        label = f"({counted(len(folded), 'op')}, no floats)"
        blanks = [NOTHING] * (len(content.header) - 2)
        content.rows.insert(-1, [label, *blanks, f"{sum(folded.values()):,}"])
    table = _table(content)
    table.rows[-1].style = "bold"
    return table


def _table(content: TextTable, most: int | None = None) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for index, title in enumerate(content.header):
        if index in content.numeric:
            table.add_column(Text(title), justify="right", no_wrap=True)
        else:
            table.add_column(Text(title), overflow="fold")
    for row in content.rows[:most]:
        table.add_row(*(Text(plain(cell), "dim" if cell == NOTHING else "") for cell in row))
    if left_out := len(content.rows) - table.row_count:
        table.add_row(Text(f"{left_out:,} more with -v", "dim"))
    return table


def _reasons(content: TextTable, verbose: bool) -> Table:
    rows = [[reason, count, f"{ops}: {why}"] for reason, count, ops, why in content.rows]
    content = replace(content, header=[*content.header[:2], "Why"], rows=rows)
    table = _table(content, None if verbose else _REASON_ROWS)
    table.columns[0].no_wrap = True
    return table


def _worst(report: Report, most: int | None) -> RenderableType:
    content = summary.worst_table(report)
    flags = " \\\n".join(f"  {exclude_flag(name)}" for name in report.worst_nodes[:most])
    return Group(
        _table(replace(content, rows=content.rows[:most])),
        Text("To keep them in fp32, convert with:", "dim"),
        Text(flags, "cyan", overflow="fold"),
    )


def _facts(facts: list[Fact], most: int | None) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True, min_width=8)
    table.add_column(overflow="fold")
    for label, lines in facts:
        shown = lines if label == "Warning" else lines[:most]
        for index, line in enumerate(shown):
            title = Text("" if index else label, _LABEL_STYLES.get(label, "bold"))
            table.add_row(title, Text(plain(line)))
        if len(shown) < len(lines):
            table.add_row("", Text(f"{len(lines) - len(shown):,} more with -v", "dim"))
    return table
