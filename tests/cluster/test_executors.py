"""Local processes and a Dask cluster give what a serial run gives, even when workers die."""

import logging
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

import lpconvert
from lpconvert.cluster import SerialExecutor, on_dask, open_executor
from lpconvert.errors import ConfigError, ResourceError, SampleError
from lpconvert.progress import Count, JobEnded, reporting_to
from lpconvert.quant.observers import Histogram
from lpconvert.search import trials
from tests.cli.project import ROOT, WIDTH, refusal, report_of, save_network, write
from tests.cluster import work
from tests.jobs.files import job_file

dask = pytest.importorskip("dask")
distributed = pytest.importorskip("distributed")


@contextmanager
def local_cluster(workers, processes=True):
    settings = {"distributed.scheduler.allowed-failures": 1}
    with (
        dask.config.set(settings),
        distributed.LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            processes=processes,
            protocol="tcp://",
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            silence_logs=logging.CRITICAL,
        ) as cluster,
    ):
        yield cluster


@pytest.fixture(scope="module")
def cluster():
    with local_cluster(2) as cluster:
        yield cluster


@pytest.fixture(params=["jobs", "scheduler"])
def spread(request):
    """The option that spreads work. Dask's workers stay in another working directory."""
    if request.param == "jobs":
        return {"jobs": 2}
    cluster = request.getfixturevalue("cluster")
    with distributed.Client(cluster, set_as_default=False) as client:
        client.wait_for_workers(2, timeout=60)
        client.run(os.chdir, ROOT)
    return {"scheduler": cluster.scheduler_address}


def test_every_sample_counts_once_though_a_worker_dies_midway(spread):
    fuse = write("fuse", "").absolute()
    with open_executor(**spread) as executor:
        assert executor.workers == 2
        found = work.histograms(executor, work.FatalHistogram(fuse=fuse))
    assert not fuse.exists()
    assert found == work.histograms(SerialExecutor(), Histogram())
    assert found["last"][0].count == 8 * 8 * WIDTH


def test_a_large_shared_argument_arrives_whole_and_errors_keep_their_class(spread, monkeypatch):
    monkeypatch.setattr(on_dask, "_CHUNK_BYTES", 12 << 20)
    array = np.arange(4 << 20)
    with open_executor(**spread) as executor:
        indices = [len(array) - 1, 0, 2 << 20]
        assert list(executor.map(work.element, array, indices)) == indices
        with pytest.raises(SampleError, match="past the end"):
            list(executor.map(work.element, [1], [0, 1]))
        with pytest.raises(ConfigError, match="cannot send"):
            list(executor.map(work.element, lambda: 0, [0]))


@pytest.mark.parametrize("function", [lpconvert.to_bf16, lpconvert.to_int8])
def test_a_search_gives_the_same_model_as_a_serial_one(spread, function, monkeypatch):
    monkeypatch.setattr(trials, "_LEAST_SHARED_TRIALS", 2)
    options = {"calib": "calib", "dry_run": True}
    options |= {"ignore_speed": True} if function is lpconvert.to_int8 else {}
    options["min_sqnr"] = function(**options).outputs[0].sqnr_db + 0.5
    serial, parallel = function(**options), function(**options, **spread)
    assert serial.search.kept
    assert parallel.search.evaluations == serial.search.evaluations
    assert parallel.model == serial.model


def test_run_spreads_models_and_outlives_one_that_kills_its_workers(spread):
    write("fatal.py", work.FATAL_LOADER)
    for name in ("fatal", "second"):
        save_network(f"{name}.onnx", seed=len(name))
    fatal = {"path": "fatal.onnx", "loader": "fatal.py:feeds"}
    job_file("model.onnx", fatal, "second.onnx", eval="eval", output_dir="build", jobs=2)
    events = []
    with reporting_to(events.append):
        run = lpconvert.run_jobs(save_plan="plans", **spread)
    told = {(Path(x.job).name, x[:3]) for x in events if isinstance(x, Count)}
    assert {(f"{x}.onnx (fp16)", ("Measuring", 2, 3)) for x in ("model", "second")} <= told
    assert {x.outcome for x in events if isinstance(x, JobEnded)} == {"converted", "error"}
    assert Count("Converting", 2, 3) in events
    assert [job.status for job in run.jobs] == ["converted", "error", "converted"]
    assert "died" in run.jobs[1].problems[0]
    serial = report_of("fp16 second.onnx --eval eval")["model"]
    assert report_of("inspect build/second.fp16.onnx")["model"]["hash"] == serial["hash"]
    job_file("model.onnx", "second.onnx", eval="eval", output_dir="build")
    assert {job.status for job in lpconvert.run_jobs(save_plan="plans").jobs} == {"skipped"}


def test_work_that_always_kills_its_process_is_an_error():
    with open_executor(jobs=2) as executor, pytest.raises(ResourceError, match="Lower --jobs"):
        list(executor.map(work.element, [1], [-1]))


@pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
@pytest.mark.parametrize("ending", ["SIGINT", "SIGKILL"])
def test_busy_processes_end_with_their_parent(project, ending):
    script = f"""if True:
        import signal
        from lpconvert.cluster import open_executor
        from tests.cluster.work import linger
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with open_executor(jobs=2) as executor:
            list(executor.map(linger, {str(project)!r}, [0]))
    """
    with subprocess.Popen(
        [sys.executable, "-c", script], cwd=ROOT, stderr=subprocess.DEVNULL
    ) as run:
        while not (marks := list(Path().glob("*.pid"))):
            assert run.poll() is None
            time.sleep(0.05)
        worker = psutil.Process(int(marks[0].stem))
        run.send_signal(getattr(signal, ending))
        run.wait(60)
    deadline = time.monotonic() + 60
    with suppress(psutil.NoSuchProcess):
        while worker.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.05)


def test_other_versions_on_a_worker_are_refused(cluster, monkeypatch):
    monkeypatch.setattr("lpconvert.version.__version__", "99")
    message = refusal(f"fp16 --calib calib --scheduler {cluster.scheduler_address}")
    assert f"has lpconvert {lpconvert.__version__}, not 99" in message


def test_a_cluster_without_workers_and_one_that_has_gone_are_errors(monkeypatch):
    monkeypatch.setattr(on_dask, "NO_WORKER_SECONDS", 0.1)
    monkeypatch.setattr(on_dask, "CONNECT_SECONDS", 2)
    with local_cluster(0) as cluster:
        line = f"fp16 --calib calib --scheduler {cluster.scheduler_address}"
        assert "has had no workers" in refusal(line)
    assert "cannot reach a Dask scheduler" in refusal(line)


def test_losing_the_scheduler_is_an_error(monkeypatch):
    monkeypatch.setattr(on_dask, "CONNECT_SECONDS", 2)
    with (
        local_cluster(1, processes=False) as cluster,
        open_executor(scheduler=cluster.scheduler_address) as executor,
    ):
        cluster.close()
        with pytest.raises(ResourceError, match="lost the Dask scheduler"):
            list(executor.map(work.element, [1], [0]))


def test_a_scheduler_without_dask_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert "'cluster' extra" in refusal("fp16 --scheduler unused")
