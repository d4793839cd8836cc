import base64
import json
import pickle

import ml_dtypes
import numpy as np
import onnx
import pytest

from lpconvert.errors import SampleError
from lpconvert.samples import data_files
from tests.samples.sample_files import (
    TWO_INPUTS,
    assert_same,
    feeds,
    npy,
    npz,
    opened,
    pb,
    polygraphy,
    safetensors,
    write,
)

FEEDS = feeds()
XS = [feed["x"] for feed in FEEDS]
JOINED = {name: np.concatenate([feed[name] for feed in FEEDS]) for name in FEEDS[0]}
STRAYS = {
    ".DS_Store": b"\0\0\0\1Bud1",
    "._0.npz": b"\0\5\x16\7",
    "README.md": b"# Samples",
    "notes.json": '{"place": "café"}'.encode("cp1252"),
    "meta.json": b'{"source": "camera"}',
    "preview.png": b"",
    "labels.npy": npy(np.arange(12)),
    "labels/0.npy": npy(np.arange(1)),
    "__MACOSX/0.npz": b"",
}


def each(name, encode):
    return {name.format(n): encode(feed) for n, feed in enumerate(FEEDS)}


def per_input(name, encode=npy):
    return {
        name.format(n=n, key=key, slot=slot): encode(array)
        for n, feed in enumerate(FEEDS)
        for slot, (key, array) in enumerate(feed.items())
    }


TWO_INPUT_LAYOUTS = {
    "npz": each("{}.npz", npz),
    "upper case": each("Sample {}.NPZ", npz),
    "compressed": each("{}.npz", lambda feed: npz(feed, np.savez_compressed)),
    "other types": each(
        "{}.npz", lambda f: npz({"x": f["x"].astype(">f8"), "ids": np.int32(f["ids"])})
    ),
    "no batch axis": each("{}.npz", lambda feed: npz({key: x[0] for key, x in feed.items()})),
    "extra keys": each("{}.npz", lambda feed: npz({**feed, "label": 3, "note": np.array({})})),
    "subfolders": {f"part{n // 5}/{n}.npz": npz(feed) for n, feed in enumerate(FEEDS)},
    "safetensors": each("{}.safetensors", safetensors),
    "subfolder per input": per_input("{key}/{n}.npy"),
    "subfolder per sample": per_input("{n}/{key}.npy"),
    "input then number": per_input("{key}_{n}.npy"),
    "number then input": per_input("{n}-{key}.npy"),
    "onnx by position": per_input("test_data_set_{n}/input_{slot}.pb", pb)
    | each("test_data_set_{}/output_0.pb", lambda feed: pb(feed["x"])),
    "onnx by name": each("test_data_set_{}/input_0.pb", lambda feed: pb(feed["ids"], "ids"))
    | each("test_data_set_{}/input_1.pb", lambda feed: pb(feed["x"], "x")),
    "stacked file per input": {f"{key}.npy": npy(array) for key, array in JOINED.items()},
    "stacked": {"all.npz": npz(JOINED)},
    "stacked and compressed": {"all.npz": npz(JOINED, np.savez_compressed)},
    "stacked on a new axis": {"all.npz": npz({key: x[:, None] for key, x in JOINED.items()})},
    "stacked by columns": {
        "all.npz": npz({key: np.asfortranarray(x) for key, x in JOINED.items()})
    },
    "stacked safetensors": {"all.safetensors": safetensors(JOINED)},
    "uneven stacks": {
        "a.npz": npz(FEEDS[0]),
        "b.npz": npz({key: array[1:] for key, array in JOINED.items()}),
    },
    "polygraphy": {"inputs.json": polygraphy(FEEDS)},
    "polygraphy in UTF-16": {"inputs.json": polygraphy(FEEDS, "utf-16")},
    "polygraphy with a BOM": {"inputs.json": polygraphy(FEEDS, "utf-8-sig")},
    "early polygraphy without zip": {
        "inputs.json": polygraphy(FEEDS, pack=lambda x: npy(x).decode("latin-1"))
    },
    "early polygraphy": {
        "inputs.json": polygraphy(FEEDS, pack=lambda x: npz({"arr_0": x}).decode("latin-1"))
    },
}
ONE_INPUT_LAYOUTS = {
    "npy": each("{}.npy", lambda feed: npy(feed["x"])),
    "pb": each("input_{}.pb", lambda feed: pb(feed["x"])),
    "arr_0": each("{}.npz", lambda feed: npz({"arr_0": feed["x"], "arr_1": 7})),
    "npy named npz": each("{}.npz", lambda feed: npy(feed["x"])),
    "stacked npy": {"all.npy": npy(JOINED["x"])},
    "with other arrays": {"x.npy": npy(JOINED["x"]), "classes.npy": npy(JOINED["ids"])},
}


@pytest.mark.parametrize("layout", TWO_INPUT_LAYOUTS)
def test_every_layout_gives_the_same_feeds(tmp_path, layout):
    files = TWO_INPUT_LAYOUTS[layout]
    samples = opened(write(tmp_path, files | STRAYS), TWO_INPUTS)
    assert_same(samples, FEEDS)
    assert_same(pickle.loads(pickle.dumps(samples)), FEEDS)
    assert {tmp_path / name for name in files} <= set(data_files(tmp_path))
    if len(files) == 1:
        assert_same(opened(tmp_path / next(iter(files)), TWO_INPUTS), FEEDS)


@pytest.mark.parametrize("layout", ONE_INPUT_LAYOUTS)
def test_a_single_input_needs_no_name(tmp_path, layout):
    assert_same(opened(write(tmp_path, ONE_INPUT_LAYOUTS[layout] | STRAYS)), [{"x": x} for x in XS])


@pytest.mark.parametrize(("name", "files"), [("input_1", "input_{}.npy"), ("0", "{}.npy")])
def test_an_input_named_like_one_numbered_file_gets_them_all(tmp_path, name, files):
    write(tmp_path, each(files, lambda feed: npy(feed["x"])))
    assert_same(opened(tmp_path, f'float[1, 2, 3] "{name}"'), [{name: x} for x in XS])


def test_names_that_a_file_cannot_hold_and_a_shared_setting(tmp_path):
    write(tmp_path, each("in_audio_0/{}.npy", lambda feed: npy(feed["x"])) | {"sr.npy": npy(8000)})
    samples = opened(tmp_path, 'float[1, 2, 3] "/in/audio:0", int64 sr')
    assert_same(samples, [{"/in/audio:0": x, "sr": np.array(8000)} for x in XS])


@pytest.mark.parametrize("name", ["list.json", "lines.jsonl"])
def test_plain_json_is_read_across_block_boundaries(tmp_path, monkeypatch, name):
    monkeypatch.setattr("lpconvert.samples.polygraphy._BLOCK", 7)
    texts = [json.dumps({key: x.tolist() for key, x in feed.items()}) for feed in FEEDS]
    text = f"[{' , '.join(texts)}]" if name == "list.json" else "\r\n".join(texts)
    assert_same(opened(write(tmp_path, {name: text.encode()}), TWO_INPUTS), FEEDS)


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_polygraphy_counts_beside_arrays_in_any_encoding(tmp_path, encoding, mark):
    text = mark + polygraphy(FEEDS[1:]).decode()
    write(tmp_path, {"0.npz": npz(FEEDS[0]), "1.json": text.encode(encoding)})
    assert_same(opened(tmp_path, TWO_INPUTS), FEEDS)


@pytest.mark.parametrize("pack", [base64.b64encode, bytes])
def test_long_strings_are_read_across_block_boundaries(tmp_path, monkeypatch, pack):
    monkeypatch.setattr("lpconvert.samples.polygraphy._BLOCK", 7)
    quotes = np.frombuffer(b'"\\\\"' * 6, np.float32).reshape(1, 2, 3)
    content = polygraphy([{"x": quotes}] * 3, pack=lambda x: pack(npy(x)).decode("latin-1"))
    assert_same(opened(write(tmp_path, {"0.json": content})), [{"x": quotes}] * 3)


def test_a_missing_comma_is_reported_without_reading_on(tmp_path, monkeypatch):
    monkeypatch.setattr("lpconvert.samples.polygraphy._BLOCK", 64)
    monkeypatch.setattr("lpconvert.samples.polygraphy.MAX_SAMPLE_BYTES", 256)
    with pytest.raises(SampleError, match="line 2: not valid JSON"):
        opened(write(tmp_path, {"0.json": b'[{"x": 1\n"y": 2}' + b', {"x": 1}' * 100 + b"]"}))


def test_json_may_hold_infinity_for_masks(tmp_path):
    write(tmp_path, {"0.json": b'[{"x": [-Infinity, Infinity]}]'})
    assert_same(opened(tmp_path, "float[2] x"), [{"x": np.float32([-np.inf, np.inf])}])


def test_fp8_safetensors(tmp_path):
    rounded = XS[0].astype(ml_dtypes.float8_e4m3fn)
    header = json.dumps({"x": {"dtype": "F8_E4M3", "shape": [1, 2, 3], "data_offsets": [0, 6]}})
    content = len(header).to_bytes(8, "little") + header.encode() + rounded.tobytes()
    write(tmp_path, {"0.safetensors": content})
    assert_same(opened(tmp_path), [{"x": rounded.astype(np.float32)}])


def test_bfloat16_safetensors(tmp_path):
    rounded = XS[0].astype(ml_dtypes.bfloat16)
    write(tmp_path, {"0.safetensors": safetensors({"x": rounded})})
    assert_same(opened(tmp_path), [{"x": rounded.astype(np.float32)}])


def test_onnx_sequences_and_optionals(tmp_path):
    files = {
        "input_0.pb": onnx.numpy_helper.from_list([XS[0], XS[1][0]]).SerializeToString(),
        "input_1.pb": onnx.numpy_helper.from_optional(XS[2], "maybe").SerializeToString(),
    }
    feed = opened(write(tmp_path, files), "seq(float[]) many, optional(float[1, 2, 3]) maybe")[0]
    assert [x.tolist() for x in feed["many"]] == [XS[0].tolist(), XS[1][0].tolist()]
    np.testing.assert_array_equal(feed["maybe"], XS[2])


def _flip_last_value(content):
    at = content.index(XS[-1].tobytes())
    return content[:at] + b"\x55" + content[at + 1 :]


def _claiming(shape):
    return npy(np.zeros((1, 2, 3), np.float32)).replace(
        b"(1, 2, 3), }" + b" " * 20, shape.ljust(32)
    )


OBJECTS = np.array([{}], object)
BAD_FOLDERS = {
    "holds no samples": {"README.md": b""},
    "holds pickles, which are never loaded": {"0.pkl": pickle.dumps(XS[0])},
    r"0\.npy holds pickled Python objects": {"0.npy": npy(OBJECTS)},
    r"'x' in .*0\.npz holds pickled": {"0.npz": npz({"x": OBJECTS.repeat(6).reshape(1, 2, 3)})},
    r"0\.npz is a pickle": {"0.npz": pickle.dumps(0x1950A86A20F9469CFC6C, 2)},
    "pickled PyTorch tensor": {"0.json": b'[{"x": {"tensor": "", "polygraphy_class": "Tensor"}}]'},
    r"7\.npz is empty": each("{}.npz", npz) | {"7.npz": b""},
    r"0\.npz is a Git LFS pointer": {"0.npz": b"version https://git-lfs.github.com/spec/v1"},
    r"0\.npz: it may be damaged": {"0.npz": npz(FEEDS[0])[:-30]},
    r"all\.npz: .*CRC": {"all.npz": _flip_last_value(npz({"x": JOINED["x"].repeat(50, 0)}))},
    r"0\.npy: .*truncated: 4 bytes": {"0.npy": npy(XS[0])[:-4]},
    r"1\.npy: .*truncated": {"1.npy": _claiming(b"(99999999999, 2, 3), }")},
    r"0\.json, line 5: not valid JSON": {"0.json": b'[\n{\n"x":\n[1,\n]}]'},
    "duplicate key 'x'": {"0.json": b'[{"x": 1, "x": 2}]'},
    "may be damaged": {"0.npz": npz(FEEDS[0]), "1.safetensors": b"\xff" * 20},
}


@pytest.mark.parametrize("message", BAD_FOLDERS)
def test_a_bad_file_is_named_when_the_folder_is_opened(tmp_path, message):
    with pytest.raises(SampleError, match=message):
        opened(write(tmp_path, BAD_FOLDERS[message]))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["0.npy"], "holds one array, but the model's inputs are 'x', 'ids'"),
        (["x/0.npy"], "no file or subfolder for the input 'ids'"),
        (["x/0.npy", "x/1.npy", "ids/0.npy"], "2 files for the input 'x', but 1 for 'ids'"),
        (["x/0.npy", "x/1.npy", "ids/0.npy", "ids/2.npy"], r"1\.npy does not pair with .*2\.npy"),
    ],
)
def test_inputs_that_do_not_pair_up(tmp_path, files, message):
    with pytest.raises(SampleError, match=message):
        opened(write(tmp_path, dict.fromkeys(files, npy(XS[0]))), TWO_INPUTS)


def test_a_sample_is_refused_before_it_expands_past_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("lpconvert.samples.cutting.MAX_SAMPLE_BYTES", 1 << 20)
    write(tmp_path, {"0.npz": npz({"x": np.zeros(1 << 19, np.uint8)}, np.savez_compressed)})
    with pytest.raises(SampleError, match="expands to 2,097,152 bytes, past the limit"):
        opened(tmp_path, "float[n] x")
