"""The nodes as CSV, one row each, for a spreadsheet."""

import csv
import dataclasses
import io
import json
from typing import Any

from lpconvert.report.as_json import to_plain
from lpconvert.report.text import plain
from lpconvert.results import Evidence, Report

_COLUMNS = [
    *("name", "op_type", "precision", "reason", "detail", "storage", "kernel", "scales"),
    *(field.name for field in dataclasses.fields(Evidence)),
]
_FORMULA_STARTS = ("=", "+", "-", "@")


def to_csv(report: Report) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(_COLUMNS)
    for node in to_plain(report)["nodes"]:
        row = node | (node["evidence"] or {})
        writer.writerow(_cell(row.get(column)) for column in _COLUMNS)
    return text.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, dict):
        return json.dumps(value)
    if not isinstance(value, str):
        return value
    text = plain(value)
    # A spreadsheet runs such a cell as a formula, even in quotes, unless an apostrophe leads.
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
