"""The preprocessor_config.json that Hugging Face publishes with a model."""

import json
import math
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from lpconvert.errors import SampleError
from lpconvert.samples.tokenizer import file_beside
from lpconvert.settings.files import read_json

_CLASS_KEYS = ("image_processor_type", "feature_extractor_type")
# Keys about labels, containers and the library itself, which change no input's values.
_IDLE_KEYS = re.compile(
    r"_.*|.*_(type|class|version)|auto_map|.*(label|annotation|mask|format|return_).*|device"
    r"|default_to_square|disable_grouping|do_convert_rgb|ignore_index"
)


def preprocessor_file(model: Path | None) -> Path | None:
    return file_beside(model, "preprocessor_config.json")


class PreprocessorConfig:
    """A key that is null counts as left out, as it does for `transformers`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.values = {key: x for key, x in read_json(path).items() if x is not None}

    def is_for(self, classes: str) -> bool:
        """Whether its processor's name starts with this pattern."""
        return any(re.match(classes, str(self.values.get(key))) for key in _CLASS_KEYS)

    def switch(self, key: str, default: bool) -> bool:
        value = self.values.get(key, default)
        if value not in (True, False):
            raise self.invalid(key, "true or false")
        return bool(value)

    def numbers(self, key: str, default: float, *, above: float = -math.inf) -> tuple[float, ...]:
        value = self.values.get(key, default)
        items = value if isinstance(value, list) and value else [value]
        if not all(type(x) in (int, float) and above < x < math.inf for x in items):
            raise self.invalid(key, "numeric" + f" and above {above:g}" * math.isfinite(above))
        return tuple(map(float, items))

    def number(self, key: str, default: float, *, above: float = -math.inf) -> float:
        first, *others = self.numbers(key, default, above=above)
        if others:
            raise self.invalid(key, "one number")
        return first

    def whole(self, key: str, value: Any) -> int:
        """`value` is the key's own, or a part of it."""
        if type(value) not in (int, float) or not 1 <= value < 1 << 31 or value % 1:
            raise self.invalid(key, "in whole numbers above 0")
        return int(value)

    def invalid(self, key: str, wanted: str) -> SampleError:
        found = json.dumps(self.values.get(key))[:80]
        return SampleError(f"'{key}' in {self.path} must be {wanted}, but it is {found}.")

    def not_applied(self, applied: Collection[str]) -> list[str]:
        """A warning, if any other key asks for something."""
        asked = (key for key, value in self.values.items() if value and key not in applied)
        if not (keys := [key for key in asked if not _IDLE_KEYS.fullmatch(key)]):
            return []
        return [
            f"{self.path} also sets {', '.join(keys)}, which lpconvert does not apply. If the "
            "model depends on that, prepare the samples with --loader."
        ]
