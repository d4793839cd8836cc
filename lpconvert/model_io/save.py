"""Writing a model: weights stream to temporary files, which are published only on request.

A data file's name holds the hash of its content, so new data never overwrites what the previous
model reads. Renaming the model's file is then the one step that switches from old to new.
"""

import contextlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx
import onnx_ir as ir

from lpconvert.errors import ModelError, OutputError
from lpconvert.model_io import wire
from lpconvert.model_io.atomic import (
    PendingFile,
    check_destination,
    check_replaceable,
    is_among,
    pending_file,
    writing,
)
from lpconvert.model_io.encode import Outline
from lpconvert.model_io.locks import folder_lock
from lpconvert.model_io.parse import parse_model, proto_tensors
from lpconvert.model_io.source_file import SourceFile, digest_of
from lpconvert.model_io.tensors import raw_chunks

# Protobuf's limit, less a margin for readers that add a little to a model.
MAX_FILE_BYTES = (1 << 31) - (1 << 20)


class StagedModel:
    """A model in temporary files. `size` and `digest` describe it under its latest name."""

    def __init__(
        self,
        model: ir.Model,
        destination: Path,
        external_data: bool,
        protect: tuple[Path, ...],
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._destination, self._protect, self._cleanup = destination, protect, cleanup
        self._outline = Outline(model)
        self._data_file: PendingFile | None = None
        pieces = None if external_data and self._outline.weights else self._outline.single_file()
        if pieces is None or sum(map(wire.size_of, pieces)) > MAX_FILE_BYTES:
            self._data_file = self._write(self._outline.data_file())
            pieces = self._graph_file()
        self._model_file = self._write(pieces)

    @property
    def size(self) -> int:
        return sum(file.size for file in self._files())

    @property
    def digest(self) -> str:
        return digest_of([file.hash for file in self._files()])

    def rename(self, destination: Path) -> None:
        """Choose another name in the same folder. With a data file, `size` and `digest` change."""
        if destination.parent.resolve() != self._destination.parent.resolve():
            raise ValueError(f"{destination} is not beside {self._destination}")
        renamed, self._destination = destination.name != self._destination.name, destination
        if renamed and self._data_file is not None:
            with writing(destination):
                self._model_file = self._write(self._graph_file())  # it names its data file

    def commit(self) -> None:
        """Publish the model under its latest name."""
        destination = self._destination
        with writing(destination):
            for file in self._files():
                file.sync()
            with folder_lock(destination.parent):
                check_replaceable(destination, self._protect)
                try:
                    self._publish_data()
                    self._model_file.publish(destination)
                finally:
                    _remove_unused_data(destination, self._protect)

    def _files(self) -> list[PendingFile]:
        return [file for file in (self._model_file, self._data_file) if file is not None]

    def _data_path(self) -> Path:
        assert self._data_file is not None
        return self._destination.with_name(f"{self._destination.name}.{self._data_file.hash}.data")

    def _graph_file(self) -> list[wire.Piece]:
        content = self._outline.graph_file(self._data_path().name)
        if len(content) > MAX_FILE_BYTES:
            raise OutputError(f"cannot write {self._destination}: its graph alone passes 2 GB.")
        return [content]

    def _write(self, pieces: Iterable[wire.Piece]) -> PendingFile:
        file = self._cleanup.enter_context(pending_file(self._destination.parent))
        for piece in pieces:
            for chunk in [piece] if isinstance(piece, bytes) else raw_chunks(piece):
                file.write(chunk)
        return file

    def _publish_data(self) -> None:
        if self._data_file is None:
            return
        path = self._data_path()
        if is_among(path, self._protect) and SourceFile.at(path).hash() == self._data_file.hash:
            return  # the input already keeps these very bytes there
        check_replaceable(path, self._protect)
        self._data_file.publish(path)


@contextlib.contextmanager
def stage_model(
    model: ir.Model, destination: Path, *, external_data: bool, protect: Iterable[Path]
) -> Iterator[StagedModel]:
    """Write `model` beside `destination`. Without a `commit`, nothing of it remains.

    The files in `protect` are never replaced or deleted.
    """
    protect = tuple(protect)
    check_destination(destination, protect)
    with contextlib.ExitStack() as cleanup:
        with writing(destination):
            staged = StagedModel(model, destination, external_data, protect, cleanup)
        yield staged


def _remove_unused_data(destination: Path, protect: tuple[Path, ...]) -> None:
    """Delete this output's data files, except those that a model in the folder still reads."""
    own = re.compile(re.escape(destination.name) + r"\.[0-9a-f]{16}\.data")
    with contextlib.suppress(OSError):  # an unused file does less harm than a failed run
        siblings = list(destination.parent.iterdir())
        unused = {path.name for path in siblings if own.fullmatch(path.name)}
        # The user may have kept a copy of the previous output under another name.
        copies = [path for path in siblings if ".onnx" in path.name and path.suffix != ".data"]
        for path in dict.fromkeys([destination, *copies]):
            if unused and path.is_file():
                unused -= _locations_in(path)
        for path in map(destination.with_name, unused):
            if not is_among(path, protect):
                path.unlink()


def _locations_in(path: Path) -> set[str]:
    try:
        tensors = [tensor for tensor, _ in proto_tensors(parse_model(path)[0], path)]
    except ModelError as error:
        if isinstance(error.__cause__, OSError):
            raise error.__cause__ from None  # it may be a model, so keep whatever it might read
        return set()
    external = [tensor for tensor in tensors if tensor.data_location == onnx.TensorProto.EXTERNAL]
    return {item.value for t in external for item in t.external_data if item.key == "location"}
