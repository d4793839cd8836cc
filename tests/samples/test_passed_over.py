"""No file that may hold samples is passed over in silence."""

import io
import json
import re

import numpy as np
import pytest

from lpconvert.errors import SampleError
from tests.samples.sample_files import npy, npz, opened, pb, write

Image = pytest.importorskip("PIL.Image")
PICTURE = "float[n, 3, 4, 4] x"
ROW = np.ones((1, 3, 4, 4), np.float32)


def png():
    buffer = io.BytesIO()
    Image.new("RGB", (4, 4)).save(buffer, "png")
    return buffer.getvalue()


def several(pattern, content, count=8):
    return {pattern.format(n): content for n in range(count)}


FEED = json.dumps({"x": ROW.tolist()}).encode()


@pytest.mark.parametrize(
    ("samples", "strays"),
    [
        (several("{}.png", png()), {"mean.npy": npy(ROW[0])}),
        (several("{}.png", png()), {"mean.npy": npy(ROW), "std.npy": npy(ROW)}),
        (several("cats/{}.png", png()), {"stats/example.npz": npz({"x": ROW})}),
        (several("x/{}.png", png()), {"x/mean.npy": npy(ROW)}),
        (several("{}.npy", npy(ROW)), {"x.npy": npy(ROW)}),
        (several("more/{}.npz", npz({"x": ROW})), {"input_0.pb": pb(ROW)}),
        (several("{}.json", FEED), {"mean.npy": npy(ROW)}),
        ({"feeds.jsonl": b"\n".join([FEED] * 8)}, {"plot.png": png()}),
    ],
    ids=range(8),
)
def test_a_stray_gives_way_and_is_named(tmp_path, samples, strays):
    found = opened(write(tmp_path, samples | strays), PICTURE)
    [note] = found.notes
    assert len(found) == 8
    assert all(name in note.partition("and not from")[2] for name in strays)


@pytest.mark.parametrize(
    ("arrays", "others"),
    [
        ({"all.npy": npy(ROW.repeat(5, 0))}, several("photos/{}.png", png(), 30)),
        ({"one.npy": npy(ROW)}, several("plot_{}.png", png(), 3)),
        ({"one.npy": npy(ROW)}, several("{}.png", b"broken")),
        ({"one.npy": npy(ROW)}, several("{}.tiff", b"")),
        ({"one.npy": npy(ROW)}, several("{}.pt", b"")),
    ],
    ids=range(5),
)
def test_what_is_not_read_is_named(tmp_path, arrays, others):
    found = opened(write(tmp_path, arrays | others), PICTURE)
    assert found.label(0).endswith(".npy") and next(iter(others)) in found.notes[0]


def test_previews_answers_and_notes_draw_no_warning(tmp_path):
    files = several("{}.npy", npy(ROW)) | several("{}.png", png()) | several("labels/{}.png", png())
    files |= {"labels.npy": npy(np.arange(8)), "meta.json": b'{"by": "me"}', "index.csv": b""}
    found = opened(write(tmp_path, files), PICTURE)
    assert (len(found), found.notes) == (8, [])
    assert found.origin.passed_over == {".png": 16, ".csv": 1, ".json": 1, ".npy": 1}


@pytest.mark.parametrize(
    ("suffix", "advice"),
    [(".HEIC", "PNG"), (".mp3", "WAV or FLAC"), (".mp4", "frames"), (".parquet", "numpy.savez")],
)
def test_a_foreign_kind_names_its_remedy(tmp_path, suffix, advice):
    message = f"Read {suffix.lower()} files with --loader, or .*{advice}"
    write(tmp_path, {f"a{suffix}": b"", "a.txt": b"a caption", "info.json": b'{"by": "me"}'})
    for source in tmp_path, tmp_path / f"a{suffix}":
        with pytest.raises(SampleError, match=message):
            opened(source, PICTURE)
    [note] = opened(write(tmp_path, several("{}.png", png())), PICTURE).notes
    assert re.search(message, note)


def test_an_option_for_another_kind_of_sample_draws_a_warning(tmp_path):
    for source in write(tmp_path, {"0.npy": npy(ROW)}), [{"x": ROW}]:
        [note] = opened(source, PICTURE, max_length=2).notes
        assert note.startswith("--max-length is for text and audio, and had no effect")
