"""Samples as people save them, read lazily and fitted to a model's inputs.

discover, spool   find the records: each is a set of arrays that were stored together
formats, images   read a record's shapes at once, and its values on demand
image_recipe      settles how images are prepared, from the options and the model's config
audio             decodes, resamples and cuts recordings
cutting           decides how a record's arrays make one or more samples
texts, text_feeds read passages of text, and encode them
decoder, passages split each passage into a prompt and single steps
writer            has the original write the ids that an encoder's output lacks
inputs            converts each array to its input's type, or says why it cannot
"""

from lpconvert.samples.collection import Samples
from lpconvert.samples.folders import data_files
from lpconvert.samples.inputs import Feed
from lpconvert.samples.opening import SampleSource, open_feeds, open_samples
from lpconvert.samples.preprocessor import preprocessor_file
from lpconvert.samples.spool import Loader
from lpconvert.samples.tokenizer import tokenizer_file
from lpconvert.samples.writer import generation_file

__all__ = [
    "Feed",
    "Loader",
    "SampleSource",
    "Samples",
    "data_files",
    "generation_file",
    "open_feeds",
    "open_samples",
    "preprocessor_file",
    "tokenizer_file",
]
