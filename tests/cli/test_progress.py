"""Off a terminal, a command says what it is doing."""

import os
import queue
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

import lpconvert
from lpconvert import display
from lpconvert.progress import (
    Count,
    JobEnded,
    Remark,
    advance,
    in_job,
    remark,
    reporting_to,
    stage,
    tell,
    track,
)
from lpconvert.runtime import Session
from tests.cli.project import LPCONVERT, cli, report_of
from tests.jobs.files import job_file

TEXTS = st.text("a[] \n\r\x1b\x85\u2028\u6a21")


def untimed(text):
    return [line.partition("] ")[2] for line in text.splitlines()]


def test_each_stage_has_one_line_however_often_it_repeats():
    sqnr = report_of("bf16 --calib calib")["outputs"][0]["sqnr_db"]
    lines = untimed(cli(f"bf16 --calib calib --json --min-sqnr {sqnr + 0.5}").stderr)
    stages = ["Loading", "Fusing", "Planning", "Searching", "Measuring", "Writing the model"]
    assert [x[:-3] for x in lines if x[:-3] in stages] == stages
    assert len(set(lines)) == len(lines)


@pytest.mark.parametrize(
    "work",
    [
        lambda: lpconvert.to_fp16(calib="calib"),
        lambda: lpconvert.to_int8(calib="calib"),
        lambda: lpconvert.calibrate_model(calib="calib"),
        lambda: lpconvert.compare_models("model.onnx", "model.onnx", eval="eval"),
    ],
)
def test_every_run_of_a_model_is_in_a_stage_and_python_prints_nothing(work, monkeypatch, capfd):
    under_way, seen = set(), []

    def listen(event):
        if isinstance(event, Count):
            (under_way.discard if event.ended else under_way.add)(event.label)

    def watched(method):
        return lambda *arguments: seen.append(set(under_way)) or method(*arguments)

    monkeypatch.setattr(Session, "run", watched(Session.run))
    with reporting_to(listen):
        work()
    assert seen and all(seen)
    assert not under_way
    assert capfd.readouterr() == ("", "")


def test_the_heartbeat_comes_while_the_work_is_blocked(monkeypatch):
    lines = queue.Queue()
    monkeypatch.setattr(display, "HEARTBEAT_SECONDS", 0.001)
    monkeypatch.setattr(display, "log", lines.put)
    expected = "Searching (1,200, best 31.5 dB) > Ranking nodes (3 of 65)"
    with display.showing_progress(quiet=False) as listener, reporting_to(listener):
        assert lines.get(timeout=60).endswith("] Working")
        advance("Searching", 1199, None)
        remark("Searching", "best 31.5 dB")
        advance("Searching", 1200, None)
        advance("Ranking nodes", 3, 65)
        assert any(lines.get(timeout=60).endswith(expected) for _ in range(10_000))


def test_each_job_has_its_own_heartbeat_until_it_ends(capsys):
    with reporting_to(lines := display.ProgressLog()):
        counted = track(iter(lambda: lines.beat() or 1, None), "Converting", 2)
        for job, done in ("a", 1), ("b", 2):
            with in_job(job):
                advance("Measuring", done, 8)
        tell(JobEnded("a", "error"))
        next(counted)
    assert untimed(capsys.readouterr().err) == [
        *("a: Measuring...", "b: Measuring...", "a: error", "Converting..."),
        *("b: Measuring (2 of 8)", "Converting (0 of 2)"),
    ]


def test_run_says_which_job_a_line_is_of():
    job_file("model.onnx", precisions=["fp16", "fused"])
    lines = untimed(cli("run").stderr)
    assert lines.index("model.onnx (fp16): converted") < lines.index(
        "model.onnx (fused): Fusing..."
    )


@given(job=TEXTS, label=TEXTS, text=TEXTS)
def test_any_text_stays_on_its_line(job, label, text, capsys):
    with reporting_to(lines := display.ProgressLog()), in_job(job), stage(label):
        remark(label, text)
        lines.beat()
    *written, _ = capsys.readouterr().err.split("\n")
    assert len(written) == 2 and all(x.startswith("[0:") and "\x1b" not in x for x in written)
    assert all(x.splitlines() == [x] for x in written)


def test_bars_show_markup_as_text(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    with display.showing_progress(quiet=False) as listener, reporting_to(listener):
        tell(Count("Searching", 7, None, job := "[/b]{x}\x07.onnx"))
        tell(Remark("Searching", "[/best]", job))
    shown = capsys.readouterr().err
    assert "[/b]{x}\\x07.onnx: Searching" in shown and "7, [/best]" in shown


def test_a_closed_stderr_changes_neither_the_work_nor_the_exit_code(project):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*LPCONVERT, "fp16", "--no-verify"], stderr=writer)
    os.close(writer)
    assert done.returncode == 0 and (project / "model.fp16.onnx").exists()
