import json
import pickle
import sys

import numpy as np
import onnx
import pytest
import soundfile

from lpconvert import compare_models
from lpconvert.errors import ConfigError, SampleError
from tests.cli.project import cli
from tests.helpers import parse
from tests.samples.sample_files import npz, opened, with_config, write

RATE = 8000
PCM = np.random.default_rng(0).integers(-20000, 20000, (100, 2), np.int16)
STEREO = np.float32(PCM / 32768)
LEFT, MONO = STEREO[:, 0], STEREO.mean(1)
FREE = "float[n, t] x"


def recorded(folder, files, rate=RATE):
    for name, sound in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(folder / name, sound, rate)
    return folder


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        ("float[t] x", MONO),
        (FREE, MONO[None]),
        ("float[t, 1] x", MONO[:, None]),
        ("float[n, 1, t] x", MONO[None, None]),
        ("float[n, channels, t] x", MONO[None, None]),
        ("float[n, 60, 1] x", MONO[None, :60, None]),
        ("float[120] x", np.pad(MONO, (0, 20))),
        ("float[n, 2, t] x", STEREO.T[None]),
        ("int16[1, t, 2] x", PCM[None]),
    ],
)
def test_each_layout(tmp_path, inputs, expected):
    samples = opened(recorded(tmp_path, {"x/a.WAV": PCM, "x/b.flac": PCM}), inputs)
    assert len(samples) == 2
    for feed in pickle.loads(pickle.dumps(samples)):
        np.testing.assert_array_equal(feed["x"], expected, strict=True)


def test_resampling_keeps_a_tone_and_drops_what_would_alias(tmp_path):
    time = np.arange(44100) / 44100
    tones = 0.4 * (np.sin(2 * np.pi * 440 * time) + np.sin(2 * np.pi * 7000 * time))
    recorded(tmp_path, {"a.wav": tones}, 44100)
    [feed] = opened(tmp_path, "float[t] x, int64 sr", sample_rate=RATE, max_length=4000)
    expected = 0.4 * np.sin(2 * np.pi * 440 * np.arange(4000) / RATE)
    np.testing.assert_allclose(feed["x"][200:], expected[200:], atol=1e-3)
    assert feed["sr"] == RATE


def test_rates_that_nothing_gives(tmp_path):
    assert "its own 8,000 Hz" in opened(recorded(tmp_path, {"a.wav": PCM}), FREE).notes[0]
    with pytest.raises(SampleError, match=r"a\.wav is at 8,000 Hz and .*b\.wav is at 16,000 Hz"):
        opened(recorded(tmp_path, {"b.wav": PCM}, 16000), FREE)


def test_a_config_gives_the_rate_and_normalises_before_padding(tmp_path):
    config = {"sampling_rate": RATE, "do_normalize": True, "feature_size": 1, "padding_value": 9}
    data, model = recorded(tmp_path / "data", {"a.wav": PCM}), with_config(tmp_path, config)
    samples = opened(data, "float[1, 102] x", model)
    expected = [*(MONO - MONO.mean()) / MONO.std(), 9, 9]
    np.testing.assert_allclose(samples[0]["x"][0], expected, atol=1e-5)
    assert samples.notes == []
    assert opened(data, FREE, model, sample_rate=2 * RATE)[0]["x"].shape == (1, 200)
    samples = opened(data, FREE, with_config(tmp_path, config | {"feature_size": 80}))
    np.testing.assert_array_equal(samples[0]["x"][0], MONO)
    assert "also sets do_normalize, feature_size" in samples.notes[0]


@pytest.mark.parametrize(("batch", "size"), [("n", 2), ("2", None)])
def test_a_batch_is_padded_and_masked(tmp_path, batch, size):
    recorded(tmp_path, {"a.wav": PCM[:2, 0], "b.wav": PCM[:3, 0]})
    inputs = f"float[{batch}, 1, t] x, int64[{batch}, t] attention_mask, int32[{batch}] x_lens"
    [feed] = opened(tmp_path, inputs, batch_size=size)
    np.testing.assert_array_equal(feed["x"][:, 0], [[*LEFT[:2], 0], LEFT[:3]])
    assert feed["attention_mask"].tolist() == [[1, 1, 0], [1, 1, 1]]
    assert feed["x_lens"].tolist() == [2, 3]


@pytest.mark.parametrize(("length", "asked"), [("40", None), ("t", 40)])
def test_each_file_is_a_stream(tmp_path, length, asked):
    recorded(tmp_path, {"a.wav": PCM, "b.wav": PCM[:30]})
    inputs = f"float[n, {length}] x, float[2, n] h, int64 sr"
    samples = opened(tmp_path, inputs, state=(("h", "next"),), max_length=asked)
    assert samples.streams == (range(3), range(3, 4))
    heard = np.concatenate([feed["x"][0] for feed in samples])
    np.testing.assert_array_equal(heard, [*MONO, *[0] * 20, *MONO[:30], *[0] * 10])
    assert {(x["sr"].item(), x["h"].shape) for x in samples} == {(RATE, (2, 1))}


def test_long_empty_and_other_files(tmp_path):
    recorded(tmp_path, {"long.flac": np.zeros(40 * RATE), "empty.wav": PCM[:0]})
    write(tmp_path, {"words.txt": b"hello", "index.json": b"[1]", "more.mp3": b""})
    samples = opened(tmp_path, FREE, sample_rate=RATE)
    assert [feed["x"].shape for feed in samples] == [(1, 30 * RATE)]
    empty, cut, foreign = samples.notes
    assert "empty.wav" in empty and "first 30 s" in cut and ".mp3 files with --loader" in foreign
    assert samples.origin.passed_over == {".json": 1, ".mp3": 1, ".txt": 1, ".wav": 1}


def test_arrays_come_before_the_recordings_beside_them(tmp_path):
    recorded(tmp_path, {"a.wav": PCM, "b.wav": PCM})
    samples = opened(write(tmp_path, {"a.npz": npz({"x": LEFT})}), FREE)
    assert samples.label(0).endswith("a.npz") and "not from b.wav" in samples.notes[0]


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ("float[n, 80, 3000] x", {}, "mel spectrogram, with --loader"),
        ("float[n, bins, t] x", {}, "takes no waveform"),
        ("float[n, t] input_features", {}, "takes no waveform"),
        ("int64[n, t] x", {}, "takes no waveform"),
        (f"{FREE}, float[2, n] h", {}, "add --state"),
        (f"{FREE}, float[2, n] h", {"state": (("h", "next"),)}, "--max-length"),
        ("float[t] x", {"batch_size": 2}, "no batch axis"),
        (FREE, {"sample_rate": 1}, "shorter than one point"),
    ],
)
def test_models_and_options_that_do_not_fit(tmp_path, inputs, options, message):
    with pytest.raises((SampleError, ConfigError), match=message):
        opened(recorded(tmp_path, {"a.wav": PCM}), inputs, **options)


def test_damaged_files_and_no_library(tmp_path, monkeypatch):
    whole = (recorded(tmp_path, {"a.flac": np.tile(PCM, (200, 1))}) / "a.flac").read_bytes()
    for content in b"", b"text", whole[: len(whole) // 2]:
        with pytest.raises(SampleError, match=r"cannot read .*a\.flac: it may be damaged"):
            opened(write(tmp_path, {"a.flac": content}), FREE)
    monkeypatch.setitem(sys.modules, "soxr", None)
    with pytest.raises(SampleError, match=r"lpconvert\[audio\]"):
        opened(tmp_path, FREE)


def test_the_report_says_what_was_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(recorded(tmp_path / "clips", {"a.wav": PCM}), {"notes.md": b""})
    write(tmp_path, {"preprocessor_config.json": b'{"sampling_rate": 16000}'})
    onnx.save(parse(f"g({FREE}) => (float[n, t] y) {{ y = Tanh(x) }}"), "model.onnx")
    shown = " ".join(
        cli("compare model.onnx model.onnx --eval clips --report r.json").output.split()
    )
    assert "clips: 1 sample from 1 file; 1 file passed over (1 .md)" in shown
    assert "Mono audio at 16,000 Hz, using" in shown
    source = json.loads((tmp_path / "r.json").read_text())["sources"]["eval"]
    assert source["preprocessor_config"].endswith("preprocessor_config.json")


def test_a_model_that_refuses_the_audio_is_told_what_it_got(tmp_path):
    recorded(tmp_path / "clips", {"a.wav": PCM})
    body = "s = Constant<value_ints=[3]>() y = Reshape(x, s)"
    onnx.save(parse(f"g({FREE}) => (float[3] y) {{ {body} }}"), model := tmp_path / "model.onnx")
    with pytest.raises(SampleError, match=r"given: Mono audio at 8,000 Hz.*--sample-rate"):
        compare_models(model, model, eval=tmp_path / "clips")
