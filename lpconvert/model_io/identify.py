"""Saying what a file is when it is not an ONNX model."""

import re

_EXPORT = "Export the model to ONNX first."
_UNPACK = "Unpack it, and name the .onnx file inside."
LFS_POINTER = "a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`."
CHECKPOINT = "a PyTorch checkpoint, not an ONNX model. Export it with torch.onnx.export."
PICKLE = f"a Python pickle, such as a PyTorch checkpoint. {_EXPORT}"
_KNOWN_STARTS = [
    (rb"PK\x03\x04.{26}[^\0]{1,200}\.npy|\x93NUMPY", "NumPy data, not a model."),
    (rb"version https://(git-lfs|hawser)", LFS_POINTER),
    (rb"PK\x03\x04.*(data\.pkl|/\.?data/|/version|/byteorder)", CHECKPOINT),
    (rb"\x80[\x02-\x05].*(torch|\x8a\nl\xfc)", CHECKPOINT),
    (rb"\x80[\x02-\x05]", PICKLE),
    (rb"PK\x03\x04.{26}metadata\.json|\x89HDF", f"a Keras or HDF5 file. {_EXPORT}"),
    (rb"PK\x03\x04", f"a zip archive. {_UNPACK}"),
    (rb"\x1f\x8b|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh|.{257}ustar", f"an archive. {_UNPACK}"),
    (rb".{4}TFL3", f"a TensorFlow Lite model. {_EXPORT}"),
    (rb".{4}ORTM", "in ONNX Runtime's .ort format. Use the .onnx file that it was made from."),
    (rb"GGUF", "a GGUF model. Export the original model to ONNX."),
    (rb".{4}\0\0\0\0\{", f"a safetensors file, which holds weights but no graph. {_EXPORT}"),
    (rb"(?i:\s*<(!doctype|html))", "a web page, not a model. Download the raw file."),
]
START_BYTES = 1024


def identify(start: bytes) -> str | None:
    """What follows "FILE is", if the first `START_BYTES` belong to a format that we know."""
    return next((what for magic, what in _KNOWN_STARTS if re.match(magic, start, re.S)), None)
