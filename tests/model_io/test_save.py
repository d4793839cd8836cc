import os
import re
import stat
import sys

import numpy as np
import onnx
import pytest

from lpconvert.errors import OutputError
from lpconvert.graph.serde import from_proto, to_proto
from lpconvert.model_io import check_destination, load_model, stage_model, write_text
from tests.helpers import run
from tests.model_io.models import X, linear, listing, save, scattered, weights

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX links and modes")


def write(model, path, external_data=True, protect=(), rename=None):
    with stage_model(model, path, external_data=external_data, protect=protect) as staged:
        staged.rename(rename or path)
        staged.commit()
    loaded = load_model(rename or path)
    assert (staged.size, staged.digest) == (loaded.size, loaded.digest)
    return loaded


def stored_weight(path):
    return onnx.numpy_helper.to_array(onnx.load(path).graph.initializer[0])


@pytest.mark.parametrize("external_data", [False, True])
def test_onnx_reads_back_what_was_written(tmp_path, external_data):
    model = from_proto(scattered())
    before = to_proto(model)
    written = write(model, tmp_path / "new/folder/m.onnx", external_data)
    assert to_proto(model) == before
    onnx.checker.check_model(written.path, full_check=True)
    read_back = from_proto(onnx.load(written.path))
    np.testing.assert_array_equal(run(read_back, x=X)["y"], run(model, x=X)["y"])
    assert len(written.files) == 1 + external_data
    if external_data:
        assert re.fullmatch(r"m\.onnx\.[0-9a-f]{16}\.data", written.files[1].name)
        assert written.path.stat().st_size < 2000
    else:
        assert onnx.load(written.path) == before


@pytest.mark.parametrize("external_data", [False, True])
def test_the_same_model_gives_the_same_bytes(tmp_path, external_data):
    first = write(from_proto(scattered()), tmp_path / "a/m.onnx", external_data)
    write(first.model, tmp_path / "b/m.onnx", external_data)
    assert listing(tmp_path / "a") == listing(tmp_path / "b")


def test_a_model_too_large_for_one_file_gets_a_data_file(tmp_path, monkeypatch):
    monkeypatch.setattr("lpconvert.model_io.save.MAX_FILE_BYTES", 100_000)
    assert write(from_proto(linear()), tmp_path / "m.onnx", external_data=False).has_external_data


def test_nothing_remains_without_a_commit(tmp_path):
    path = tmp_path / "new/folder/m.onnx"
    with stage_model(from_proto(linear()), path, external_data=True, protect=()) as staged:
        assert staged.size > weights().nbytes and not path.exists()
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("external_data", [False, True])
def test_the_previous_data_file_is_removed(tmp_path, external_data):
    (tmp_path / "m.onnx.data").write_text("not ours")
    write(from_proto(linear(0)), tmp_path / "m.onnx")
    written = write(from_proto(linear(1)), tmp_path / "m.onnx", external_data)
    assert set(tmp_path.iterdir()) == {*written.files, tmp_path / "m.onnx.data"}


def test_a_copy_of_the_previous_output_keeps_its_data(tmp_path):
    write(from_proto(linear(0)), tmp_path / "m.onnx").path.rename(tmp_path / "best.onnx")
    write(from_proto(linear(1)), tmp_path / "m.onnx")
    np.testing.assert_array_equal(stored_weight(tmp_path / "best.onnx"), weights(0))


def test_a_failed_model_leaves_the_previous_output_alone(tmp_path):
    write(from_proto(linear(0)), tmp_path / "m.onnx")
    before = listing(tmp_path)
    failed = write(from_proto(linear(1)), tmp_path / "m.onnx", rename=tmp_path / "m.failed.onnx")
    assert failed.files[1].name.startswith("m.failed.onnx.")
    assert before.items() <= listing(tmp_path).items() and len(listing(tmp_path)) == 4
    np.testing.assert_array_equal(stored_weight(failed.path), weights(1))


@pytest.mark.parametrize("seed", [0, 1])
def test_data_that_the_input_shares_with_the_previous_output_stays(tmp_path, seed):
    write(from_proto(linear(0)), tmp_path / "m.onnx").path.rename(tmp_path / "input")
    source = load_model(tmp_path / "input")
    write(from_proto(linear(seed)), tmp_path / "m.onnx", protect=source.files)
    np.testing.assert_array_equal(source.model.graph.initializers["w"].const_value, weights(0))
    np.testing.assert_array_equal(stored_weight(tmp_path / "m.onnx"), weights(seed))


@posix_only
@pytest.mark.parametrize("name", ["m.onnx", "w.bin", "soft", "hard", "folder/../m.onnx"])
def test_an_input_is_never_replaced(tmp_path, name):
    source = load_model(save(linear(), tmp_path / "m.onnx", "w.bin"))
    (tmp_path / "folder").mkdir()
    (tmp_path / "soft").symlink_to(source.path)
    os.link(source.path, tmp_path / "hard")
    before = listing(tmp_path)
    with pytest.raises(OutputError, match="it is an input"):
        write(source.model, tmp_path / name, protect=source.files)
    with pytest.raises(OutputError, match="it is an input"):
        write(source.model, tmp_path / "out.onnx", protect=source.files, rename=tmp_path / name)
    assert listing(tmp_path) == before


@posix_only
def test_a_folder_that_does_not_exist_yet_cannot_lead_back_to_the_input(tmp_path):
    source = load_model(save(linear(), tmp_path / "m.onnx"))
    with pytest.raises(OutputError, match="it is an input"):
        check_destination(tmp_path / "new/../m.onnx", source.files)


@posix_only
def test_destinations_that_cannot_work_fail_early(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    os.mkfifo(tmp_path / "pipe")
    cases = {".": "is a folder", "file/m.onnx": "not a folder", "pipe": "not a regular file"}
    for name, message in cases.items():
        with pytest.raises(OutputError, match=message):
            check_destination(tmp_path / name, ())
    monkeypatch.setattr(os, "access", lambda *_: False)  # no mode keeps the superuser out
    with pytest.raises(OutputError, match="read-only"):
        check_destination(tmp_path / "m.onnx", ())


@posix_only
def test_files_get_ordinary_permissions(tmp_path):
    previous = os.umask(0o027)
    try:
        write(from_proto(linear()), tmp_path / "m.onnx")
        write_text(tmp_path / "report.md", "")
    finally:
        os.umask(previous)
    assert [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()] == [0o640] * 3


def test_text_is_replaced_as_utf8(tmp_path):
    for text in ("old", "tête\n"):
        write_text(tmp_path / "reports/r.md", text)
    assert listing(tmp_path / "reports") == {"r.md": "tête\n".encode()}
    with pytest.raises(OutputError, match="is a folder"):
        write_text(tmp_path / "reports", "")


def test_writing_past_the_cache_limit_keeps_every_byte(tmp_path, monkeypatch):
    write(from_proto(scattered()), tmp_path / "a/m.onnx")
    monkeypatch.setattr("lpconvert.model_io.atomic._CACHED_BYTES", 150_000)
    write(from_proto(scattered()), tmp_path / "b/m.onnx")
    assert listing(tmp_path / "a") == listing(tmp_path / "b")
