"""Readers of the file formats that hold arrays."""

import json
import math
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from lpconvert.errors import SampleError
from lpconvert.model_io.identify import CHECKPOINT, LFS_POINTER, PICKLE, START_BYTES, identify
from lpconvert.samples.stored import (
    MAX_SAMPLE_BYTES,
    UNNAMED,
    Arrays,
    FileArray,
    Header,
    MemoryArray,
    Stored,
    ZipArray,
    reading,
)
from lpconvert.settings.files import unique_keys

# The limit that the safetensors format sets.
_MAX_SAFETENSORS_HEADER = 100_000_000
_SAFETENSORS_TYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype(bool),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "C64": np.dtype("<c8"),
    **{f"F{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
}


def read_arrays(path: Path, is_sequence: bool = False) -> Arrays:
    """The arrays of an .npz, .npy, .safetensors or .pb file."""
    with reading(path), path.open("rb") as file:
        start = file.read(START_BYTES)
        file.seek(0)
        return _reader_for(path, start, is_sequence)(file, path)


def _reader_for(path: Path, start: bytes, is_sequence: bool) -> Callable[[IO[bytes], Path], Arrays]:
    """NumPy's formats go by content, as numpy.load does."""
    suffix, what = path.suffix.lower(), identify(start)
    if not start and not is_sequence:
        raise SampleError(f"{path} is empty. Save it again.")
    if start.startswith(b"\x93NUMPY"):
        return _read_npy
    if what is LFS_POINTER:
        raise SampleError(f"{path} is {what}")
    if suffix == ".safetensors":
        return _read_safetensors
    if suffix == ".pb":
        return _read_sequence_proto if is_sequence else _read_tensor_proto
    if what in (CHECKPOINT, PICKLE):
        raise SampleError(f"{path} is a pickle, which is never loaded. Save it with numpy.savez.")
    if start.startswith(b"PK"):
        return _read_npz
    raise SampleError(f"{path} is not a NumPy file. Save it with numpy.savez.")


def _read_npy(file: IO[bytes], path: Path) -> Arrays:
    header = Header.of_npy(file)
    header.refuse_pickle(path)
    header.check_fits(path.stat().st_size - file.tell())
    return {UNNAMED: FileArray(header, path, file.tell())}


def _read_npz(file: IO[bytes], path: Path) -> Arrays:
    arrays: Arrays = {}
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            if not member.filename.endswith(".npy"):
                continue
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError("it is compressed in a way that NumPy does not use")
            key = member.filename.removesuffix(".npy")
            if key in arrays:
                raise SampleError(f"{path} holds two arrays named '{key}'. Save it again.")
            with archive.open(member) as content:
                header = Header.of_npy(content)
                header.check_fits(member.file_size - content.tell())
                arrays[key] = ZipArray(header, path, content.tell(), member)
    return arrays


def _read_safetensors(file: IO[bytes], path: Path) -> Arrays:
    # The safetensors package (0.8) cannot give fp8 tensors to NumPy, and hides their offsets.
    size = int.from_bytes(file.read(8), "little")
    available = path.stat().st_size - 8 - size
    if size > _MAX_SAFETENSORS_HEADER or available < 0:
        raise ValueError("its header is truncated, or is not that of a safetensors file")
    entries = json.loads(file.read(size), object_pairs_hook=unique_keys)
    entries.pop("__metadata__", None)
    arrays: Arrays = {}
    for key, entry in entries.items():
        if entry["dtype"] not in _SAFETENSORS_TYPES:
            raise SampleError(f"'{key}' in {path} has the unsupported type {entry['dtype']}.")
        header = Header(tuple(entry["shape"]), _SAFETENSORS_TYPES[entry["dtype"]])
        start, end = map(int, entry["data_offsets"])
        header.check_fits(available - start)
        if start < 0 or end - start != header.nbytes:
            raise ValueError(f"the offsets of '{key}' do not match its shape")
        arrays[key] = FileArray(header, path, 8 + size + start)
    return arrays


def _read_tensor_proto(file: IO[bytes], path: Path) -> Arrays:
    content = _protobuf_bytes(file, path)
    tensor = onnx.TensorProto.FromString(content)
    if tensor.HasField("segment"):  # unused, but it has the number of an optional's tensor
        tensor = onnx.OptionalProto.FromString(content).tensor_value
    return {UNNAMED: _from_proto(tensor, path)}


def _read_sequence_proto(file: IO[bytes], path: Path) -> Arrays:
    sequence = onnx.SequenceProto.FromString(_protobuf_bytes(file, path))
    return {UNNAMED: [_from_proto(tensor, path) for tensor in sequence.tensor_values]}


def proto_name(path: Path) -> str:
    """The name that a .pb file gives its tensor, if any."""
    with reading(path), path.open("rb") as file:
        try:
            return onnx.TensorProto.FromString(_protobuf_bytes(file, path)).name
        except DecodeError:
            return ""


def _protobuf_bytes(file: IO[bytes], path: Path) -> bytes:
    if path.stat().st_size > MAX_SAMPLE_BYTES:
        raise SampleError(f"{path} is larger than the limit of {MAX_SAMPLE_BYTES >> 30} GiB.")
    return file.read()


def _from_proto(tensor: onnx.TensorProto, path: Path) -> Stored:
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise SampleError(f"{path} keeps its values in another file. Save them inside it.")
    if not tensor.data_type or min(tensor.dims, default=0) < 0:
        raise ValueError("it holds no ONNX tensor")
    if math.prod(tensor.dims) > 4 * path.stat().st_size:  # the smallest type has two bits
        raise ValueError(f"it is too short for the shape {list(tensor.dims)}")
    array = onnx.numpy_helper.to_array(tensor)
    # onnx 1.18 gives the bits of a type that numpy lacks, as integers with a named field.
    return MemoryArray(ir.serde.deserialize_tensor(tensor).numpy() if array.dtype.names else array)
