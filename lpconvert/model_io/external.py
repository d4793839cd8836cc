"""Finding a tensor's data file, and checking that every tensor has the data that it declares."""

import math
from pathlib import Path, PureWindowsPath

import onnx
import onnx_ir as ir

from lpconvert.errors import ModelError
from lpconvert.model_io.identify import LFS_POINTER, START_BYTES, identify
from lpconvert.model_io.parse import OWN_FILE
from lpconvert.model_io.source_file import ModelSource, SourceFile, StoredBytes


class DataFiles:
    """The data files of one model, each opened when a tensor first names it."""

    def __init__(self, path: ModelSource, model_file: StoredBytes) -> None:
        self._path = path
        self._by_location = {OWN_FILE: model_file}

    def __getitem__(self, location: str) -> StoredBytes:
        if location not in self._by_location:
            try:
                self._by_location[location] = SourceFile.at(self._find(location))
            except (OSError, RuntimeError) as error:  # RuntimeError: a loop of links
                raise ModelError(f"cannot read the data of {self._path}: {error}") from error
        return self._by_location[location]

    def all(self) -> list[StoredBytes]:
        """The model's own file, then its data files in the order of their first use."""
        return list(dict.fromkeys(self._by_location.values()))

    def external(self) -> dict[str, StoredBytes]:
        return {name: file for name, file in self._by_location.items() if name != OWN_FILE}

    def locate(self, tensor: onnx.TensorProto) -> tuple[StoredBytes, int, int]:
        """The file, offset and size of an external tensor's bytes."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        size = math.ceil(_count(tensor, self._path) * _numeric_type(tensor, self._path).itemsize)
        try:
            offset, length = int(entries.get("offset") or 0), int(entries.get("length") or 0)
        except ValueError:
            offset = length = -1
        if offset < 0 or length < 0 or not isinstance(entries.get("location"), str):
            raise _bad_tensor(tensor, self._path, "has no valid location, offset and length")
        if length not in (0, size):  # zero is how some exporters say "unknown"
            raise _wrong_size(tensor, self._path, length, size, "bytes")
        file = self[entries["location"]]
        if offset + size > file.size:
            raise self._too_short(file, tensor.name, offset + size)
        return file, offset, size

    def _find(self, location: str) -> Path:
        assert isinstance(self._path, Path)  # a model in memory has no external data
        spelled = PureWindowsPath(location)  # which takes either kind of slash
        if spelled.anchor or ".." in spelled.parts or "\0" in location:
            raise ModelError(
                f"{self._path} keeps its data at {location!r}, which is outside the model's "
                "folder. Save the model again with its data beside it."
            )
        # A link to a model need not come with links to its data.
        folders = [self._path.parent, self._path.resolve().parent]
        places = [folder.joinpath(*spelled.parts) for folder in folders]
        found = next((place for place in places if place.is_file()), None)
        if found is None:
            raise ModelError(
                f"{self._path} keeps its weights in the external data file {location!r}, "
                "which is missing. Copy that file into the model's folder."
            )
        allowed = [folders[0].resolve(), folders[1], *_cache_stores(folders[0].resolve())]
        if not any(found.resolve().is_relative_to(folder) for folder in allowed):
            raise ModelError(
                f"{found} is a link to {found.resolve()}, which is outside the model's folder. "
                "Copy the data file beside the model."
            )
        return found

    def _too_short(self, file: StoredBytes, name: str, needed: int) -> ModelError:
        assert isinstance(file, SourceFile)
        what = identify(file.read(0, min(file.size, START_BYTES)).tobytes())
        if what is not LFS_POINTER:
            what = (
                f"too short: it has {file.size:,} bytes, but tensor '{name}' ends at byte "
                f"{needed:,}. Copy or download it again."
            )
        return ModelError(f"the external data file {file.path} is {what}")


def check_inline(tensor: onnx.TensorProto, path: ModelSource) -> None:
    """Refuse a tensor whose stored values do not fill its shape."""
    count = _count(tensor, path)
    if tensor.data_type == onnx.TensorProto.STRING:
        found, needed, unit = len(tensor.string_data), count, "strings"
    else:
        dtype = _numeric_type(tensor, path)
        if tensor.HasField("raw_data"):
            found, needed, unit = len(tensor.raw_data), math.ceil(count * dtype.itemsize), "bytes"
        else:
            found = len(getattr(tensor, onnx.helper.tensor_dtype_to_field(tensor.data_type)))
            needed, unit = _list_length(count, dtype), "values"
    if found != needed:
        raise _wrong_size(tensor, path, found, needed, unit)


def _list_length(count: int, dtype: ir.DataType) -> int:
    if dtype in (ir.DataType.COMPLEX64, ir.DataType.COMPLEX128):
        return 2 * count
    return math.ceil(count * dtype.itemsize) if dtype.bitwidth in (2, 4) else count


def _cache_stores(folder: Path) -> list[Path]:
    """Where the Hugging Face cache keeps the content of the files in a snapshot."""
    return [
        store / "blobs"
        for snapshots in folder.parents
        if snapshots.name == "snapshots" and "--" in snapshots.parent.name
        for store in (snapshots.parent, snapshots.parent.parent)
    ]


def _count(tensor: onnx.TensorProto, path: ModelSource) -> int:
    if min(tensor.dims, default=0) < 0 or math.prod(filter(None, tensor.dims)) >= 1 << 56:
        raise _bad_tensor(tensor, path, f"has the impossible shape {list(tensor.dims)}")
    return math.prod(tensor.dims)


def _numeric_type(tensor: onnx.TensorProto, path: ModelSource) -> ir.DataType:
    try:
        dtype = ir.DataType(tensor.data_type)
    except ValueError:
        dtype = ir.DataType.UNDEFINED
    if dtype in (ir.DataType.UNDEFINED, ir.DataType.STRING):
        raise _bad_tensor(tensor, path, f"has the unusable data type {tensor.data_type}")
    return dtype


def _wrong_size(
    tensor: onnx.TensorProto, path: ModelSource, found: int, needed: int, unit: str
) -> ModelError:
    problem = f"holds {found:,} {unit}, but its shape {list(tensor.dims)} needs {needed:,}"
    return _bad_tensor(tensor, path, problem)


def _bad_tensor(tensor: onnx.TensorProto, path: ModelSource, problem: str) -> ModelError:
    return ModelError(f"{path} is damaged: tensor '{tensor.name}' {problem}. Export it again.")
