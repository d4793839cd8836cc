"""What GitHub Actions shows of a run: annotations, and the job's summary page."""

import os
from pathlib import Path

from lpconvert.errors import OutputError
from lpconvert.jobs.summary import label, problem, to_markdown
from lpconvert.report.text import plain
from lpconvert.results import RunReport

_IN_MESSAGE = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_IN_PROPERTY = _IN_MESSAGE | str.maketrans({":": "%3A", ",": "%2C"})


def annotations(run: RunReport) -> list[str]:
    """Workflow commands, each to be printed on a line of its own. None outside GitHub Actions."""
    if os.environ.get("GITHUB_ACTIONS") != "true":
        return []
    return [
        f"::error file={_property(_in_workspace(job.model))},"
        f"title={_property(f'lpconvert: {label(job)}')}"
        f"::{plain(problem(job).translate(_IN_MESSAGE))}"
        for job in run.jobs
        if job.problems
    ]


def append_summary(run: RunReport) -> None:
    """Other commands of the same step may have written to the page already."""
    if not (page := os.environ.get("GITHUB_STEP_SUMMARY")):
        return
    try:
        with Path(page).open("a", encoding="utf-8") as file:
            file.write(f"\n{to_markdown(run)}")
    except OSError as error:
        raise OutputError(f"cannot write the job summary {page}: {error.strerror}.") from error


def _property(text: str) -> str:
    return plain(text.translate(_IN_PROPERTY))


def _in_workspace(model: str) -> str:
    """GitHub finds a file by its path from the repository's root."""
    path = Path(os.path.normpath(Path(model).absolute()))
    root = Path(os.environ.get("GITHUB_WORKSPACE", "")).absolute()
    return path.relative_to(root).as_posix() if path.is_relative_to(root) else model
