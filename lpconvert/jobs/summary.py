"""One summary of a run, for the terminal and as JSON, Markdown or JUnit XML."""

import json
from collections import Counter
from xml.etree.ElementTree import Element, SubElement

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from lpconvert.jobs.expand import Job
from lpconvert.report.as_json import to_plain
from lpconvert.report.as_junit import junit_text
from lpconvert.report.as_markdown import markdown_table
from lpconvert.report.summary import TextTable
from lpconvert.report.text import NOTHING, decibels, markdown_text, number, plain
from lpconvert.results import JobResult, RunReport, Status

_STYLES = {Status.CONVERTED: "green", Status.SKIPPED: "dim"}
_COUNTED_AS = {
    Status.CONVERTED: "converted",
    Status.SKIPPED: "skipped as unchanged",
    Status.FAILED: "missed the budget",
    Status.ERROR: "stopped with an error",
}
_MOST_PROBLEMS = 3


def label(job: Job | JobResult) -> str:
    return f"{job.model} ({job.precision})"


def problem(job: JobResult) -> str:
    """A model may have hundreds of outputs, and miss its budget on all of them."""
    left_out = len(job.problems) - _MOST_PROBLEMS
    return " ".join(job.problems[:_MOST_PROBLEMS]) + f" And {left_out} more." * (left_out > 0)


def terminal(run: RunReport) -> RenderableType:
    table, content = Table(box=None, pad_edge=False, header_style="bold"), _table(run)
    for index, title in enumerate(content.header):
        table.add_column(title, overflow="fold", no_wrap=title not in ("Model", "Output"))
        table.columns[index].justify = "right" if index in content.numeric else "left"
    for job, (status, *cells) in zip(run.jobs, content.rows, strict=True):
        table.add_row(
            Text(status, _STYLES.get(job.status, "bold red")), *map(Text, map(plain, cells))
        )
    warnings = [
        Text.assemble(("Warning: ", "bold yellow"), plain(f"{label(job)}: {warning}"))
        for job in run.jobs
        for warning in job.warnings
    ]
    return Group(table, Text(), *warnings, Text(_totals(run), "bold"))


def to_json(run: RunReport) -> str:
    content = to_plain(run) | {"exit_code": run.exit_code}
    for job in content["jobs"]:
        del job["trace"]
    return json.dumps(content, indent=2) + "\n"


def to_markdown(run: RunReport) -> str:
    table = markdown_table(_table(run))
    notes = [(job.status.capitalize(), job, problem(job)) for job in run.jobs if job.problems]
    notes += [("Warning", job, warning) for job in run.jobs for warning in job.warnings]
    bullets = [f"- **{kind}:** {markdown_text(f'{label(x)}: {text}')}" for kind, x, text in notes]
    blocks = [f"### lpconvert: {_totals(run)}", table, "\n".join(bullets)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def to_junit(run: RunReport) -> str:
    """A skipped job passes: its output is there, and met the budget when it was made."""
    suite = Element("testsuite", name="lpconvert run")
    content = _table(run)
    for job, row in zip(run.jobs, content.rows, strict=True):
        case = SubElement(suite, "testcase", classname=plain(job.model), name=job.precision)
        if job.problems:
            tag = "error" if job.status is Status.ERROR else "failure"
            element = SubElement(case, tag, message=plain(problem(job)))
            element.text = "\n".join(map(plain, job.problems))
        lines = [f"{title}: {cell}" for title, cell in zip(content.header, row, strict=True)]
        SubElement(case, "system-out").text = "\n".join(map(plain, [*lines, *job.warnings]))
    return junit_text("lpconvert run", suite)


RENDERERS = {".json": to_json, ".md": to_markdown, ".xml": to_junit}


def _table(run: RunReport) -> TextTable:
    has_kl = any(job.kl is not None for job in run.jobs)
    figures = ["Size", "Speed", "SQNR", *["KL"] * has_kl]
    header = ["Result", "Model", "Precision", *figures, "Measured on", "Output"]
    return TextTable(header, [_cells(job, has_kl) for job in run.jobs], range(3, 3 + len(figures)))


def _cells(job: JobResult, has_kl: bool) -> list[str]:
    return [
        job.status,
        job.model,
        job.precision,
        NOTHING if job.size_ratio is None else f"{job.size_ratio:.2f}",
        NOTHING if job.speedup is None else f"{job.speedup:.2f}x",
        decibels(job.sqnr_db),
        *[number(job.kl)] * has_kl,
        NOTHING if job.measured_on == "none" else job.measured_on,
        job.output or NOTHING,
    ]


def _totals(run: RunReport) -> str:
    counts = Counter(job.status for job in run.jobs)
    return ", ".join(f"{counts[x]} {words}" for x, words in _COUNTED_AS.items() if counts[x])
