"""The package as users install it, outside the checkout: from a wheel, a git URL and the action.

Dependencies are borrowed from the running environment, which saves fetching gigabytes.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml

from tests.cli.project import ROOT, enter_project, write

pytestmark = [pytest.mark.download, pytest.mark.skipif(os.name != "posix", reason="needs bash")]

JOBS = """
defaults: {output_dir: build, calib: calib, report: "build/{name}.{precision}.html"}
models: [{path: model.onnx, precisions: [fp16, int8]}]
"""


def call(*command, **environment):
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def borrow_dependencies(venv):
    """A .pth file's folder is not searched for further .pth files, so the checkout stays hidden."""
    (site,) = Path(venv).glob("lib/*/site-packages")
    write(site / "borrowed.pth", sysconfig.get_path("purelib"))
    origin = call(f"{venv}/bin/python", "-c", "import lpconvert; print(lpconvert.__file__)")
    assert Path(origin.strip()).is_relative_to(site.resolve())


def check_outputs():
    for precision in ("fp16", "int8"):
        assert json.loads(Path(f"build/model.{precision}.report.json").read_text())["passed"]
        assert "<style" in Path(f"build/model.{precision}.html").read_text()


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository with the checkout's files as they are now, committed or not."""
    copy = tmp_path_factory.mktemp("source")
    listed = call("git", "-C", ROOT, "ls-files", "-z", "-co", "--exclude-standard").split("\0")
    for name in filter(lambda name: (ROOT / name).is_file(), listed):
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy / name)
    git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in ("init", "add .", "commit --no-gpg-sign --message=Snapshot"):
        call(*git, *arguments.split())
    return copy


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    enter_project(tmp_path, monkeypatch)
    write("lpconvert.yaml", JOBS)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    return tmp_path


def test_a_wheel_built_from_the_source_distribution(source):
    call(sys.executable, "-m", "build", "--outdir", "dist", source)
    call(sys.executable, "-m", "venv", "venv")
    call("venv/bin/pip", "install", "--no-deps", *Path("dist").glob("*.whl"))
    borrow_dependencies("venv")
    call("venv/bin/lpconvert", "run")
    check_outputs()


def without_dependencies(script):
    """PIP_NO_DEPS would also reach the pip that fetches the build's own requirements."""
    return re.sub(r'(pip"? install)', r"\1 --no-deps", script)


def test_the_gitlab_job_which_installs_from_a_git_url(source):
    (job,) = yaml.safe_load((ROOT / "examples/ci/gitlab.yml").read_text()).values()
    *install, convert = job["script"]
    call("sh", "-ec", without_dependencies("\n".join(install)), LPCONVERT_URL=source.as_uri())
    borrow_dependencies(".venv")
    call("sh", "-ec", convert)
    check_outputs()
    assert ElementTree.parse(job["artifacts"]["reports"]["junit"]).getroot().get("tests") == "2"


def test_the_action(source, project):
    action = yaml.safe_load((ROOT / "action.yml").read_text())
    odd_name = '-it\'s $(odd) "jobs".yaml'
    Path("lpconvert.yaml").rename(odd_name)
    given = {"file": odd_name, "extras": "images", "force": "true", "report": "build/all runs.json"}
    inputs = {name: spec["default"] for name, spec in action["inputs"].items()} | given
    context = {f"${{{{ inputs.{name} }}}}": value for name, value in inputs.items()}
    context["${{ steps.python.outputs.python-path }}"] = sys.executable
    runner = {"GITHUB_ACTION_PATH": str(source), "RUNNER_TEMP": str(project / "temp")}
    runner |= {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": "summary.md"}

    def run(step):
        environment = {name: context[value] for name, value in step["env"].items()}
        script = without_dependencies(step["run"])
        call("bash", "-eo", "pipefail", "-c", script, **runner, **environment)

    _, install, convert = action["runs"]["steps"]
    run(install)
    borrow_dependencies("temp/lpconvert")
    run(convert)
    check_outputs()
    assert json.loads(Path(given["report"]).read_text())["exit_code"] == 0
    assert "2 converted" in Path("summary.md").read_text()
