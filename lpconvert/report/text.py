"""Numbers as people read them, and users' text made safe to show."""

import glob
import math
import re
import shlex
import unicodedata

NOTHING = "-"

# Controls, format characters such as bidi overrides, surrogates, and line and paragraph breaks.
_HIDDEN_CATEGORIES = {"Cc", "Cf", "Cs", "Zl", "Zp"}
_NOT_IN_XML = "\ufffe\uffff"
# An underscore inside a word is never emphasis, and node names are full of them.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|~&#$!]|(?<![^\W_])_|_(?![^\W_])")
# What forges turn into links, mentions and emoji even when it is escaped.
_MARKDOWN_MAGIC = re.compile(r"@(?=\w)|:(?=//|[\w+-]+:)|(?<=www)\.|\\#(?=\d)", re.IGNORECASE)
_MARKDOWN_BLOCK = re.compile(r"^(\s*\d*)([-+=]|(?<=\d)[.)](?=\s|$))")
_EMPTY_COMMENT = "<!---->"


def _is_hidden(character: str) -> bool:
    return unicodedata.category(character) in _HIDDEN_CATEGORIES or character in _NOT_IN_XML


def plain(text: str) -> str:
    """One line, with control characters, terminal escapes and bidi overrides spelt out."""
    if text.isprintable():
        return text
    return "".join(ascii(x)[1:-1] if _is_hidden(x) else x for x in text)


def markdown_text(text: str) -> str:
    """Markdown that shows `text` as it is, in a paragraph or in a table cell."""
    escaped = _MARKDOWN_SYNTAX.sub(r"\\\g<0>", plain(text).strip())
    escaped = _MARKDOWN_MAGIC.sub(rf"\g<0>{_EMPTY_COMMENT}", escaped)
    return _MARKDOWN_BLOCK.sub(lambda marker: f"{marker[1]}\\{marker[2]}", escaped)


def exclude_flag(node: str) -> str:
    """The flag, quoted for a POSIX shell, that keeps this node in fp32."""
    pattern = "".join("?" if _is_hidden(x) else x for x in glob.escape(f"/{node}")[1:])
    return f"--exclude-nodes {shlex.quote(pattern)}"


def decibels(value: float | None) -> str:
    return NOTHING if value is None else f"{value:z.1f} dB"


def number(value: float | None) -> str:
    return NOTHING if value is None else f"{value:.3g}"


def percent(share: float | None) -> str:
    """Rounded down, so that only full agreement reads as 100%."""
    if share is None or not math.isfinite(share):
        return NOTHING
    return f"{math.floor(share * 1000 + 1e-9) / 10:g}%"


def file_size(size_bytes: int) -> str:
    for unit, scale in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if size_bytes >= scale:
            return f"{size_bytes / scale:.1f} {unit}"
    return f"{size_bytes} B"
