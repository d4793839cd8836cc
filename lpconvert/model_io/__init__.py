"""Finding, reading and writing model files, without holding their weights in memory."""

from lpconvert.model_io.atomic import check_destination, write_text
from lpconvert.model_io.find import find_model
from lpconvert.model_io.load import LoadedModel, load_model, model_digest
from lpconvert.model_io.save import StagedModel, stage_model
from lpconvert.model_io.source_file import release_pages
from lpconvert.model_io.tensors import ConvertedTensor, read_chunks

__all__ = [
    "ConvertedTensor",
    "LoadedModel",
    "StagedModel",
    "check_destination",
    "find_model",
    "load_model",
    "model_digest",
    "read_chunks",
    "release_pages",
    "stage_model",
    "write_text",
]
