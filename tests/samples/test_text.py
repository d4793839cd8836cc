"""Text as samples: its files, its tokenizer, and the inputs that it fills."""

import csv
import io
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lpconvert.errors import SampleError
from lpconvert.samples import data_files, open_samples
from lpconvert.samples.texts import read_passages
from lpconvert.settings.options import SampleOptions
from tests.decoders import WORDS, tokenizer
from tests.helpers import prepared, run

ROWS = [[5, 6, 7], [8, 9]]
A, B = (" ".join(WORDS[x] for x in row) for row in ROWS)
LONG = " ".join([WORDS[5]] * 600)
PLAIN = "(int64[b, n] input_ids) => (float[b, n, 4] y) { y = Gather(table, input_ids) }"


def model_of(text=PLAIN, rows=256, **weights):
    return prepared(f"g {text}", table=np.ones((rows, 4)), **weights)


@pytest.fixture
def read(tmp_path):
    """Open these files, or the only one, for a model with a tokenizer beside it."""
    tokenizer().save(str(tmp_path / "tokenizer.json"))

    def opened(files, model=None, path=tmp_path / "model.onnx", **options):
        (folder := tmp_path / "data").mkdir(exist_ok=True)
        for name, content in files.items():
            (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        source = folder if len(files) != 1 else folder / next(iter(files))
        return open_samples(source, model or model_of(), SampleOptions(**options), path)

    return opened


def ids_of(samples):
    return [row for feed in samples for row in feed["input_ids"].tolist()]


def bert_tokenizer(folder):
    saved = json.loads(tokenizer().to_str())
    saved["post_processor"] = {"type": "BertProcessing", "cls": [WORDS[2], 2], "sep": [WORDS[3], 3]}
    saved["padding"] = {"strategy": {"Fixed": 64}, "direction": "Left", "pad_to_multiple_of": None}
    saved["padding"] |= {"pad_id": 4, "pad_type_id": 0, "pad_token": WORDS[4]}
    saved["truncation"] = {"max_length": 4, "strategy": "LongestFirst", "stride": 0}
    (folder / "tokenizer.json").write_text(json.dumps(saved))


@pytest.mark.parametrize(
    "files",
    [
        {"a.txt": f"{A}\n{B}"},
        {"a.TXT": f"\ufeff{A} \r\n\r\n \r\n{B}\r\n"},
        {"a.txt": f"{A}\r{B}\r"},
        {"a.txt": f"{A}\r\n{B}".encode("utf-16")},
        {"2.txt": A.replace(" ", "\n"), "10.txt": B, "README.txt": A, "labels.txt": A, "3.txt": ""},
        {"a.txt": A, "b.txt": B, "notes.json": '{"source": "a book"}'},
        {"a.csv": f'\ufeffid, Text \r\n1,"{A}"\r\n,\r\n2,\r\n3,{B}\r\n'},
        {"a.csv": f'"id";"text"\n1,5;{A}\n2;"{B}"'},
        {"a.csv": f"text\tsource, if any\n{A}\tx\n{B}\ty"},
        {"a.TSV": f"id\ttext\n1,5\t{A}\n2\t{B}"},
        {"a.csv": f"text\n{A}\n{B}", "index.tsv": "id\tsource"},
        {"a.csv": f"\ntext\n{A}\n{B},\n"},
        {"a.jsonl": f'\ufeff{{"text": "{A}", "id": 1}}\r\n\r\n{{"text": null}}\n{{"text": "{B}"}}'},
        {"a.json": json.dumps([{"text": A}, {"text": B}])},
        {"a.jsonl": json.dumps({"text": A}), "b.csv": f"text\n{B}"},
        {"a.jsonl": "\n".join(json.dumps({"text": "x", "input_ids": [x]}) for x in ROWS)},
        {"a.json": json.dumps([{"input_ids": [x]} for x in ROWS]), "source.txt": B},
    ],
    ids=lambda files: " ".join(files),
)
def test_forms_of_text(read, files):
    assert ids_of(read(files)) == ROWS


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.text('a ,;"\n\\{é\u2028', max_size=8), min_size=1, max_size=4))
def test_any_text_survives_csv_and_json(tmp_path_factory, texts):
    folder, table = tmp_path_factory.mktemp("text"), io.StringIO()
    csv.writer(table).writerows([("text", "id"), *((x, 1) for x in texts)])
    lines = "\n".join(json.dumps({"text": x}, ensure_ascii=False) for x in texts)
    for name, content in ("a.csv", table.getvalue()), ("a.jsonl", lines):
        (folder / name).write_bytes(content.encode())
        found = [x.text for x in read_passages(folder / name, is_one=False)]
        assert found == [x.strip() for x in texts if x.strip()]


def test_text_beside_arrays_is_notes(read, tmp_path):
    np.savez(array := io.BytesIO(), input_ids=[[3, 4]])
    samples = read({"0.npz": array.getvalue(), "source.txt": A, "labels.txt": B})
    assert ids_of(samples) == [[3, 4]] and samples.notes == []
    assert [x.name for x in data_files(tmp_path / "data")] == ["0.npz"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.txt": ""}, "a.txt holds no text"),
        ({"a.txt": " \n", "b.csv": "text\n"}, "data holds no text"),
        ({"a.txt": "café".encode("cp1252")}, "a.txt is not UTF-8"),
        ({"a.txt": b"ba\0\0\0\1be"}, "a.txt:1 holds a NUL"),
        ({"a.csv": "sentence,label\nx,1"}, "one column named 'text'. It has 'sentence', 'label'"),
        ({"a.csv": "A title\ntext\nx"}, "the first row of .* It has 'A title'"),
        ({"a.csv": "id;text\n1;x;y"}, "Put text that holds ';' in double quotes"),
        ({"a.csv": "id,text\n1,yes, and no"}, "a.csv:2 has 3 fields, but the header has 2"),
        ({"a.csv": 'text\n"open\nmore'}, "a.csv:3 is not valid CSV"),
        ({"a.jsonl": '{"text": "x"}\n{"body": "x"}'}, r"a.jsonl\[1\] must have one column"),
        ({"a.jsonl": '{"text": ["x"]}'}, "'text' must be a string"),
        ({"a.jsonl": '{"text": "x"}\n{"text": '}, "line 2: not valid JSON"),
        ({"a.jsonl": '{"prompt": "x"}'}, "one column named 'text'. It has 'prompt'"),
        ({"a.pt": "", "source.txt": A}, "holds pickles"),
    ],
)
def test_bad_files(read, files, message):
    with pytest.raises(SampleError, match=message):
        read(files)


def test_where_the_tokenizer_is_found(read, tmp_path):
    files, far = {"a.txt": A}, tmp_path / "blobs/deep/model"
    for folder in far.parent, tmp_path / "onnx":
        folder.mkdir(parents=True)
    far.touch()
    (link := tmp_path / "onnx/model.onnx").symlink_to(far)
    assert ids_of(read(files, path=link)) == ROWS[:1]
    for given_path in tmp_path, tmp_path / "tokenizer.json":
        assert read(files, path=far, tokenizer=given_path).tokenizer.decode(ROWS[0]) == A
    with pytest.raises(SampleError, match="Add --tokenizer PATH"):
        read(files, path=far)
    with pytest.raises(SampleError, match=r"onnx/tokenizer\.json does not exist"):
        read(files, tokenizer=link.parent)


@pytest.mark.parametrize("content", [b"", b"{}", b'{"model": {"type": "None"}}', b"\n\xff\x03"])
def test_a_broken_tokenizer(read, tmp_path, content):
    (tmp_path / "tokenizer.json").write_bytes(content)
    with pytest.raises(SampleError, match=r"cannot read .* as a tokenizer\.json"):
        read({"a.txt": A})


def test_the_library_is_an_extra(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(SampleError, match=r"lpconvert\[text\]"):
        read({"a.txt": A})


@pytest.mark.parametrize(
    "lookup",
    [
        "y = Gather(table, input_ids)",
        "t = DequantizeLinear(bytes, scale) y = Gather(t, input_ids)",
        "i = Cast<to = 6>(input_ids) t = Gather(bytes, i) y = DequantizeLinear(t, scale)",
        """s = Size(input_ids) c = Cast<to = 9>(s) y = If(c) <
            then_branch = a () => (float[b, n, 4] u) { u = Gather(table, input_ids) },
            else_branch = b () => (float[b, n, 4] v) { v = Gather(table, input_ids) }>""",
    ],
)
def test_a_tokenizer_with_more_ids_than_the_table(read, lookup):
    graph = f"(int64[b, n] input_ids) => (float[b, n, 4] y) {{ {lookup} }}"
    model = model_of(graph, 100, bytes=np.ones((100, 4), np.int8), scale=0.5)
    with pytest.raises(SampleError, match="the id 255, but the model's table has 100 rows"):
        read({"a.txt": A}, model)


def test_a_tokenizer_that_seems_to_be_another_models(read):
    assert read({"a.txt": f"{A} {B} what"}, model_of(rows=280)).notes == []
    assert "has 256 tokens, and the model 300" in read({"a.txt": A}, model_of(rows=300)).notes[0]
    assert "does not know 40% of" in read({"a.txt": f"{A}\nwhat else"}).notes[0]


def test_an_added_token_beyond_the_table_matters_only_if_it_is_used(read, tmp_path):
    (saved := tokenizer()).add_special_tokens(["<image>"])
    saved.save(str(tmp_path / "tokenizer.json"))
    assert ids_of(read({"a.txt": A})) == ROWS[:1]
    with pytest.raises(SampleError, match=r"a\.txt:2 gets the id 256"):
        read({"a.txt": f"{A}\n<image>"})


@pytest.mark.parametrize(
    ("inputs", "name"),
    [
        ("float[b, 3] x", "x"),
        ("int64[b, n] input_ids, float[b, 3] x", "x"),
        ("float[b, n, 4] inputs_embeds, float[b, 3] x", "inputs_embeds"),
    ],
)
def test_inputs_that_text_cannot_fill(read, inputs, name):
    with pytest.raises(SampleError, match=f"cannot fill the input '{name}'"):
        read({"a.txt": A}, model_of(f"({inputs}) => (float[b, 3] y) {{ y = Abs(x) }}"))


def test_fixed_shapes_are_padded_and_cut_whatever_the_tokenizer_saved(read, tmp_path):
    bert_tokenizer(tmp_path)
    inputs = "int32[2, 6] input_ids, float[2, 6] attention_mask, int32[2, 6] token_type_ids"
    model = model_of(f"({inputs}) => (float[2, 6, 4] y) {{ y = Gather(table, input_ids) }}")
    samples = read({"a.txt": f"{A}\n{B}\n{LONG}"}, model)
    assert ids_of(samples) == [[2, 5, 6, 7, 3, 4], [2, 8, 9, 3, 4, 4], *[[2, 5, 5, 5, 5, 3]] * 2]
    assert samples[0]["attention_mask"].tolist() == [[1] * 5 + [0], [1] * 4 + [0] * 2]
    assert [x.dtype for x in samples[0].values()] == [np.int32, np.float32, np.int32]
    assert samples.notes[0].endswith("a.txt:3 was cut to 6 tokens, the model's fixed length.")
    assert ids_of(read({"a.txt": A})) == [[2, 5, 6, 7, 3]]
    with pytest.raises(SampleError, match="leaves no room"):
        read({"a.txt": A}, max_length=1)


def test_batches_are_padded(read):
    assert ids_of(read({"a.txt": f"{A}\n{B}"}, batch_size=2)) == [[5, 6, 7], [8, 9, 0]]


@pytest.mark.parametrize(("asked", "length"), [(None, 512), (7, 7), (550, 550), (1000, 600)])
def test_long_text_is_cut(read, asked, length):
    samples = read({"a.txt": LONG}, max_length=asked)
    assert samples[0]["input_ids"].shape == (1, length)
    assert ["--max-length" in x for x in samples.notes] == [True] * (asked is None)


@pytest.mark.parametrize(
    ("given_inputs", "positions", "length"),
    [
        (", int64[b, n] position_ids", "at = Identity(position_ids)", 32),
        (", int64[b, n] position_ids", "at = Add(position_ids, two)", 32),
        ("", "n = Shape<start = 1>(input_ids) at = Slice(counted, zero, n, zero)", 34),
        ("", "s = Size(input_ids) at = Range(nought, s, one)", 34),
        ("", "r = Min(input_ids, one) c = CumSum(r, one) m = Mul(c, r) at = Add(m, one)", 32),
    ],
    ids=["RoBERTa's given", "OPT", "BERT", "GPT-2", "RoBERTa"],
)
def test_text_stays_within_the_table_of_positions(read, given_inputs, positions, length):
    model = model_of(
        f"""(int64[b, n] input_ids {given_inputs}) => (float[b, n, 4] y) {{ {positions}
        p = Gather(places, at) x = Gather(table, input_ids) y = Add(x, p) }}""",
        places=np.arange(34.0)[:, None] * np.ones(4),
        **{"counted": np.arange(34), "zero": [0], "nought": 0, "one": 1, "two": 2},
    )
    samples = read({"a.txt": LONG}, model, max_length=100)
    result = run(model, **samples[0])["y"]
    assert result.shape[1] == length and result.max() == 34, "the last row is reached"
    assert "all that the model has positions for" in samples.notes[0]


@pytest.mark.download
def test_all_this_with_a_tokenizers_that_transformers_accepts(tmp_path):
    install = "pip", "install", "--quiet", "--no-deps", "--target", tmp_path, "tokenizers==0.21.0"
    subprocess.run([sys.executable, "-m", *install], check=True)
    paths = os.pathsep.join([str(tmp_path), *sys.path])
    tests = [sys.executable, "-m", "pytest", __file__]
    assert subprocess.run(tests, env=os.environ | {"PYTHONPATH": paths}).returncode == 0
