import gzip
import io
import json
import os
import pickle
import sys
import tracemalloc
import zipfile

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest

from lpconvert.errors import ModelError
from lpconvert.model_io import (
    ConvertedTensor,
    find_model,
    load_model,
    model_digest,
    read_chunks,
    stage_model,
)
from tests.helpers import parse, run
from tests.model_io.models import X, linear, save, scattered, weights

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs symbolic links or rlimits")
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 102400\n"


def tensor_of(path, name="w"):
    return load_model(path).model.graph.initializers[name].const_value


def edit_entry(path, key, value):
    proto = onnx.load(path, load_external_data=False)
    next(x for x in proto.graph.initializer[0].external_data if x.key == key).value = value
    path.write_bytes(proto.SerializeToString())


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        (["model.onnx", "other.onnx"], "model.onnx"),
        (["net.ONNX", "net.fp16.onnx", "net.int8.failed.onnx", "._net.onnx"], "net.ONNX"),
    ],
)
def test_finding_the_model(tmp_path, names, chosen):
    for name in names:
        (tmp_path / name).touch()
    assert find_model(tmp_path) == tmp_path / chosen


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "no .onnx file"),
        (["a.onnx", "b.onnx"], "several models: a.onnx, b.onnx"),
        (["a.fused.onnx"], "only converted models: a.fused.onnx"),
    ],
)
def test_no_single_candidate(tmp_path, names, message):
    for name in names:
        (tmp_path / name).touch()
    with pytest.raises(ModelError, match=message):
        find_model(tmp_path)


@pytest.mark.parametrize(
    ("options", "file_count"),
    [({}, 1), ({"data": "poids é.bin"}, 2), ({"data": "x", "all_tensors_to_one_file": False}, 5)],
)
def test_weights_are_found_wherever_they_are(tmp_path, options, file_count):
    path = save(scattered(), tmp_path / "mes modèles" / "m.onnx", **options)
    loaded = load_model(path)
    expected = X @ weights(0) @ weights(1) @ weights(2) @ weights(3)
    np.testing.assert_allclose(run(loaded.model, x=X)["y"], expected, atol=0.1)
    assert set(loaded.files) == set(path.parent.iterdir())
    assert len(loaded.files) == file_count and loaded.has_external_data == (file_count > 1)
    assert loaded.size == sum(file.stat().st_size for file in loaded.files)
    assert loaded.digest == model_digest(path)


def test_the_digest_covers_the_data_file(tmp_path):
    first, second = (save(linear(), tmp_path / name / "m.onnx", "w.bin") for name in "ab")
    assert model_digest(first) == model_digest(second)
    (tmp_path / "b/w.bin").write_bytes(weights(1).tobytes())
    assert model_digest(first) != model_digest(second)


@pytest.mark.parametrize("padding", range(4))
@pytest.mark.parametrize("raw", [True, False])
def test_inline_weights_are_aligned_at_any_offset(tmp_path, padding, raw):
    proto = linear()
    proto.producer_name = "x" * padding
    proto.graph.initializer[0].CopyFrom(onnx.helper.make_tensor("w", 1, (160, 160), weights(), raw))
    array = tensor_of(save(proto, tmp_path / "m.onnx")).numpy()
    assert array.flags.aligned and not array.flags.writeable
    np.testing.assert_array_equal(array, weights())


@pytest.mark.parametrize("data", [None, "w.bin"])
@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.bfloat16, bool, np.complex64])
def test_other_types_survive_a_round_trip(tmp_path, dtype, data):
    array = (np.arange(140_001) % 7).astype(dtype)
    proto = linear()
    proto.graph.initializer.append(onnx.numpy_helper.from_array(array, "odd"))
    model = load_model(save(proto, tmp_path / "m.onnx", data)).model
    with stage_model(model, tmp_path / "out.onnx", external_data=not data, protect=()) as staged:
        staged.commit()
    found = tensor_of(tmp_path / "out.onnx", "odd").numpy()
    assert found.dtype == array.dtype and found.tobytes() == array.tobytes()


@pytest.mark.parametrize("data", [None, "w.bin"])
def test_converting_never_holds_a_whole_tensor(tmp_path, monkeypatch, data):
    monkeypatch.setattr("lpconvert.model_io.tensors.CHUNK_BYTES", 1 << 16)
    large = weights(shape=(1001, 2000))
    proto = parse("g(float[1] x) => (float[1] y) { y = Identity(x) }", w=large)
    path = save(proto, tmp_path / "m.onnx", data)
    tracemalloc.start()
    try:
        value = (model := load_model(path).model).graph.initializers["w"]
        half = ConvertedTensor(value.const_value, ir.DataType.FLOAT16, lambda x: x.astype("f2"))
        value.const_value = half
        with stage_model(
            model, tmp_path / "o.onnx", external_data=bool(data), protect=()
        ) as staged:
            staged.commit()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < large.nbytes / 8
    np.testing.assert_array_equal(tensor_of(tmp_path / "o.onnx").numpy(), large.astype("f2"))
    np.testing.assert_array_equal(half.numpy(), large.astype("f2"))


def test_chunks_of_a_tensor_in_memory_are_flat_and_complete():
    array = weights(shape=(1100, 1000)).T
    chunks = list(read_chunks(ir.Tensor(array)))
    assert len(chunks) > 1
    np.testing.assert_array_equal(np.concatenate(chunks), array.reshape(-1))


@posix_only
def test_a_file_for_each_tensor_does_not_take_a_descriptor_for_each(tmp_path):
    arrays = {f"w{n}": weights(n, 256) for n in range(300)}
    proto = parse("g(float[1] x) => (float[1] y) { y = Identity(x) }", **arrays)
    model = load_model(save(proto, tmp_path / "m.onnx", "x", all_tensors_to_one_file=False)).model
    before = len(os.listdir("/dev/fd"))  # noqa: PTH208
    found = {name: value.const_value.numpy() for name, value in model.graph.initializers.items()}
    assert len(os.listdir("/dev/fd")) - before <= 64  # noqa: PTH208
    assert all(np.array_equal(found[name], arrays[name]) for name in arrays)


@posix_only
def test_the_hugging_face_cache_and_hard_links(tmp_path):
    repository = tmp_path / "models--org--name"
    path = save(linear(), repository / "snapshots/0123abc/onnx/model.onnx", "model.onnx_data")
    (repository / "blobs").mkdir()
    for blob, file in enumerate([path.with_suffix(".onnx_data"), path]):
        file.rename(repository / f"blobs/{blob}")
        file.symlink_to(f"../../../blobs/{blob}")
        os.link(repository / f"blobs/{blob}", tmp_path / f"backup{blob}")
        np.testing.assert_array_equal(tensor_of(path).numpy(), weights())


@posix_only
def test_a_link_to_a_model_finds_its_data_but_a_link_to_elsewhere_is_refused(tmp_path):
    path = save(linear(), tmp_path / "store/m.onnx", "w.bin")
    (tmp_path / "link.onnx").symlink_to(path)
    np.testing.assert_array_equal(tensor_of(tmp_path / "link.onnx").numpy(), weights())
    (tmp_path / "store/w.bin").rename(tmp_path / "private.bin")
    (tmp_path / "store/w.bin").symlink_to(tmp_path / "private.bin")
    with pytest.raises(ModelError, match="outside the model's folder"):
        load_model(path)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("location", "../w.bin", "outside the model's folder"),
        ("location", "sub\\..\\..\\w.bin", "outside the model's folder"),
        ("location", "{folder}/w.bin", "outside the model's folder"),
        ("location", "C:w.bin", "outside the model's folder"),
        ("location", "gone.bin", "'gone.bin', which is missing"),
        ("offset", "8", "w.bin is too short: it has 102,400 bytes"),
        ("offset", "-4", "no valid location"),
        ("length", "40", r"holds 40 bytes, but its shape \[160, 160\] needs 102,400"),
    ],
)
def test_bad_references_to_data(tmp_path, key, value, message):
    path = save(linear(), tmp_path / "inner/m.onnx", "w.bin")
    (tmp_path / "w.bin").write_bytes(weights().tobytes())
    edit_entry(path, key, value.format(folder=tmp_path))
    with pytest.raises(ModelError, match=message):
        load_model(path)


def test_a_data_file_that_changes_or_is_a_pointer(tmp_path):
    path = save(linear(), tmp_path / "m.onnx", "w.bin")
    tensor = tensor_of(path)
    (tmp_path / "w.bin").write_bytes(LFS_POINTER)
    with pytest.raises(ModelError, match="changed while it was being read"):
        tensor.numpy()
    with pytest.raises(ModelError, match=r"w\.bin is a Git LFS pointer"):
        load_model(path)


def _zip(name):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(name, "content")
    return buffer.getvalue()


def _with_dims(size, *dims):
    proto = parse("g(float[1] x) => (float[1] y) { y = Identity(x) }", w=weights(shape=size))
    proto.graph.initializer[0].dims[:] = dims
    return proto.SerializeToString()


def _nested(levels):
    proto = onnx.ModelProto(ir_version=8, opset_import=[{"version": 17}])
    graph = proto.graph
    for level in range(levels):
        graph.output.add(name=f"y{level}")
        node = graph.node.add(op_type="If", input=["c"], output=[f"y{level}"])
        graph = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
    graph.name = "innermost"
    proto.graph.input.add(name="c")
    return proto.SerializeToString()


NOT_MODELS = {
    "is empty": b"",
    "Git LFS pointer": LFS_POINTER,
    "PyTorch checkpoint, not": _zip("archive/data.pkl"),
    "PyTorch checkpoint, not an": pickle.dumps(0x1950A86A20F9469CFC6C, protocol=2),
    "Python pickle": pickle.dumps({"weights": [1.0]}),
    "zip archive": _zip("model.onnx"),
    "an archive": gzip.compress(b"model"),
    "NumPy data": _zip("x.npy"),
    "safetensors": (2).to_bytes(8, "little") + json.dumps({}).encode(),
    "TensorFlow Lite": b"\x1c\0\0\0TFL3" + bytes(40),
    r"\.ort format": b"\x14\0\0\0ORTM" + bytes(40),
    "GGUF": b"GGUF\x03\0\0\0",
    "web page": b"\n<!DOCTYPE html><html>",
    "not an ONNX model": b"just some text",
    "truncated: at least": linear().SerializeToString()[:5000],
    "may be truncated": linear().SerializeToString()[:-6],
    r"holds 16 bytes, but its shape \[5\] needs 20": _with_dims(4, 5),
    "holds 160,000 bytes": _with_dims(40_000, 5),
    "impossible shape": _with_dims(4, -2, -2),
    "not UTF-8": linear().SerializeToString().replace(b"MatMul", b"Mat\xff\xfel"),
    "limit of 30": _nested(31),
    "limit of 30 levels": _nested(200),
}


@pytest.mark.parametrize("message", NOT_MODELS)
def test_a_bad_file_is_named_for_what_it_is(tmp_path, message):
    (tmp_path / "m.onnx").write_bytes(NOT_MODELS[message])
    with pytest.raises(ModelError, match=rf"m\.onnx .*{message}"):
        load_model(tmp_path / "m.onnx")


def test_nesting_up_to_the_limit_loads(tmp_path):
    (tmp_path / "m.onnx").write_bytes(_nested(30))
    assert len(list(load_model(tmp_path / "m.onnx").model.graphs())) == 31


def test_a_missing_file_and_a_folder(tmp_path):
    with pytest.raises(ModelError, match="does not exist"):
        load_model(tmp_path / "m.onnx")
    with pytest.raises(ModelError, match="is a folder"):
        load_model(tmp_path)


def test_sparse_tensors_and_training_info_are_noted(tmp_path):
    proto = parse("g(float[4] x) => (float[4] y) { y = Add(x, w) }")
    proto.training_info.add()
    values = onnx.numpy_helper.from_array(np.float32([5]), "w")
    indices = onnx.numpy_helper.from_array(np.int64([2]))
    proto.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [4]))
    loaded = load_model(save(proto, tmp_path / "m.onnx"))
    assert run(loaded.model, x=np.zeros(4))["y"].tolist() == [0, 0, 5, 0]
    assert "training_info" in loaded.notes[0] and "dense" in loaded.notes[1]
    proto.graph.sparse_initializer[0].dims[:] = [1 << 40]
    with pytest.raises(ModelError, match="past the limit"):
        load_model(save(proto, tmp_path / "huge.onnx"))
