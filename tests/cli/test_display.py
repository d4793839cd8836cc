"""What the command line prints, and where."""

import json
import os
import pkgutil
import shutil
import subprocess
import sys
import tomllib
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from lpconvert import __version__
from tests.cli.project import LPCONVERT, ROOT, cli, messages, precisions, refusal, report_of

HEAVY_MODULES = """
import sys
from lpconvert.cli import main

for line in ("--help", "--version", "quantize --help", "run --help", "completion zsh"):
    main(line.split(), standalone_mode=False)
print(sorted({"onnx", "onnx_ir", "onnxruntime", "numpy"} & sys.modules.keys()))
"""


def test_help_and_version_load_nothing_heavy():
    printed = subprocess.check_output([sys.executable, "-c", HEAVY_MODULES], text=True)
    assert f"lpconvert, version {__version__}" in printed
    assert printed.splitlines()[-1] == "[]"


def test_results_go_to_stdout_and_logs_to_stderr():
    plain, quiet = (cli(f"fp16 --calib calib {flag}") for flag in ("", "-q"))
    assert plain.stdout.startswith("PASSED")
    assert messages(plain) == quiet.output == ""
    assert "Measuring..." in plain.stderr
    assert "Measuring..." not in plain.stdout


def test_quiet_still_prints_failures():
    result = cli("fp16 --eval eval --min-sqnr 140 -q", code=1)
    assert (result.stdout, result.stderr[:8]) == ("", "Failed: ")


def test_inspect_counts_any_model():
    cli("fp16 --exclude-nodes active --exclude-nodes last")
    assert report_of("inspect model.fp16.onnx")["ops"]["MatMul"]["fp16"] == 1
    assert "Relu" in cli("inspect model.fp16.onnx").stdout
    low = cli("inspect model.fp16.onnx --low-only").stdout
    assert "MatMul" in low
    assert "Relu" not in low


def test_an_internal_error_exits_with_2_and_shows_its_trace_on_request(monkeypatch):
    monkeypatch.setattr("lpconvert.commands.convert.fuse_checked", lambda *_: 1 / 0)
    (line,) = messages(cli("fp16", code=2)).splitlines()
    assert "internal error" in line
    assert "Traceback" in cli("fp16 -v", code=2).stderr


@pytest.mark.parametrize(("said", "shown"), [((), ""), (("Wrote it.",), " Wrote it.")])
def test_an_interruption_has_its_own_code(said, shown, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt(*said)

    monkeypatch.setattr("lpconvert.commands.convert.fuse_checked", interrupt)
    assert messages(cli("fp16", code=130)) == f"Interrupted.{shown}\n"


def test_terminal_escapes_in_a_path_are_spelt_out():
    assert "\\x1b[2J" in refusal("fp16", "\x1b[2J.onnx")


def test_a_pattern_is_not_matched_against_files_on_windows(monkeypatch):
    pyproject = tomllib.loads((ROOT / "pyproject.toml").read_text())
    entry_point = pkgutil.resolve_name(pyproject["project"]["scripts"]["lpconvert"])
    Path("first.txt").touch()
    monkeypatch.setattr("click.core.os", SimpleNamespace(**vars(os) | {"name": "nt"}))
    monkeypatch.setattr(sys, "argv", ["lpconvert", "fp16", "-q", "--exclude-nodes", "*first*"])
    with pytest.raises(SystemExit, match="0"):
        entry_point()
    report = json.loads(Path("model.fp16.report.json").read_text())
    assert precisions(report) == {"first": "fp32", "last": "fp16"}


def test_progress_bars_show_on_a_terminal():
    reader, terminal = pytest.importorskip("pty").openpty()
    command, shown = [*LPCONVERT, "fp16", "--calib", "calib"], b""
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, env=environment) as run:
        os.close(terminal)
        with suppress(OSError):  # how Linux says that the other end has closed
            while block := os.read(reader, 4096):
                shown += block
        os.close(reader)
        assert run.stdout.read().startswith(b"PASSED")
    assert b"Measuring" in shown


COMPLETIONS = {
    "bash": """eval "$(lpconvert completion bash)"
        COMP_WORDS=(lpconvert quantize --weights-o) COMP_CWORD=2
        _lpconvert_completion lpconvert; echo "${COMPREPLY[@]}" """,
    "zsh": """compdef() { :; }; _describe() { echo $completions_with_descriptions; }
        eval "$(lpconvert completion zsh)"
        words=(lpconvert quantize --weights-o) CURRENT=3; _lpconvert_completion; true""",
    "fish": "lpconvert completion fish | source; complete -C 'lpconvert quantize --weights-o'",
}


@pytest.mark.parametrize("shell", COMPLETIONS)
def test_each_shell_completes_flags(shell, monkeypatch, tmp_path):
    if shutil.which(shell) is None:
        pytest.skip(f"{shell} is not installed")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("HOME", str(tmp_path))
    printed = subprocess.check_output([shell, "-c", COMPLETIONS[shell]], text=True)
    assert printed.startswith("--weights-only")
