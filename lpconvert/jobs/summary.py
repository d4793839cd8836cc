"""One summary of a run, for the terminal and as JSON, Markdown or JUnit XML."""

import json
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from lpconvert.report.text import NOTHING, decibels, markdown_text, plain
from lpconvert.results import JobResult, RunReport, Status

_HEADER = ("Result", "Model", "Precision", "Size", "SQNR", "Measured on", "Output")
_NUMERIC = ("Size", "SQNR")
_STYLES = {
    Status.CONVERTED: "green",
    Status.SKIPPED: "dim",
    Status.FAILED: "bold red",
    Status.ERROR: "bold red",
}
_COUNTED_AS = {
    Status.CONVERTED: "converted",
    Status.SKIPPED: "skipped as unchanged",
    Status.FAILED: "missed the budget",
    Status.ERROR: "stopped with an error",
}
_MOST_PROBLEMS = 3


def label(job: JobResult) -> str:
    return f"{job.model} ({job.precision})"


def problem(job: JobResult) -> str:
    """A model may have hundreds of outputs, and miss its budget on all of them."""
    left_out = len(job.problems) - _MOST_PROBLEMS
    return " ".join(job.problems[:_MOST_PROBLEMS]) + f" And {left_out} more." * (left_out > 0)


def terminal(run: RunReport) -> RenderableType:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for title in _HEADER:
        table.add_column(
            title,
            justify="right" if title in _NUMERIC else "left",
            overflow="fold",
            no_wrap=title not in ("Model", "Output"),
        )
    for job in run.jobs:
        status, *cells = _cells(job)
        table.add_row(Text(status, _STYLES[job.status]), *(Text(plain(cell)) for cell in cells))
    warnings = [
        Text.assemble(("Warning: ", "bold yellow"), plain(f"{label(job)}: {warning}"))
        for job in run.jobs
        for warning in job.warnings
    ]
    return Group(table, Text(), *warnings, Text(_totals(run), "bold"))


def to_json(run: RunReport) -> str:
    content = asdict(run)
    content["exit_code"] = run.exit_code
    for job in content["jobs"]:
        del job["trace"]
    # A number that is not finite is read back as null.
    return json.dumps(json.loads(json.dumps(content), parse_constant=_null), indent=2) + "\n"


def to_markdown(run: RunReport) -> str:
    rule = ["--:" if title in _NUMERIC else "---" for title in _HEADER]
    rows = [[x if x == NOTHING else markdown_text(x) for x in _cells(job)] for job in run.jobs]
    table = "\n".join(f"| {' | '.join(row)} |" for row in (_HEADER, rule, *rows))
    notes = [(job.status.capitalize(), job, problem(job)) for job in run.jobs if job.problems]
    notes += [("Warning", job, warning) for job in run.jobs for warning in job.warnings]
    bullets = "\n".join(
        f"- **{kind}:** {markdown_text(f'{label(job)}: {text}')}" for kind, job, text in notes
    )
    return "\n\n".join(filter(None, [f"### lpconvert: {_totals(run)}", table, bullets])) + "\n"


def to_junit(run: RunReport) -> str:
    """A skipped job passes: its output is there, and met the budget when it was made."""
    counts = Counter(job.status for job in run.jobs)
    totals = {
        "tests": len(run.jobs),
        "failures": counts[Status.FAILED],
        "errors": counts[Status.ERROR],
    }
    attributes = {"name": "lpconvert run"} | {key: str(count) for key, count in totals.items()}
    root = Element("testsuites", attributes)
    suite = SubElement(root, "testsuite", attributes)
    for job in run.jobs:
        case = SubElement(suite, "testcase", classname=plain(job.model), name=job.precision)
        if job.problems:
            tag = "error" if job.status is Status.ERROR else "failure"
            element = SubElement(case, tag, message=plain(problem(job)))
            element.text = "\n".join(map(plain, job.problems))
        lines = [f"{title}: {cell}" for title, cell in zip(_HEADER, _cells(job), strict=True)]
        SubElement(case, "system-out").text = "\n".join(map(plain, [*lines, *job.warnings]))
    indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, encoding="unicode")}\n'


RENDERERS: dict[str, Callable[[RunReport], str]] = {
    ".json": to_json,
    ".md": to_markdown,
    ".xml": to_junit,
}


def _null(_: str) -> None:
    return None


def _cells(job: JobResult) -> list[str]:
    return [
        job.status,
        job.model,
        job.precision,
        NOTHING if job.size_ratio is None else f"{job.size_ratio:.2f}",
        decibels(job.sqnr_db),
        NOTHING if job.measured_on == "none" else job.measured_on,
        job.output or NOTHING,
    ]


def _totals(run: RunReport) -> str:
    counts = Counter(job.status for job in run.jobs)
    return ", ".join(f"{counts[x]} {words}" for x, words in _COUNTED_AS.items() if counts[x])
