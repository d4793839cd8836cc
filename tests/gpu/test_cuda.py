"""What passes in emulation runs on ONNX Runtime's CUDA provider, as accurately. Needs a GPU."""

import numpy as np
import onnx
import pytest

from lpconvert import api
from lpconvert.errors import LpconvertError
from lpconvert.evaluate.session import open_faithfully
from lpconvert.model_io import load_model
from lpconvert.passes.prepare import prepare
from lpconvert.plan import Precision
from lpconvert.runtime import Runtime
from lpconvert.target import choose_target
from tests import decoders
from tests.gpu.blocks import Blocks
from tests.helpers import sqnr_db

_DECODER = {"causal": True, "cache": True}
_LLAMA = _DECODER | {"key_heads": 2, "rotary": True, "rms": True}
FORMS = {
    "packed": Blocks(),
    "packed, odd heads": Blocks(head=7),
    "packed, no mask": Blocks(fill=None),
    "packed, position bias": Blocks(position_bias=True),
    "packed, guarded": Blocks(fill=-np.inf),
    "wide values": Blocks(head=16, value_head=64),
    "cross": Blocks(cross=True),
    "cross, many heads": Blocks(heads=40, head=126, cross=True),
    "cache": Blocks(**_DECODER),
    "cache, odd heads": Blocks(head=26, **_DECODER),
    "grouped": Blocks(**_LLAMA),
    "grouped, guarded": Blocks(fill=-np.inf, **_LLAMA),
}
# The batch, the new tokens, those in the cache, and the mask. None is like the samples.
UNSEEN = [(1, 1, 0, "full"), (3, 7, 0, "left"), (3, 1, 15, "left"), (2, 301, 3, "holes")]
_MARGIN_DB = 4


@pytest.fixture(scope="module", autouse=True)
def gpu():
    runtime = Runtime("cuda", tf32=True)
    try:
        runtime.check_available()
    except LpconvertError:
        pytest.skip("ONNX Runtime cannot start its CUDA provider")
    return runtime


@pytest.mark.parametrize("convert", [api.to_fp16, api.to_bf16])
@pytest.mark.parametrize("name", FORMS)
def test_fused_blocks_are_as_accurate_as_emulated(name, convert, gpu, tmp_path):
    form, source, result = FORMS[name], tmp_path / "model.onnx", tmp_path / "result.onnx"
    onnx.save(form.build(), source)
    (calib := tmp_path / "calib").mkdir()
    for seed in range(8):
        np.savez(calib / f"{seed}.npz", **form.feed(length=12, seed=seed))
    assert convert(source, calib=calib, output=result, runtime_ops=True).passed
    prepare(model := load_model(result).model)
    original, on_gpu = Runtime().open_file(load_model(source)), gpu.open_file(load_model(result))
    emulated = open_faithfully(model, Runtime(), choose_target("cuda", Precision.FP16, True))
    for sizes in UNSEEN:
        feed = form.feed(*sizes, seed=9)
        expected, promised, actual = (x.run(feed)["y"] for x in (original, emulated, on_gpu))
        assert np.isfinite(actual).all()
        if "attention_mask" in feed and not form.cross:
            kept = feed["attention_mask"][:, -sizes[1] :] > 0
            expected, promised, actual = expected[kept], promised[kept], actual[kept]
        assert sqnr_db(expected, actual) > sqnr_db(expected, promised) - _MARGIN_DB, sizes


@pytest.mark.parametrize("convert", [api.to_fp16, api.to_bf16, api.to_int4])
def test_a_decoder_is_measured_on_the_gpu(convert, tmp_path):
    options = {"target": "cuda", "provider": "cuda", "runtime_ops": True, "max_kl": 1}
    report = convert(decoders.write_decoder(tmp_path), calib=tmp_path / "calib.txt", **options)
    assert report.passed and report.measured.method == "native"
    assert report.measured.gpu_sqnr_db > report.measured.emulated_sqnr_db - _MARGIN_DB
