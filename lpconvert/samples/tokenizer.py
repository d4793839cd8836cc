"""Finding and loading the tokenizer that goes with a model."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from lpconvert.errors import SampleError, brief

_FILE = "tokenizer.json"
_PADDING_TOKENS = ("[PAD]", "<pad>", "<|pad|>", "<|endoftext|>")
# No token is this long on average, so a huge passage need not be encoded whole to be cut.
_MAX_TOKEN_CHARACTERS = 256


class Encoded(NamedTuple):
    ids: list[int]
    types: list[int]
    is_cut: bool


def tokenizer_file(model: Path | None, given: Path | None) -> Path | None:
    if given is not None:
        return given / _FILE if given.is_dir() else given
    return file_beside(model, _FILE)


def file_beside(model: Path | None, name: str) -> Path | None:
    """Or in the folder above. A model in Hugging Face's cache is a link, which is not followed."""
    folders = Path(os.path.abspath(model)).parents[:2] if model else ()  # noqa: PTH100
    return next((x / name for x in folders if os.path.lexists(x / name)), None)


class TextTokenizer:
    """A tokenizer.json, without the padding and truncation that were saved in it."""

    def __init__(self, path: Path | None) -> None:
        if path is None:
            raise SampleError(
                f"text needs a tokenizer, and there is no {_FILE} beside the model or in the "
                "folder above. Add --tokenizer PATH."
            )
        if not path.is_file():
            raise SampleError(f"the tokenizer {path} does not exist.")
        try:
            from tokenizers import Tokenizer
        except ImportError as error:
            raise SampleError(
                "text needs the tokenizers library. Run: pip install 'lpconvert[text]'"
            ) from error
        try:
            saved = json.loads(path.read_bytes())
            plain = json.dumps({**saved, "padding": None, "truncation": None})
            loaded: Any = Tokenizer.from_str(plain)
            # Version 1 encodes only once compiled. transformers holds its users to 0.2x.
            self.compiled = loaded.compile() if hasattr(loaded, "compile") else loaded
            usual = (x for x in map(self.compiled.token_to_id, _PADDING_TOKENS) if x is not None)
            self.padding_id = int((saved.get("padding") or {}).get("pad_id", next(usual, 0)))
            unknown = saved["model"].get("unk_token")
            self.unknown_id: int | None = (
                self.compiled.token_to_id(unknown) if unknown else saved["model"].get("unk_id")
            )
            self._added_ids = {token["id"] for token in saved.get("added_tokens", ())}
        except Exception as error:  # the library raises no class of its own
            raise SampleError(f"cannot read {path} as a {_FILE}: {brief(error, 160)}") from error
        self.path = path

    def largest_ordinary_id(self) -> int:
        """A model may have no rows for the tokens that were added after its training."""
        ids = set(self.compiled.get_vocab(with_added_tokens=False).values())
        return max(ids - self._added_ids, default=0)

    def encode(self, text: str, limit: int) -> Encoded:
        """A cut keeps the special tokens and one token of text, even beyond the limit."""
        start = text[: limit * _MAX_TOKEN_CHARACTERS]
        encoding = self.compiled.encode(start)
        ids, types = encoding.ids, encoding.type_ids
        if (excess := len(ids) - limit) > 0:
            own = self.compiled.encode(start, add_special_tokens=False).ids
            ends = range(len(own), len(ids) + 1)
            end = next(at for at in ends if ids[at - len(own) : at] == own)
            cut = slice(end - min(excess, len(own) - 1), end)
            del ids[cut], types[cut]
        return Encoded(ids, types, excess > 0 or len(start) < len(text))
