import csv
import dataclasses
import io
import json
import math
import shlex
import subprocess
import sys
from fnmatch import fnmatchcase
from html.parser import HTMLParser
from importlib import resources
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from rich.console import Console

from lpconvert import results
from lpconvert.errors import ConfigError
from lpconvert.report import from_json, markdown_text, plain, render, terminal, to_json, to_plain
from lpconvert.report.text import exclude_flag
from lpconvert.results import HowMeasured, NodeResult, OutputResult
from lpconvert.settings.option_types import REPORT_SUFFIXES
from lpconvert.settings.options import parse_options
from tests.report.examples import AWKWARD_NAMES, counts, full_report

SCHEMA = json.loads((resources.files("lpconvert.report") / "report.schema.json").read_text())
MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])
NOT_MEASURED = HowMeasured("none", 0, "none", "cpu", "No samples were given.")


def shown(report, **options):
    console = Console(file=io.StringIO(), width=100, color_system=None)
    console.print(terminal(report, **options))
    return console.file.getvalue()


def rows(text):
    return [line.split() for line in text.splitlines()]


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)
        self.close()

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def test_json_survives_a_round_trip_and_fits_the_schema():
    report = full_report("a\x1b\ud800é")
    text = to_json(report)
    assert text.isascii()
    assert from_json(text) == report
    assert json.loads(text) == to_plain(report)
    jsonschema.Draft202012Validator.check_schema(SCHEMA)
    jsonschema.validate(json.loads(text), SCHEMA)


def test_the_schema_names_every_field():
    described = [set(x["properties"]) for x in (SCHEMA, *SCHEMA["$defs"].values())]
    records = set(filter(dataclasses.is_dataclass, vars(results).values()))
    for record in records - {results.JobResult, results.RunReport}:
        assert {field.name for field in dataclasses.fields(record)} in described


def test_a_version_1_report_still_loads_validates_and_renders():
    text = Path(__file__).with_name("version_1.report.json").read_text()
    jsonschema.validate(json.loads(text), SCHEMA)
    report = from_json(text)
    assert report.nodes[0].evidence.overflows == 3
    assert all("/layer/MatMul" in render(report, suffix) for suffix in REPORT_SUFFIXES)


def test_json_holds_only_json_values():
    output = OutputResult("y", -math.inf, np.float32("nan"), np.float32(0.5))
    config = {"calib": Path("data"), "sizes": (np.int64(1),), "scale": np.array([math.inf])}
    text = to_json(full_report(outputs=[output], config=config))
    content = json.loads(text, parse_constant=pytest.fail)
    assert list(content["outputs"][0].values())[:4] == ["y", None, None, 0.5]
    assert content["config"] == {"calib": "data", "sizes": [1], "scale": [None]}


def test_unknown_keys_are_skipped_and_a_newer_version_is_refused():
    content = to_plain(full_report())
    assert from_json(json.dumps(content | {"later": 1})) == full_report()
    with pytest.raises(ConfigError, match="Upgrade lpconvert"):
        from_json(json.dumps(content | {"schema_version": 2}))


@pytest.mark.parametrize(
    "text",
    [
        *("", "[]", "{}", '{"schema_version": 1}', '{"schema_version": "1"}'),
        json.dumps(to_plain(full_report()) | {"nodes": "many"}),
    ],
    ids=range(6),
)
def test_a_damaged_report_is_a_clear_error(text):
    with pytest.raises(ConfigError, match="not an lpconvert report"):
        from_json(text)


def test_an_unknown_extension_lists_the_known_ones():
    with pytest.raises(ConfigError, match=r"\.json, \.md, \.html, \.csv, \.xml"):
        parse_options({"report": "report.pdf"})


def test_the_package_does_not_import_onnx():
    code = "import sys, lpconvert.report; sys.exit(any(x.startswith('onnx') for x in sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_the_terminal_answers_what_went_wrong():
    text = shown(full_report())
    assert text.startswith("FAILED  /layer/MatMul.onnx -> model.fp16.onnx (not written)")
    assert ["Softmax", "2", "-", "-", "-", "-"] in rows(text)
    assert ["/layer/MatMul", "MatMul", "35.5", "dB", "33.0", "dB"] in rows(text)
    for part in (
        "2.0 MB -> 1.0 MB (0.50 of the original)",
        "1.50x",
        "1 MatMulIntegerToFloat",
        "99.9%",
        "+11.2 dB  /layer/MatMul and 1 more in fp32 with fp16 weights",
        "--exclude-nodes /layer/MatMul",
        "First at /layer/MatMul (MatMul, fp16): 3 values did not fit",
        "Softmax: The search kept it.",
    ):
        assert part in text


def test_low_only_keeps_the_lowered_rows():
    ops = [row[0] for row in rows(shown(full_report(), low_only=True))[2:5]]
    assert ops == ["Op", "MatMul", "All"]


def test_figures_from_probes_and_missing_figures_are_labelled():
    probes = HowMeasured("synthetic", 2, "emulated", "cpu", "")
    for view in (shown, lambda report: render(report, ".md"), lambda x: render(x, ".html")):
        assert "2 synthetic probes" in view(full_report(measured=probes))
        assert "Not measured. No samples" in view(full_report(measured=NOT_MEASURED, outputs=[]))


def test_a_long_op_table_is_folded_unless_verbose():
    ops = {f"Float{i}": counts(fp16=2, other=1) for i in range(12)}
    report = full_report(ops=ops | {f"Index{i}": counts(other=3) for i in range(12)})
    assert ["(12", "ops,", "no", "floats)", "-", "-", "-", "-", "36"] in rows(shown(report))
    assert "Index0" not in shown(report) and "Index0" in shown(report, verbose=True)
    assert ["All", "nodes", "-", "24", "-", "-", "48"] in rows(shown(report))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ("2", "1", "0")),
        ({"checks": []}, ("1", "1", "0")),
        ({"checks": [], "passed": None}, ("1", "0", "1")),
        ({"checks": full_report().checks[1:], "passed": True}, ("1", "0", "0")),
    ],
)
def test_junit_fails_exactly_when_the_run_does(changes, expected):
    suite = ElementTree.fromstring(render(full_report(**changes), ".xml")).find("testsuite")
    assert (suite.get("tests"), suite.get("failures"), suite.get("skipped")) == expected


def test_csv_has_a_row_for_each_node_and_keeps_numbers_as_numbers():
    first, *others = csv.DictReader(io.StringIO(render(full_report(), ".csv")))
    assert (first["name"], float(first["low"]), first["overflows"]) == ("/layer/MatMul", -1e5, "3")
    assert [row["own_sqnr_db"] for row in others] == ["", "", ""]


def test_markdown_stays_short_for_a_huge_model():
    nodes = [NodeResult(f"n{i}", "Add", "fp32", "deny", f"Why {i}.") for i in range(20_000)]
    outputs = [OutputResult(f"y{i}", 50.0) for i in range(5000)]
    assert len(render(full_report(nodes=nodes, outputs=outputs), ".md")) < 5000


@pytest.mark.parametrize("name", AWKWARD_NAMES)
def test_a_name_stays_text_in_every_format(name):
    report, visible = full_report(name), plain(name)
    texts = {suffix: render(report, suffix) for suffix in REPORT_SUFFIXES} | {"": shown(report)}
    assert all(text.replace("\n", "").isprintable() for text in texts.values())
    assert f"First at {visible} (MatMul" in texts[""]
    assert from_json(texts[".json"]).nodes[0].name == name
    cell = list(csv.reader(io.StringIO(texts[".csv"])))[1][0]
    assert cell.removeprefix("'") == visible and cell[0] not in "=+-@"
    case = ElementTree.fromstring(texts[".xml"]).find(".//testcase")
    assert case.get("name") == f"min_sqnr: {visible}"
    for suffix, to_page in ((".md", MARKDOWN.render), (".html", str)):
        page = Parsed(to_page(texts[suffix]))
        assert page.tags == Parsed(to_page(render(full_report(), suffix))).tags
        assert f"\n{visible}\nMatMul" in page.text or f"{visible}MatMul" in page.text


@given(st.text() | st.text("\\`*_[]<>|~&#!-+=.):@1a /"))
@example("1. item")
@example("_a_b_")
@example("a\\|b")
def test_markdown_text_reads_back_as_it_was(text):
    escaped, expected = markdown_text(text), plain(text).strip()
    paragraph = Parsed(MARKDOWN.render(escaped))
    assert paragraph.text.strip() == expected and set(paragraph.tags) <= {"p"}
    assert Parsed(MARKDOWN.render(f"| {escaped} |\n|---|")).text.strip() == expected


@given(st.text(min_size=1) | st.text("*?[]!'\" $`a\n", min_size=1))
def test_the_exclude_flag_matches_its_node_and_no_longer_name(name):
    flag = exclude_flag(name)
    option, pattern = shlex.split(flag)
    assert option == "--exclude-nodes" and plain(flag) == flag
    assert fnmatchcase(name, pattern) and not fnmatchcase(f"{name}x", pattern)


def test_a_conversion_that_only_fused_is_not_called_passed():
    lowered = full_report(passed=True, checks=[])
    fused = dataclasses.replace(lowered, nodes=lowered.nodes[1:2])
    assert shown(lowered).startswith("PASSED") and shown(fused).startswith("NOT LOWERED")
    assert shown(dataclasses.replace(fused, command="fuse")).startswith("PASSED")


def test_junit_names_each_part_and_skips_a_run_that_was_gated_only_in_part():
    checks = [results.Check("min_sqnr", "y", 40.0, 50.0, True, "", x) for x in ("y[0:4]", "y[4:6]")]
    root = ElementTree.fromstring(render(full_report(passed=None, checks=checks), ".xml"))
    names = [case.get("name") for case in root.iter("testcase")]
    assert names == ["min_sqnr: y[0:4]", "min_sqnr: y[4:6]", "budget"]
    assert root.find(".//skipped") is not None
