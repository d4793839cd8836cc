"""ONNX Runtime as people have it installed: twice, half removed, too old or not at all."""

import re
import shlex
import sys
import tomllib
from importlib import metadata

import onnxruntime
import pytest

import lpconvert
from lpconvert import installation, runtime
from lpconvert.version import versions
from tests.cli.project import ROOT, cli, enter_project, refusal, report_of, write

DEPENDENCIES = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
OLD_PACKAGE = '__version__ = "1.19.2"\ndef disable_telemetry_events(): pass\n'


@pytest.fixture(autouse=True)
def site(tmp_path, monkeypatch):
    enter_project(tmp_path, monkeypatch)
    (tmp_path / "site").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "site")
    runtime.library.ort.cache_clear()
    yield tmp_path / "site"
    runtime.library.ort.cache_clear()


def record(site, name, version, folder="onnxruntime"):
    info = site / f"{name.replace('-', '_')}-{version}.dist-info"
    write(info / "METADATA", f"Name: {name}\nVersion: {version}\n")
    write(info / "RECORD", f"{folder}/__init__.py,,\r\n")


def import_only_from(site, monkeypatch):
    lpconvert.to_fp16(dry_run=True)  # imports the rest
    runtime.library.ort.cache_clear()
    monkeypatch.delitem(sys.modules, "onnxruntime")
    monkeypatch.setattr(sys, "path", [str(site)])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)


@pytest.mark.parametrize("other", ["onnxruntime", "onnxruntime-openvino", "onnxruntime-directml"])
def test_two_builds_draw_a_warning_and_the_report_names_the_one_that_runs(site, other):
    record(site, other, "1.22.1")
    record(site, "onnxruntime-gpu", "1.24.0")
    report = report_of("fp16 --eval eval")
    (warning,) = report["warnings"]
    assert f"`pip uninstall -y {' '.join(installation.runtime_builds())}`" in warning
    assert f"`pip install {other}==1.22.1`" in warning and "onnxruntime-gpu==1.24.0" in warning
    assert f"runs is {onnxruntime.package_name} {onnxruntime.__version__}." in warning
    assert report["passed"] and report["versions"]["onnxruntime"] == onnxruntime.__version__
    assert warning in cli("calibrate --calib calib").stdout


def test_add_ons_and_builds_in_other_folders_overwrite_nothing(site):
    record(site, "onnxruntime", "1.22.1")
    record(site, "onnxruntime-genai", "0.9.0", "onnxruntime_genai")
    assert report_of("fp16 --eval eval")["warnings"] == []


@pytest.mark.parametrize("leaves_folder", [True, False])
def test_a_half_removed_build_gets_its_repair(site, monkeypatch, leaves_folder):
    record(site, "onnxruntime", "1.22.1")
    if leaves_folder:
        (site / "onnxruntime/capi").mkdir(parents=True)
    import_only_from(site, monkeypatch)
    repair = "`pip uninstall -y onnxruntime`, then `pip install onnxruntime==1.22.1`."
    assert repair in refusal("fp16 --eval eval")
    assert "onnxruntime" not in report_of("inspect")["versions"]


def test_no_runtime_and_too_old_a_one(site, monkeypatch):
    import_only_from(site, monkeypatch)
    assert "not installed. Run: pip install onnxruntime" in refusal("fp16")
    write(site / "onnxruntime/__init__.py", OLD_PACKAGE)
    monkeypatch.syspath_prepend(site)
    assert versions()["onnxruntime"] == "1.19.2"
    assert "1.22 or newer, and onnxruntime 1.19.2 is installed" in refusal("fp16")


def test_a_build_without_cuda_is_not_to_be_overwritten(monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    assert "uninstall it and then run pip install" in refusal("fp16 --provider cuda")


def test_the_real_installation_is_seen():
    ((name, version),) = installation.runtime_builds().items()
    assert metadata.version(name) == version == versions()["onnxruntime"]


def test_the_manual_and_the_check_keep_to_the_declared_dependencies():
    runtimes = [x for x in DEPENDENCIES if x.startswith("onnxruntime")]
    assert {re.findall(r">=1\.(\d+)", x)[0] for x in runtimes} == {str(installation.OLDEST_RUNTIME)}
    page = (ROOT / "docs/getting-started.md").read_text().replace("\\\n", "")
    (line,) = re.findall(r"^pip install ('.*)", page, re.MULTILINE)
    assert shlex.split(line) == [x for x in DEPENDENCIES if x not in runtimes]
