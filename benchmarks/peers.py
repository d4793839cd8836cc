"""Other tools' conversions, each with the settings under which it does best.

Usage: python -m benchmarks.peers NAME MODEL OUTPUT [ARGUMENT ...]

Each runs in a process of its own and imports only its own tool, so that its cost is its own.
Paths are absolute.
"""

import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx

PER_CHANNEL_OPSET = 13
BLOCKED_OPSET, BLOCK_SIZE = 21, 32
_MODELOPT_TRANSFORMER = {
    # By default the residual Adds are quantized too, and their outliers cost most of the SQNR.
    "op_types_to_quantize": ["MatMul"],
    # In fp16, minilm's mask becomes 0 times infinity, and T5's norms overflow.
    "op_types_to_exclude_fp16": ["Mul", "Pow", "ReduceMean", "Add", "Sqrt", "Reciprocal"],
}


def ort_dynamic(source: str, output: str) -> None:
    from onnxruntime import quantization

    quantization.quantize_dynamic(onnx.load(source), output)


def ort_fused_dynamic(source: str, output: str, model_type: str) -> None:
    from onnxruntime import quantization

    _optimized(source, model_type).save_model_to_file(output)
    # ONNX's shape inference cannot type what a fused op gives.
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(onnx.load(output), output, extra_options=options)


def ort_static(source: str, output: str, calib: str, method: str = "MinMax") -> None:
    _static(source, output, calib, method, op_types_to_quantize=["Conv", "MatMul", "Gemm"])


def ort_every_op(source: str, output: str, calib: str) -> None:
    _static(source, output, calib, "MinMax", reduce_range=True)


def _static(source: str, output: str, calib: str, method: str, **options: object) -> None:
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
        activation_type=quantization.QuantType.QUInt8,
        calibrate_method=quantization.CalibrationMethod[method],
        **options,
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


def ort_int4(source: str, output: str) -> None:
    _ort_blocks(onnx.load(source), "MatMul", "Gather").save_model_to_file(output)


def ort_k_quant(source: str, output: str) -> None:
    """k_quant knows only MatMul, so the default algorithm takes the embedding table."""
    from onnxruntime.quantization import matmul_nbits_quantizer as nbits

    config = nbits.KQuantWeightOnlyQuantConfig()
    quantizer = nbits.MatMulNBitsQuantizer(
        onnx.load(source), block_size=BLOCK_SIZE, accuracy_level=4, algo_config=config
    )
    quantizer.process()
    _ort_blocks(quantizer.model.model, "Gather").save_model_to_file(output)


def _ort_blocks(model: onnx.ModelProto, *ops: str, bits: int = 4) -> Any:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(
        model, bits, BLOCK_SIZE, is_symmetric=True, accuracy_level=4, op_types_to_quantize=ops
    )
    quantizer.process()
    return quantizer.model


def nncf_int4(source: str, output: str, calib: str) -> None:
    """NNCF's forms of the table and the output layer are dequantized whole at every call.

    So ONNX Runtime takes both, with the output layer in 8 bits, as NNCF would have it.
    """
    import nncf

    # Below this opset NNCF writes MatMulNBits with zero points that ONNX Runtime refuses.
    model = onnx.version_converter.convert_version(onnx.load(source), BLOCKED_OPSET)
    output_layer = [node.name for node in model.graph.node if "logits" in node.output]
    feeds = list(_feeds(calib))
    model = nncf.compress_weights(
        model,
        mode=nncf.CompressWeightsMode.INT4_ASYM,
        group_size=BLOCK_SIZE,
        all_layers=True,
        ignored_scope=nncf.IgnoredScope(names=output_layer, types=["Gather"]),
        dataset=nncf.Dataset(feeds),
        subset_size=len(feeds),
        awq=True,
        scale_estimation=True,
    )
    model = _ort_blocks(model, "MatMul", bits=8).model
    _ort_blocks(model, "Gather").save_model_to_file(output)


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


def ort_fused_fp16(source: str, output: str, model_type: str) -> None:
    _save_in_fp16(_optimized(source, model_type), output)


def onnxscript_fp16(source: str, output: str) -> None:
    import onnx_ir
    from onnxruntime.transformers import onnx_model
    from onnxscript.rewriter import ort_fusions

    fused, _counts = ort_fusions.optimize_for_ort(onnx_ir.load(source))
    _save_in_fp16(onnx_model.OnnxModel(onnx_ir.to_proto(fused)), output)


def modelopt_quantize(source: str, output: str, calib: str, mode: str, model_type: str) -> None:
    from modelopt.onnx.quantization import quantize
    from onnxruntime.quantization import CalibrationDataReader

    class Reader(CalibrationDataReader):
        """Its own reader takes one stacked array, and ddddocr's samples differ in width."""

        def __init__(self) -> None:
            self.rewind()

        def rewind(self) -> None:
            self.feeds = _feeds(calib)

        def get_first(self) -> dict[str, np.ndarray]:
            return next(_feeds(calib))

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self.feeds, None)

    quantize(
        _copy_beside(source, output),
        mode,
        calibration_data_reader=Reader(),
        calibration_method="entropy" if mode == "int8" else "max",
        calibration_eps=["cpu"],
        output_path=output,
        **(_MODELOPT_TRANSFORMER if model_type else {}),
    )


def modelopt_autocast(source: str, output: str, calib: str) -> None:
    from modelopt.onnx.autocast import convert_to_mixed_precision

    onnx.save(
        convert_to_mixed_precision(source, keep_io_types=True, calibration_data=calib), output
    )


def _copy_beside(source: str, output: str) -> str:
    """Model-Optimizer writes working files beside its input, which must not be in the corpus."""
    return str(shutil.copy(source, Path(output).with_name("source.onnx")))


def _optimized(source: str, model_type: str) -> Any:
    from onnxruntime.transformers import optimizer

    return optimizer.optimize_model(source, model_type, opt_level=0)


def _save_in_fp16(model: Any, output: str) -> None:
    model.convert_float_to_float16(keep_io_types=True)
    model.save_model_to_file(output)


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
    if not sys.argv[1].startswith("modelopt"):
        sys.modules["torch"] = None
    # ONNX Runtime's shape inference leaves a copy of the model in the working directory.
    os.chdir(Path(sys.argv[3]).parent)
    globals()[sys.argv[1]](*sys.argv[2:])
