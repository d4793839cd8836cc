"""The action and the example jobs, held to their services' schemas. tests/release runs them."""

import shutil
import subprocess
import sys

import pytest
import yaml

from tests.cli.project import ROOT

ACTION, EXAMPLES = ROOT / "action.yml", ROOT / "examples/ci"


@pytest.mark.parametrize(
    ("file", "schema"),
    [
        (ACTION, "github-actions"),
        (EXAMPLES / "github.yml", "github-workflows"),
        (EXAMPLES / "gitlab.yml", "gitlab-ci"),
    ],
)
def test_each_file_fits_its_schema(file, schema):
    check = [sys.executable, "-m", "check_jsonschema", "--builtin-schema", f"vendor.{schema}", file]
    result = subprocess.run(check, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not installed")
def test_actionlint_accepts_the_workflow_and_its_use_of_the_action(project):
    for folder in (".git", ".github/workflows", ".lpconvert"):
        (project / folder).mkdir(parents=True)
    shutil.copy(EXAMPLES / "github.yml", ".github/workflows")
    shutil.copy(ACTION, ".lpconvert")
    result = subprocess.run(["actionlint"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_no_input_is_pasted_into_a_script():
    steps = yaml.safe_load(ACTION.read_text())["runs"]["steps"]
    scripts = [step["run"] for step in steps if "run" in step]
    assert len(scripts) == 2
    assert not any("${{" in script for script in scripts)
