"""Finding, reading and writing model files, without holding their weights in memory."""

from lpconvert.model_io.atomic import check_destination, write_text
from lpconvert.model_io.find import find_model
from lpconvert.model_io.given_proto import in_memory
from lpconvert.model_io.load import LoadedModel, load_model, model_digest
from lpconvert.model_io.save import MAX_FILE_BYTES, StagedModel, stage_model
from lpconvert.model_io.source_file import ModelInMemory, ModelSource, path_of, release_pages
from lpconvert.model_io.tensors import ConvertedTensor, read_chunks

__all__ = [
    "MAX_FILE_BYTES",
    "ConvertedTensor",
    "LoadedModel",
    "ModelInMemory",
    "ModelSource",
    "StagedModel",
    "check_destination",
    "find_model",
    "in_memory",
    "load_model",
    "model_digest",
    "path_of",
    "read_chunks",
    "release_pages",
    "stage_model",
    "write_text",
]
