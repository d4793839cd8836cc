"""Exhausted memory and a full temporary folder are named, and never blamed on the model."""

import errno
import itertools
import os
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
from google.protobuf.message import DecodeError

import lpconvert
from lpconvert import engines
from lpconvert.errors import BuildError, ModelError, ResourceError, RunError, describe_error
from lpconvert.model_io.atomic import PendingFile
from lpconvert.runtime import Runtime, Session
from tests.cli.project import WIDTH, cli, feeds, refusal, save, snapshot
from tests.helpers import parse

NO_BUFFER = "Failed to allocate memory for requested buffer of size {}"


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        OSError(errno.ENOMEM, "Not enough space"),
        RuntimeError("Exception during initialization: std::bad_alloc"),
        RuntimeError(NO_BUFFER.format(1 << 33)),
        RuntimeError("CUDA failure 2: out of memory ; GPU=0"),
        RuntimeError("CUBLAS failure 3: CUBLAS_STATUS_ALLOC_FAILED"),
        RuntimeError("can't start new thread"),
        RuntimeError("pthread_create failed, error code: 11"),
        DecodeError("Error parsing message: Arena alloc failed"),
        ImportError("tokenizers.abi3.so: failed to map segment from shared object"),
    ],
)
def test_each_librarys_way_to_run_out_of_memory_is_named(error):
    wrapped = ModelError("not valid ONNX")
    wrapped.__cause__ = error
    assert describe_error(error).startswith("out of memory")
    assert describe_error(wrapped) == describe_error(error)


def test_a_name_or_a_broken_shape_is_not_taken_for_a_lack_of_memory():
    assert "does not exist" in refusal("fp16", "out of memory.onnx")
    model = parse("g (float[1] x, int64[1] size) => (float[n] y) { y = Expand(x, size) }")
    with pytest.raises(RunError, match="Expand"):
        Runtime().open(ir.from_proto(model)).run({"x": [1.0], "size": np.array([1 << 55])})


@pytest.mark.parametrize(
    ("command", "place"), [("fp16", "load"), ("quantize", "run"), ("compare", "load")]
)
def test_memory_that_runs_out_in_any_load_or_run_changes_no_result(command, place, monkeypatch):
    text = f"""g (float[n, {WIDTH}] x) => (float[n, {WIDTH}] y) {{
        product = MatMul(x, w) sum = Add(product, b) scaled = Mul(sum, b) y = Relu(scaled) }}"""
    weights = np.random.default_rng(0).normal(size=(WIDTH + 1, WIDTH))
    save(parse(text, w=weights[1:], b=weights[0]), "model.onnx")
    few, once = {"calib": feeds(1), "dry_run": True}, {"eval": feeds(1)}
    work = {
        "fp16": lambda: lpconvert.to_fp16("model.onnx", **few),
        "quantize": lambda: lpconvert.to_int8("model.onnx", min_sqnr=20, **few),
        "compare": lambda: lpconvert.compare_models("model.onnx", "model.onnx", **once),
    }[command]
    expected = work()
    owner, name = (onnxruntime, "InferenceSession") if place == "load" else (Session, "_results")
    real, stopped = getattr(owner, name), 0
    for failing in itertools.count():
        calls = itertools.count()

        def starved(*arguments, calls=calls, failing=failing, **options):
            if next(calls) == failing:
                raise RuntimeError(NO_BUFFER.format(1 << 33))
            return real(*arguments, **options)

        monkeypatch.setattr(owner, name, starved)
        try:
            report = work()
        except ResourceError as error:
            assert str(error).startswith("out of memory for a tensor of 8,589,934,592 bytes")
            stopped += 1
            continue
        if next(calls) <= failing:
            break
        assert (report.model, report.checks) == (expected.model, expected.checks)
        assert "evidence is incomplete: out of memory" in report.warnings[-1]
    assert stopped


def test_python_gets_an_error_of_lpconverts_own(monkeypatch):
    monkeypatch.setattr("lpconvert.commands.convert.fuse_checked", lambda *_: np.empty(1 << 55))
    with pytest.raises(lpconvert.LpconvertError, match="out of memory"):
        lpconvert.to_fp16()


@contextmanager
def file_size_limit(size):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    "work",
    [
        lambda: lpconvert.to_fp16(dry_run=True),
        lambda: lpconvert.to_fp16(calib=feeds()),
        lambda: lpconvert.to_fp16(calib="stack.npz"),
        lambda: Runtime().optimised_graph(ir.load("model.onnx")),
        lambda: engines.build_model(ir.load("model.onnx"), {}),
    ],
)
def test_every_writer_names_the_temporary_folder(work):
    np.savez_compressed("stack.npz", x=np.stack([feed["x"] for feed in feeds()]))
    before = snapshot()
    with pytest.raises(ResourceError) as raised, file_size_limit(10_000):
        work()
    assert str(raised.value).startswith(f"the temporary folder {tempfile.gettempdir()} ")
    assert snapshot() == before


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EDQUOT])
def test_a_full_output_folder_is_not_a_full_temporary_one(number, monkeypatch):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(PendingFile, "write", refuse)
    assert "cannot write model.fp16.onnx" in (message := refusal("fp16"))
    assert "Free some" in message and "TMPDIR" not in message
    assert f"{tempfile.gettempdir()} is full" in refusal("fp16 --dry-run")


def test_having_no_temporary_folder_is_named(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", None)
    with file_size_limit(0):
        message = cli("fp16 --dry-run", code=2).stderr
    assert "every temporary folder is full" in message


@pytest.mark.parametrize(
    ("status", "stdout", "stderr", "expected"),
    [
        (-9, "", "", ResourceError),
        (-6, "", "terminate called\n  what():  std::bad_alloc\n", ResourceError),
        (1, "", "Traceback\nMemoryError\n", ResourceError),
        (0, '{"error": "Error Code 2: OutOfMemory"}', "", ResourceError),
        (-11, "", "", BuildError),
    ],
)
def test_a_builder_without_memory_refuses_no_model(status, stdout, stderr, expected, monkeypatch):
    ended = subprocess.CompletedProcess([], status, stdout, stderr)
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: ended)
    with pytest.raises(expected, match="out of memory" if expected is ResourceError else "crashed"):
        engines.build_engine(Path("model.onnx"), {})
