"""Real signals, a real write limit and real rivals. Each outcome was read back with onnx."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
OLD, NEW = 0, 1


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    command = [sys.executable, "-m", "tests.model_io.writer", tmp_path_factory.mktemp("writer")]
    root = Path(__file__).parents[2]
    return json.loads(subprocess.check_output(command, cwd=root, timeout=300))


def switches_once(runs):
    seeds = [run["seed"] for run in runs]
    return len(runs) > 20 and seeds == sorted(seeds) and set(seeds) == {OLD, NEW}


def test_a_kill_at_any_step_leaves_a_whole_model_and_the_next_run_tidies_up(outcomes):
    runs = outcomes["kill"]
    assert switches_once(runs) and {run["status"] for run in runs[:-1]} == {-9}
    assert max(run["files"] for run in runs) > 2
    assert all(run["before"] == {"seed": OLD, "files": 2} for run in runs)


def test_ctrl_c_at_any_step_leaves_a_whole_model(outcomes):
    runs = outcomes["interrupt"]
    assert switches_once(runs) and {run["status"] for run in runs[:-1]} == {130}
    assert all(run["files"] == 2 for run in runs if run["seed"] == OLD)
    assert all(run["before"] == {"seed": OLD, "files": 2} for run in runs)


def test_a_full_disk_is_an_error_that_leaves_the_previous_model(outcomes):
    assert outcomes["full_disk"] == [{"status": 2, "seed": OLD, "files": 2}] * 4


def test_runs_at_once_do_not_corrupt_each_other(outcomes):
    (run,) = outcomes["three_writers"]
    assert run["statuses"] == [0, 0, 0] and run["files"] == 2
