"""A `Report` in each of its formats. Nothing here prints, writes a file or imports onnx."""

from collections.abc import Callable

from lpconvert.errors import ConfigError
from lpconvert.report.as_csv import to_csv
from lpconvert.report.as_html import to_html
from lpconvert.report.as_json import from_json, to_dict, to_json
from lpconvert.report.as_junit import to_junit
from lpconvert.report.as_markdown import to_markdown
from lpconvert.report.as_terminal import terminal
from lpconvert.report.text import markdown_text, plain
from lpconvert.results import Report

__all__ = [
    "SUFFIXES",
    "from_json",
    "markdown_text",
    "plain",
    "render",
    "terminal",
    "to_dict",
    "to_json",
]

_RENDERERS: dict[str, Callable[[Report], str]] = {
    ".json": to_json,
    ".md": to_markdown,
    ".html": to_html,
    ".csv": to_csv,
    ".xml": to_junit,
}
SUFFIXES = tuple(_RENDERERS)


def render(report: Report, suffix: str) -> str:
    """The text of a report file with this extension, to be written as UTF-8."""
    renderer = _RENDERERS.get(suffix.lower())
    if renderer is None:
        raise ConfigError(f"no report format ends in '{suffix}'. Use {', '.join(SUFFIXES)}.")
    return renderer(report)
