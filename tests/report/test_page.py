"""The HTML report, driven in a headless browser."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

from lpconvert.report import plain, render
from lpconvert.results import Evidence, NodeResult
from tests.report.examples import AWKWARD_NAMES, full_report

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(BROWSER is None, reason="Chromium is not on PATH")

FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    *("--host-resolver-rules=MAP * ~NOTFOUND", "--window-size=1280,900"),
    *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
]
BEFORE = "<script>const errors = []; onerror = (message) => errors.push(message);</script>"
DRIVER = """<script>{
  const $ = (query) => document.querySelector(query);
  const all = (query) => [...document.querySelectorAll(query)];
  const names = () => all("#rows .row").map((row) => row.children[1].textContent);
  const sortBy = (title) => all("#head button").find((x) => x.textContent === title).click();
  const set = (query, key, value, event) => {
    $(query)[key] = value;
    $(query).dispatchEvent(new Event(event));
  };
  const ink = (canvas, rgb) => {
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    const isTinted = (at) => rgb.every((x, channel) => Math.abs(data[at + channel] - x) < 12);
    return data.filter((_, at) => at %% 4 === 0 && isTinted(at)).length;
  };
  const seen = { errors };
  try { %s } catch (error) { errors.push(String(error)); }
  document.body.textContent = `RESULT${JSON.stringify(seen)}END`;
}</script>"""


def drive(report, script, folder):
    page = render(report, ".html").replace("<body>", f"<body>{BEFORE}")
    file = folder / "report.html"
    file.write_text(page.replace("</body>", f"{DRIVER % script}</body>"), "utf-8")
    command = [
        BROWSER,
        *FLAGS,
        f"--user-data-dir={folder / 'profile'}",
        "--dump-dom",
        file.as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True)
    seen = json.loads(html.unescape(re.search("RESULT(.*)END", dom.stdout)[1]))
    assert seen.pop("errors") == []
    return seen


def test_a_table_of_20000_nodes_scrolls_sorts_and_filters_with_few_rows_drawn(tmp_path):
    nodes = [NodeResult(name, "Add", "fp32", "deny", name) for name in AWKWARD_NAMES]
    for i in range(len(nodes), 20_000):
        evidence = Evidence(-1.0, i, 65504 / i, 0, 0, 5.0 if i == 12_345 else 60.0 + i % 9, 50.0)
        nodes.append(NodeResult(f"node{i}", "MatMul", "fp16", "allow", "Why.", evidence=evidence))
    script = """
        seen.top = names();
        seen.elements = document.querySelectorAll("*").length;
        $("#rows .row").click();
        seen.selection = $("#selection").textContent;
        set("#viewport", "scrollTop", 1e7, "scroll");
        seen.last = names().at(-1);
        sortBy("Own dB");
        seen.worst = names()[0];
        set("#filter", "value", "matmul NODE1999", "input");
        seen.filtered = $("#count").textContent;
        set("#filter", "value", "", "input");
        set("#precision", "value", "fp32", "change");
        seen.fp32 = names().length;
        seen.ink = [ink($("#error-plot"), [138, 92, 214]), ink($("#range-plot"), [42, 111, 219])];
        seen.fetched = performance.getEntriesByType("resource").length;
    """
    seen = drive(full_report(AWKWARD_NAMES[0], nodes=nodes), script, tmp_path)
    assert seen["top"][: len(AWKWARD_NAMES)] == [plain(name) for name in AWKWARD_NAMES]
    assert AWKWARD_NAMES[0] in seen["selection"]
    assert seen["elements"] < 1000
    assert (seen["last"], seen["worst"]) == ("node19999", "node12345")
    assert (seen["filtered"], seen["fp32"]) == ("11 of 20,000", len(AWKWARD_NAMES))
    assert min(seen["ink"]) > 500
    assert seen["fetched"] == 0


def test_a_report_without_evidence_has_a_table_and_no_plots(tmp_path):
    report = full_report(original=None, nodes=full_report().nodes[1:], worst_nodes=[])
    seen = drive(report, 'seen.names = names(); seen.plot = $("canvas");', tmp_path)
    assert seen == {"names": ["a", "b", "c"], "plot": None}
