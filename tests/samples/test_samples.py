import gc
import pickle
import tempfile
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from lpconvert.errors import ConfigError, SampleError
from lpconvert.samples import Loader
from tests.samples.sample_files import TWO_INPUTS, assert_same, feeds, npz, opened, write


def counting(*shape):
    return np.arange(np.prod(shape, dtype=int), dtype=np.float32).reshape(shape)


@pytest.mark.parametrize(
    ("declared", "stored", "batch_size", "shapes"),
    [
        ("n, 3", (5, 3), None, [(5, 3)]),
        ("n, 3", (5, 3), 2, [(2, 3), (2, 3), (1, 3)]),
        ("1, 3", (2, 3), None, [(1, 3)] * 2),
        ("2, 3", (4, 3), None, [(2, 3)] * 2),
        ("n, 3", (2, 4, 3), None, [(4, 3)] * 2),
        ("1, points, 3", (2, 4, 3), None, [(1, 4, 3)] * 2),
        ("n, 3", (3,), None, [(1, 3)]),
        ("time, batch, 3", (5, 3), None, [(5, 1, 3)]),
        ("time, 1, 3", (5, 3), None, [(5, 1, 3)]),
        ("n, 1, 4, 4", (3, 4, 4), None, [(3, 1, 4, 4)]),
        ("n, 1, 4, 4", (3, 4, 4), 2, [(2, 1, 4, 4), (1, 1, 4, 4)]),
        ("n, 0", (2, 0), None, [(2, 0)]),
        ("1", (), None, [(1,)]),
        ("", (3, 2), 2, [(2, 2), (1, 2)]),
    ],
)
def test_how_an_array_becomes_samples(declared, stored, batch_size, shapes):
    array = counting(*stored)
    found = [x["x"] for x in opened([{"x": array}], f"float[{declared}] x", batch_size=batch_size)]
    assert [x.shape for x in found] == shapes
    assert np.concatenate(found, axis=None).tolist() == array.reshape(-1).tolist()


def test_a_batch_axis_need_not_come_first_and_unstacked_inputs_are_shared():
    feed = {"x": counting(5, 2, 3), "rate": 8000}
    samples = opened([feed], "float[time, batch, 3] x, int64 rate", batch_size=1)
    assert_same(samples, [{"x": feed["x"][:, [n]], "rate": np.array(8000)} for n in range(2)])
    assert samples.label(1) == "samples[0][1]"


@pytest.mark.parametrize("batch", ["n", "2"])
def test_single_rows_are_gathered_into_batches(batch):
    rows = [{"x": row, "rate": 8000} for row in counting(4, 3)]
    samples = opened(rows, f"float[{batch}, 3] x, int64 rate", batch_size=2)
    assert_same(samples, [{"x": x, "rate": np.array(8000)} for x in counting(2, 2, 3)])


@pytest.mark.parametrize(
    ("inputs", "feed", "message"),
    [
        ("float[n, 3] x", {"x": counting(1, 4)}, r"float32\[n, 3\], but found float32\[1, 4\]"),
        ("float[1, 3, 8, 8] x", {"x": counting(8, 8, 3)}, "channels seem to be on another axis"),
        ("float[2, 3] x", {"x": counting(5, 3)}, "multiple of 2 rows"),
        ("float[3] x", {"x": counting(0, 3)}, "holds no samples"),
        ("float[2] image", {"Image": [1, 2]}, "no array for the input 'image'.*mean 'Image'"),
        ("float[2] x", ([1, 2], [3, 4]), "Name the arrays"),
        ("float[2] x, float[2] z", ([1, 2], [3, 4]), "Name the arrays"),
        ("float[1] x, float[1] z", {"x": counting(3), "z": counting(2)}, "'z'.*same number"),
        ("float[1] x, float[n] z", {"x": counting(3), "z": counting(3)}, "one batch or many"),
        ("float[2] x", {"x": [0, np.nan]}, r"input 'x' .* NaN at \[1\]"),
        ("float[1] x", {"x": [1e300]}, r"1e\+300 at \[0\], which float32 cannot hold"),
        ("float16[1] x", {"x": [1e5]}, "float16 cannot hold"),
        ("float[1] x", {"x": [2**24 + 1]}, "float32 cannot hold"),
        ("int64[1] x", {"x": [1.5]}, "1.5 at .*int64 cannot hold"),
        ("uint8[1] x", {"x": [-1]}, "uint8 cannot hold"),
        ("bool[1] x", {"x": [2]}, "bool cannot hold"),
        ("float[1] x", {"x": ["1"]}, r"found string\[1\]"),
        ("float[1] x", {"x": [1j]}, "found complex128"),
        ("string[1] x", {"x": [1]}, "found int64"),
        ("float[2, 2] x", {"x": [[1], [2, 3]]}, "'x' is not an array"),
        ("seq(float[2]) x", {"x": [counting(3)]}, r"the element float32\[3\]"),
        ("float[1] x", "0.npz", "not a dict"),
    ],
)
def test_what_does_not_fit_is_explained(inputs, feed, message):
    with pytest.raises(SampleError, match=rf"samples\[0\].*{message}"):
        opened([feed], inputs)


def test_batch_sizes_that_cannot_work():
    with pytest.raises(ConfigError, match="--batch-size 2 does not fit the input 'x'"):
        opened(feeds(), batch_size=2)
    with pytest.raises(SampleError, match="multiple of 5"):
        opened(feeds(), "float[5, 2, 3] x", batch_size=5)
    with pytest.raises(SampleError, match=r"samples\[1\] cannot share a batch"):
        opened([{"x": counting(3)}, {"x": counting(4)}], "float[n, length] x", batch_size=2)


INTEGER_TYPES = st.sampled_from(["int8", "uint8", "int32", "int64", "uint64", "bool"])


@given(arrays.arrays(INTEGER_TYPES | st.sampled_from(["float32", "float64"]), 2), INTEGER_TYPES)
def test_integer_inputs_get_exactly_the_stored_values_or_an_error(array, name):
    low, high = (0, 1) if name == "bool" else (np.iinfo(name).min, np.iinfo(name).max)
    if all(low <= x <= high and x == int(x) for x in array.tolist()):
        found = opened([array], f"{name}[2] x")[0]["x"]
        assert found.dtype == name and found.tolist() == array.tolist()
    else:
        with pytest.raises(SampleError):
            opened([array], f"{name}[2] x")


def test_strings_sequences_optionals_and_infinite_masks():
    inputs = "string[2] s, seq(float[n]) q, optional(float[1]) o, float16[1] mask"
    feed = opened([{"s": ["é", "b"], "q": [[1], [2, 3]], "o": None, "mask": [-np.inf]}], inputs)[0]
    assert feed["s"].dtype == object and feed["s"].tolist() == ["é", "b"]
    assert [x.tolist() for x in feed["q"]] == [[1], [2, 3]] and "o" not in feed
    assert feed["mask"].dtype == np.float16 and feed["mask"][0] == -np.inf


def test_a_generator_is_kept_until_its_samples_are_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    subset = opened(iter(feeds()), TWO_INPUTS).select([range(12)])
    assert_same(pickle.loads(pickle.dumps(subset)), feeds())
    gc.collect()
    subset[0]["x"][:] = 0
    assert_same(subset, feeds())
    del subset
    gc.collect()
    assert not any(tmp_path.iterdir())


def test_loaders(tmp_path, monkeypatch):
    monkeypatch.setattr("lpconvert.samples.spool.MAX_SAMPLES", 20)
    (tmp_path / "load.py").write_text(
        "def pairs(): return [([n], 'label') for n in range(3)]\n"
        "def broken():\n  yield {'x': [1]}\n  raise OSError('no camera')\n"
        "def endless():\n  while True: yield {'x': [1]}\n"
        "def forgetful(): pass\n"
        "def empty(): return []\n"
    )

    def load(name):
        return opened(Loader(f"{tmp_path / 'load.py'}:{name}"), "float[1] x")

    assert [feed["x"].item() for feed in load("pairs")] == [0, 1, 2]
    failures = {"broken": "OSError: no camera", "endless": "limit of 20", "forgetful": "None"}
    for name, message in (failures | {"empty": "no feeds"}).items():
        with pytest.raises(SampleError, match=f"load.py:{name}.*{message}"):
            load(name)


def test_a_compressed_stack_is_never_in_memory_whole(tmp_path):
    stack = np.zeros((200, 50_000), np.float32)
    write(tmp_path, {"all.npz": npz({"x": stack}, np.savez_compressed)})
    tracemalloc.start()
    try:
        count = sum(1 for _ in opened(tmp_path, "float[1, 50000] x"))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 200 and peak < stack.nbytes / 5


def test_selecting_renumbers_samples_and_streams():
    samples = opened(feeds(), TWO_INPUTS)
    assert samples.streams == tuple(range(n, n + 1) for n in range(12))
    subset = samples.select([range(4, 7), [], [9]])
    assert subset.streams == (range(3), range(3, 4))
    assert_same(subset.select([[3, 0]]), [feeds()[9], feeds()[4]])
    assert subset.label(3) == "samples[9]"


STREAMING = "float[batch, 3] x, float[2, batch, width] h"


@pytest.mark.parametrize(
    ("names", "streams"),
    [
        (["0", "1", "2"], (range(3),)),
        (["a/0", "a/1", "b/0"], (range(2), range(2, 3))),
    ],
)
def test_state_starts_from_zeros_in_each_stream(tmp_path, names, streams):
    write(tmp_path, {f"{name}.npz": npz({"x": counting(4, 3)}) for name in names})
    samples = opened(tmp_path, STREAMING, state=(("h", "next"),))
    assert samples.streams == streams and samples.state == (("h", "next"),)
    assert_same(samples, [{"x": counting(4, 3), "h": np.zeros((2, 4, 1), np.float32)}] * 3)


def test_a_recorded_state_gives_only_its_size():
    samples = opened(
        [{"x": counting(4, 3), "h": counting(2, 4, 7)}], STREAMING, state=(("h", "y"),)
    )
    np.testing.assert_array_equal(samples[0]["h"], np.zeros((2, 4, 7), np.float32), strict=True)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ((("H", "next"),), "no input 'H'. Did you mean 'h'"),
        ((("h", "nxt"),), "no output 'nxt'. Did you mean 'next'"),
        ((("next", "h"),), "Write h=next"),
        ((("h", "next"), ("h", "y")), "already fed"),
    ],
)
def test_state_names_are_checked(state, message):
    with pytest.raises(ConfigError, match=message):
        opened([{"x": counting(4, 3)}], STREAMING, state=state)
