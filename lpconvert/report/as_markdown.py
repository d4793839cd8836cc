"""The report as Markdown, short enough for a pull request comment."""

import re
from collections.abc import Iterator

from lpconvert.report import summary
from lpconvert.report.summary import TextTable
from lpconvert.report.text import NOTHING, exclude_flag, markdown_text
from lpconvert.results import Report

# Forges cap a comment at about 65,000 characters.
_MOST_ROWS = 30
_TABLES = summary.output_table, summary.continuation_table, summary.fp32_table, summary.worst_table


def to_markdown(report: Report) -> str:
    return "\n\n".join(_blocks(report)) + "\n"


def _blocks(report: Report) -> Iterator[str]:
    word, _, files = summary.headline(report)
    yield f"### {word.capitalize()}: {markdown_text(files)}"
    overflow = summary.first_overflow(report)
    facts = [
        ("Missed", summary.failures(report)),
        ("First overflow", [] if overflow is None else [overflow]),
        *summary.facts(report),
        ("Warning", report.warnings),
    ]
    yield "\n".join(_bullet(label, lines) for label, lines in facts if lines)
    for table_of in _TABLES:
        if (content := table_of(report)).rows:
            yield markdown_table(content, _MOST_ROWS)
    if report.worst_nodes:
        yield "To keep them in fp32, convert with:"
        yield _code_block(" \\\n".join(map(exclude_flag, report.worst_nodes)))
    if report.ops:
        yield "<details><summary>Precision by op</summary>"
        yield markdown_table(summary.op_table(report.ops))
        yield "</details>"


def _bullet(label: str, lines: list[str]) -> str:
    shown = [markdown_text(line) for line in lines[:_MOST_ROWS]]
    if len(lines) > len(shown):
        shown.append(f"and {len(lines) - len(shown):,} more")
    return f"- **{label}:** " + "\n  - ".join(shown)


def markdown_table(content: TextTable, most: int | None = None) -> str:
    rule = ["--:" if index in content.numeric else "---" for index in range(len(content.header))]
    rows = [[x if x == NOTHING else markdown_text(x) for x in row] for row in content.rows[:most]]
    if left_out := len(content.rows) - len(rows):
        rows.append([f"and {left_out:,} more"])
    return "\n".join(f"| {' | '.join(row)} |" for row in (content.header, rule, *rows))


def _code_block(code: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}sh\n{code}\n{fence}"
