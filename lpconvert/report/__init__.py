"""A `Report` in each of its formats. Nothing here prints, writes a file or imports onnx."""

from collections.abc import Callable

from lpconvert.report.as_csv import to_csv
from lpconvert.report.as_html import to_html
from lpconvert.report.as_json import from_json, to_json, to_plain
from lpconvert.report.as_junit import to_junit
from lpconvert.report.as_markdown import to_markdown
from lpconvert.report.as_terminal import terminal
from lpconvert.report.text import markdown_text, plain
from lpconvert.results import Report

__all__ = ["from_json", "markdown_text", "plain", "render", "terminal", "to_json", "to_plain"]

_RENDERERS: dict[str, Callable[[Report], str]] = {
    ".json": to_json,
    ".md": to_markdown,
    ".html": to_html,
    ".csv": to_csv,
    ".xml": to_junit,
}


def render(report: Report, suffix: str) -> str:
    """The text of a report file with this extension, to be written as UTF-8."""
    return _RENDERERS[suffix.lower()](report)
