"""Other tools' conversions, each with the settings under which it does best.

Usage: python -m benchmarks.peers NAME MODEL OUTPUT [ARGUMENT ...]

Each runs in a process of its own and imports only its own tool, so that its cost is its own.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx

PER_CHANNEL_OPSET = 13


def ort_dynamic(source: str, output: str) -> None:
    from onnxruntime import quantization

    quantization.quantize_dynamic(onnx.load(source), output)


def ort_static(source: str, output: str, calib: str, method: str = "MinMax") -> None:
    from onnxruntime import quantization

    feeds = _feeds(calib)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(feeds, None)

    quantization.quantize_static(
        _at_per_channel_opset(source),
        output,
        Reader(),
        per_channel=True,
        op_types_to_quantize=["Conv", "MatMul", "Gemm"],
        activation_type=quantization.QuantType.QUInt8,
        calibrate_method=quantization.CalibrationMethod[method],
    )


def nncf_static(source: str, output: str, calib: str, model_type: str = "") -> None:
    import nncf

    feeds = list(_feeds(calib))
    quantized = nncf.quantize(
        _at_per_channel_opset(source),
        nncf.Dataset(feeds),
        subset_size=len(feeds),
        model_type=nncf.ModelType(model_type) if model_type else None,
    )
    onnx.save(quantized, output)


def common_fp16(source: str, output: str) -> None:
    from onnxconverter_common import float16

    onnx.save(float16.convert_float_to_float16(onnx.load(source), keep_io_types=True), output)


def ort_fp16(source: str, output: str, *denied_ops: str) -> None:
    from onnxruntime.transformers import float16, onnx_model

    # A model with external data may be too large for shape inference, except by its path.
    is_external = Path(source).with_suffix(".data").exists()
    converted = float16.convert_float_to_float16(
        source if is_external else onnx.load(source),
        keep_io_types=True,
        op_block_list=[*float16.DEFAULT_OP_BLOCK_LIST, *denied_ops],
    )
    # This also sorts the nodes, which the converter leaves out of order.
    onnx_model.OnnxModel(converted).save_model_to_file(output, is_external)


def _feeds(folder: str) -> Iterator[dict[str, np.ndarray]]:
    return (dict(np.load(path)) for path in sorted(Path(folder).glob("*.npz")))


def _at_per_channel_opset(source: str) -> onnx.ModelProto:
    model = onnx.load(source)
    opset = max(x.version for x in model.opset_import if x.domain in ("", "ai.onnx"))
    if opset >= PER_CHANNEL_OPSET:
        return model
    return onnx.version_converter.convert_version(model, PER_CHANNEL_OPSET)


if __name__ == "__main__":
    # Some peers import PyTorch wherever it is installed. It is here only to build the corpus.
    sys.modules["torch"] = None
    peers = (ort_dynamic, ort_static, nncf_static, common_fp16, ort_fp16)
    {peer.__name__: peer for peer in peers}[sys.argv[1]](*sys.argv[2:])
