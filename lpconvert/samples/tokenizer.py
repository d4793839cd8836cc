"""Finding and loading the tokenizer that goes with a model."""

import os
from pathlib import Path
from typing import Any

from lpconvert.errors import SampleError, brief

_FILE = "tokenizer.json"
_PADDING_TOKENS = ("[PAD]", "<pad>", "<|pad|>", "<|endoftext|>")
# No token is this long on average, so a huge passage need not be encoded whole to be cut.
_MAX_TOKEN_CHARACTERS = 256


def tokenizer_file(model: Path | None, given: Path | None) -> Path | None:
    """Links are not followed: a model in Hugging Face's cache is one, into a folder of blobs."""
    if given is not None:
        return given / _FILE if given.is_dir() else given
    folders = Path(os.path.abspath(model)).parents[:2] if model else ()  # noqa: PTH100
    return next((x / _FILE for x in folders if os.path.lexists(x / _FILE)), None)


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
            from tokenizers import Tokenizer, Truncation
        except ImportError as error:
            raise SampleError(
                "text needs version 1 of the tokenizers library. Run: pip install 'lpconvert[text]'"
            ) from error
        try:
            loaded = Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
            padding, loaded.padding, loaded.truncation = loaded.padding, None, None
            self.compiled = loaded.compile()
        except (OSError, ValueError) as error:
            raise SampleError(f"cannot read {path} as a {_FILE}: {brief(error, 160)}") from error
        self.path, self._truncation = path, Truncation
        usual = (x for x in map(self.compiled.token_to_id, _PADDING_TOKENS) if x is not None)
        self.padding_id: int = padding.pad_id if padding else next(usual, 0)
        self.ordinary_tokens = len(
            self.compiled.get_vocab(with_added_tokens=False).keys()
            - {token.content for token in self.compiled.added_tokens.values()}
        )

    def encode(self, text: str, limit: int) -> tuple[Any, bool]:
        """The encoding, and whether it was cut. A cut keeps the special tokens at the end."""
        start = text[: limit * _MAX_TOKEN_CHARACTERS]
        if len(encoding := self.compiled.encode(start)) <= limit:
            return encoding, len(start) < len(text)
        return self.compiled.encode(start, truncation=self._truncation(max_length=limit)), True
