"""One set of samples, saved in each of the ways that people save them."""

import base64
import io
import json

import numpy as np
import onnx

from lpconvert.graph.serde import from_proto
from lpconvert.samples import open_samples
from lpconvert.settings.options import SampleOptions
from tests.helpers import parse

COUNT = 12
ONE_INPUT, TWO_INPUTS = "float[1, 2, 3] x", "float[1, 2, 3] x, int64[1, 4] ids"


def opened(source, inputs=ONE_INPUT, model_path=None, **options):
    model = from_proto(parse(f"g({inputs}) => (float[1] y, float[1] next) {{}}"))
    return open_samples(source, model, SampleOptions(**options), model_path)


def with_config(folder, config):
    """The path of a model that has this preprocessor config in the folder above."""
    text = config if isinstance(config, str) else json.dumps(config)
    write(folder, {"model/preprocessor_config.json": text.encode()})
    return folder / "model/onnx/model.onnx"


def feeds():
    random = np.random.default_rng(0)
    return [
        {"x": random.normal(size=(1, 2, 3)).astype(np.float32), "ids": np.full((1, 4), n, np.int64)}
        for n in range(COUNT)
    ]


def assert_same(samples, expected):
    assert len(samples) == len(expected)
    for found, wanted in zip(samples, expected, strict=True):
        assert found.keys() == wanted.keys()
        for name in wanted:
            np.testing.assert_array_equal(found[name], wanted[name], strict=True)


def npy(array, **options):
    buffer = io.BytesIO()
    np.save(buffer, array, **options)
    return buffer.getvalue()


def npz(feed, save=np.savez):
    buffer = io.BytesIO()
    save(buffer, **feed)
    return buffer.getvalue()


def pb(array, name=None):
    return onnx.numpy_helper.from_array(array, name).SerializeToString()


def safetensors(feed):
    header, data = {"__metadata__": {"format": "np"}}, b""
    for name, array in feed.items():
        kind = "BF" if array.dtype.name == "bfloat16" else array.dtype.kind.upper()
        header[name] = {
            "dtype": f"{kind}{8 * array.itemsize}",
            "shape": array.shape,
            "data_offsets": [len(data), len(data) + array.nbytes],
        }
        data += array.tobytes()
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def polygraphy(feeds, encoding="utf-8", pack=lambda array: base64.b64encode(npy(array)).decode()):
    encoded = [
        {name: {"array": pack(array), "polygraphy_class": "ndarray"} for name, array in x.items()}
        for x in feeds
    ]
    return json.dumps(encoded, indent=4).encode(encoding)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder
