import sys

import numpy as np
import pytest
from PIL import Image

from lpconvert.errors import ConfigError, SampleError
from tests.samples.sample_files import opened

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
GREY = PIXELS[..., 0]
BYTES = "uint8[1, h, w, 3] x"


def read(folder, image, inputs, name="0.PNG", exif=b"", **options):
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(
        folder / name, exif=exif
    )
    return opened(folder, inputs, **options)[0]["x"]


@pytest.mark.parametrize(
    ("inputs", "options", "expected"),
    [
        ("float[n, 3, 4, 6] x", {}, PIXELS.transpose(2, 0, 1)[None] / 255),
        ("float[4, 6, 3] x", {}, PIXELS / 255),
        ("float[a, b, c, d] x", {"image_layout": "nhwc"}, PIXELS[None] / 255),
        (BYTES, {"image_channels": "bgr"}, PIXELS[None, ..., ::-1]),
        (
            "float[4, 6, 3] x",
            {"image_mean": (0.1, 0.2, 0.3), "image_std": (0.5,)},
            (PIXELS / 255 - [0.1, 0.2, 0.3]) / 0.5,
        ),
        ("float[4, 6, 3] x", {"image_mean": (104, 117, 123)}, PIXELS - np.array([104, 117, 123])),
    ],
)
def test_layout_order_and_normalisation(tmp_path, inputs, options, expected):
    found = read(tmp_path, PIXELS, inputs, **options)
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("inputs", "size", "shape"),
    [
        ("float[1, 3, 8, 5] x", None, (1, 3, 8, 5)),
        ("float[1, 3, h, w] x", (7, 9), (1, 3, 7, 9)),
        ("float[1, 1, 8, w] x", None, (1, 1, 8, 12)),
    ],
)
def test_sizes(tmp_path, inputs, size, shape):
    found = read(tmp_path, np.full((4, 6, 3), 51, np.uint8), inputs, "0.jpeg", image_size=size)
    np.testing.assert_allclose(found, np.full(shape, 0.2, np.float32), atol=1e-6, strict=True)


def test_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # shown a quarter turn clockwise
    np.testing.assert_array_equal(read(tmp_path, np.rot90(PIXELS), BYTES, exif=exif)[0], PIXELS)


@pytest.mark.parametrize("image", [GREY, GREY.astype(np.uint16) * 257], ids=["8 bits", "16 bits"])
def test_grey_fills_every_channel(tmp_path, image):
    np.testing.assert_array_equal(read(tmp_path, image, BYTES)[0], np.dstack([GREY] * 3))


def test_transparent_pixels_are_white(tmp_path):
    alpha = np.where(GREY > 128, 255, 0).astype(np.uint8)
    expected = np.where(alpha[..., None], PIXELS, 255)
    np.testing.assert_array_equal(read(tmp_path, np.dstack([PIXELS, alpha]), BYTES)[0], expected)


def test_class_folders_fill_a_fixed_batch(tmp_path):
    for shade, name in enumerate(["cat/2.png", "cat/10.png", "dog/1.png", "dog/2.png"]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("L", (5, 5), shade).save(tmp_path / name)
    samples = opened(tmp_path, "uint8[2, 3, 4, 4] x")
    assert [feed["x"][:, 0, 0, 0].tolist() for feed in samples] == [[0, 1], [2, 3]]


@pytest.mark.parametrize(
    ("inputs", "options", "error", "message"),
    [
        ("float[a, b, c, d] x", {}, SampleError, "--image-layout"),
        ("float[1, 10] x", {}, SampleError, "images cannot feed"),
        (
            "float[1, 3, 4, 6] x",
            {"image_size": (8, 8)},
            SampleError,
            r"found float32\[1, 3, 8, 8\]",
        ),
        ("float[1, 3, 4, 6] x", {"image_mean": (0.5, 0.5)}, ConfigError, "each of 3 channels"),
        ("float[1, 3, 4, 6] x", {"image_std": (0,)}, ConfigError, "above zero"),
        (BYTES, {"image_mean": (0.5,)}, ConfigError, "pixels as they are"),
    ],
)
def test_options_that_do_not_fit(tmp_path, inputs, options, error, message):
    with pytest.raises(error, match=message):
        read(tmp_path, PIXELS, inputs, **options)


def test_a_large_image_a_false_one_and_no_pillow(tmp_path, monkeypatch):
    monkeypatch.setattr("lpconvert.samples.images.MAX_PIXELS", 20)
    with pytest.raises(SampleError, match="limit of 20 pixels"):
        read(tmp_path, PIXELS, BYTES)
    (tmp_path / "0.PNG").write_text("text")
    with pytest.raises(SampleError, match=r"0\.PNG is not a JPEG"):
        opened(tmp_path, BYTES)
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(SampleError, match=r"lpconvert\[images\]"):
        opened(tmp_path, BYTES)
