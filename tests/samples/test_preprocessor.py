"""Images framed by --image-fit, and by configs in the forms that Hugging Face publishes."""

import json
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from lpconvert.errors import ConfigError, SampleError
from lpconvert.samples.framing import Framing
from tests.samples.sample_files import npz, opened, with_config, write

PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (30, 51, 3), np.uint8))
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
NORMAL = {"image_mean": MEAN, "image_std": STD}
CROPPED = NORMAL | {"size": {"shortest_edge": 16}, "crop_size": 14, "resample": 3}
DETECTOR = NORMAL | {"size": {"shortest_edge": 20, "longest_edge": 40}, "do_pad": True}
FREE = "float[n, h, w, 3] x"


def resized(height, width, resample=Image.Resampling.BILINEAR):
    return np.asarray(PHOTO.resize((width, height), resample))


def normal(pixels):
    return (pixels / 255 - MEAN) / STD


CROP = resized(16, 27, Image.Resampling.BICUBIC)[1:15, 6:20]


@pytest.fixture
def read(tmp_path):
    def samples(config, inputs=FREE, **options):
        PHOTO.save(tmp_path / "0.png")
        return opened(
            tmp_path / "0.png", inputs, config and with_config(tmp_path, config), **options
        )

    return samples


def assert_pixels(samples, expected):
    found = pickle.loads(pickle.dumps(samples))[0]["x"][0]
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (CROPPED, normal(CROP)),
        (f"\ufeff{json.dumps(CROPPED, indent=2)}", normal(CROP)),
        (NORMAL | {"size": 14, "crop_pct": 0.875, "resample": 3}, normal(CROP)),
        (CROPPED | {"size": 16}, normal(CROP)),
        (NORMAL | {"size": 12}, normal(resized(12, 12))),
        ({"size": 384, "image_processor_type": "ConvNextImageProcessor"}, resized(384, 384) / 255),
        (
            {"size": 16, "crop_size": 14, "feature_extractor_type": "DeiTFeatureExtractor"},
            resized(16, 16)[1:15, 1:15] / 255,
        ),
        (DETECTOR, normal(resized(20, 34))),
        ({"size": 20, "max_size": 25}, resized(15, 25) / 255),
        (DETECTOR | {"image_processor_type": "YolosImageProcessor"}, normal(resized(16, 32))),
        (
            NORMAL | {"size": {"longest_edge": 17}, "pad_size": {"height": 17, "width": 17}},
            np.pad(normal(resized(10, 17)), [(0, 7), (0, 0), (0, 0)]),
        ),
        (CROPPED | {"do_resize": False}, normal(resized(30, 51)[8:22, 18:32])),
        (CROPPED | {"do_center_crop": False, "resample": 0}, normal(resized(16, 27, 0))),
        (CROPPED | {"do_normalize": False}, CROP / 255),
        (CROPPED | {"do_rescale": False}, normal(CROP * 255.0)),
        (CROPPED | {"do_flip_channel_order": True}, normal(CROP)[..., ::-1]),
        (CROPPED | {"image_processor_type": "MobileViTImageProcessor"}, CROP / 255),
    ],
    ids=range(17),
)
def test_a_config_is_followed(read, config, expected):
    samples = read(config)
    found = samples[0]["x"][0]
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)
    assert samples.notes == [] and samples.origin.preprocessor_config


def test_each_fit(read):
    square = "uint8[1, 17, 17, 3] x"
    assert_pixels(read(None, square, image_fit="stretch"), resized(17, 17))
    assert_pixels(read(None, square, image_fit="crop"), resized(17, 28)[:, 5:22])
    boxed = np.pad(resized(10, 17), [(3, 4), (0, 0), (0, 0)], constant_values=114)
    assert_pixels(read(None, square, image_fit="letterbox"), boxed)
    assert "Add --image-size" in read(None, image_fit="crop").notes[0]


def test_options_beat_the_config(read):
    assert_pixels(read(CROPPED, image_fit="stretch"), normal(resized(14, 14, 3)))
    assert_pixels(read(CROPPED, image_fit="crop", image_mean=(0,)), CROP / 255 / STD)
    doubled = read(CROPPED, image_fit="crop", image_size=(28, 28))
    assert_pixels(doubled, normal(resized(32, 54, 3)[2:30, 13:41]))
    assert doubled.notes == []


def test_a_size_alone_keeps_the_configs_crop_and_normalisation(read):
    doubled = read(CROPPED, image_size=(28, 28))
    assert_pixels(doubled, normal(resized(32, 54, 3)[2:30, 13:41]))
    assert doubled.notes == []


def test_a_mean_alone_keeps_the_configs_crop_and_deviation(read):
    samples = read(CROPPED, image_mean=(0.5,))
    assert_pixels(samples, (CROP / 255 - 0.5) / STD)
    assert samples.origin.preprocessor_config and samples.notes == []


def test_a_fixed_input_beats_the_config(read):
    samples = read(CROPPED, "float[1, 28, 28, 3] x")
    assert_pixels(samples, normal(resized(32, 54, 3)[2:30, 13:41]))
    assert "centre crop 14x14, but the input 'x' is float32[1, 28, 28, 3]" in samples.notes[0]
    assert read(CROPPED, "float[1, 14, 14, 3] x").notes == []
    assert_pixels(read(CROPPED, "uint8[1, 14, 14, 3] x"), CROP)


def test_a_pixel_mask_marks_the_image(read):
    mask = read(DETECTOR, f"{FREE}, int64[n, h, w] pixel_mask")[0]["pixel_mask"]
    np.testing.assert_array_equal(mask, np.ones((1, 20, 34), np.int64), strict=True)
    feed = read(DETECTOR, "float[1, 20, 17, 3] x, int64[1, 4, 2] pixel_mask")[0]
    assert feed["pixel_mask"].tolist() == [[[1, 1], [1, 1], [0, 0], [0, 0]]]
    assert feed["x"][0, :10].all() and not feed["x"][0, 10:].any()


@pytest.mark.parametrize(
    ("config", "said"),
    [
        (CROPPED | {"size_divisor": 32, "keep_aspect_ratio": False}, "sets size_divisor, which"),
        ({"size": 8, "do_pad": True, "do_normalize": True}, "sets do_pad, do_normalize, which"),
        ({"sampling_rate": 16000}, "says nothing of images"),
    ],
)
def test_what_is_not_applied_is_said(read, config, said):
    [note] = read(config).notes
    assert said in note


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("{broken", "line 1: not valid JSON"),
        ("[]", "holds a list"),
        ({"size": "224"}, "'size' in .* whole numbers above 0, but it is \"224\""),
        ({"size": {"height": 8}}, "a height and a width"),
        ({"image_std": [1, 0, 1]}, "'image_std' .* above 0"),
        ({"image_mean": [0.1, 0.2]}, "has 2 numbers"),
        ({"size": 8, "do_resize": "no"}, "true or false"),
        ({"resample": 9}, "Pillow's filters"),
        ({"size": {"shortest_edge": 10_000}, "crop_size": 8}, "past the limit"),
    ],
)
def test_a_broken_config_stops_images_only(tmp_path, read, config, message):
    with pytest.raises((SampleError, ConfigError), match=message):
        read(config)
    arrays = write(tmp_path / "arrays", {"0.npz": npz({"x": np.ones((1, 2, 2, 3))})})
    assert opened(arrays, FREE, with_config(tmp_path, config)).notes == []


SIZES = st.tuples(st.integers(1, 2000), st.integers(1, 2000))


@settings(max_examples=100, derandomize=True, deadline=None)
@given(SIZES, SIZES, st.sampled_from(["crop", "letterbox"]))
def test_a_fit_keeps_the_aspect_ratio_and_the_centre(image, frame, fit):
    framing = Framing().fitted(frame, fit)
    size = framing.resized(image)
    scale = (max if fit == "crop" else min)(np.divide(frame, image))
    assert np.abs(np.multiply(image, scale) - size).max() <= 1
    whole, other = (frame, size) if fit == "crop" else (size, frame)
    part, place = framing.overlap(size)
    for kept, shown, side in zip(part if fit == "crop" else place, whole, other, strict=True):
        start, stop, _ = kept.indices(side)
        assert (start, stop - start) == ((side - shown) // 2, shown)
