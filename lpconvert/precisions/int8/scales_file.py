"""The scales file: what `calibrate` writes and `quantize --scales` reads."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lpconvert.errors import ConfigError
from lpconvert.plan import Precision, Reason
from lpconvert.quant.fp8 import Fp8Params
from lpconvert.quant.qparams import QuantParams
from lpconvert.settings.config import check_version
from lpconvert.settings.files import read_json
from lpconvert.target import Int8Conventions

SCALES_VERSION = 1
SCALES_FORMAT = "lpconvert-scales"
_ZERO_POINTS = {"uint8": range(256), "int8": range(1)}


@dataclass(frozen=True)
class Scales:
    tensors: Mapping[str, QuantParams]
    shapes: Mapping[str, tuple[int, ...]]
    unvaried_inputs: Sequence[str]
    unvaried: frozenset[str]
    """The tensors that were skipped because they never varied."""

    def qparams(self, conventions: Int8Conventions) -> dict[str, QuantParams]:
        """For another target or format than the file's, each scale is chosen again."""
        symmetric = conventions.symmetric
        if conventions.precision is Precision.FP8:
            return {x: Fp8Params.with_room(max(-y.low, y.high)) for x, y in self.tensors.items()}
        return {
            name: qparams
            if qparams.signed == symmetric
            else QuantParams.covering(qparams.low, qparams.high, symmetric=symmetric)
            for name, qparams in self.tensors.items()
        }


def scales_text(content: Mapping[str, Any]) -> str:
    """Indented, but with each list of numbers on one line."""
    text = json.dumps(content, indent=2, allow_nan=False)
    return re.sub(r"\[\n[-+.,\deE\s]+\]", lambda x: json.dumps(json.loads(x[0])), text) + "\n"


def read_scales(file: Path, model_hash: str) -> Scales:
    content = read_json(file)
    if content.get("format") != SCALES_FORMAT or not isinstance(content.get("tensors"), dict):
        raise ConfigError(f"{file} is not a scales file. Write one with lpconvert calibrate.")
    check_version(content, file, SCALES_VERSION)
    if content.get("model_hash") != model_hash:
        raise ConfigError(
            f"{file} was made for another model "
            f"(hash {content.get('model_hash')}, not {model_hash}). "
            "Run lpconvert calibrate again."
        )
    qparams, shapes = {}, {}
    for name, entry in content["tensors"].items():
        try:
            scale, zero_point, dtype = float(entry["scale"]), entry["zero_point"], entry["dtype"]
            if not 1e-38 < scale < 1e36 or zero_point not in _ZERO_POINTS[dtype]:
                raise ValueError
            qparams[name] = QuantParams(scale, int(zero_point), dtype == "int8")
            if entry.get("shape") is not None:
                shapes[name] = tuple(int(size) for size in entry["shape"])
        except (KeyError, TypeError, ValueError, OverflowError):
            raise ConfigError(
                f"{file}: tensor '{name}' needs a positive 'scale', and either "
                "'dtype' uint8 with a 'zero_point' from 0 to 255, or int8 with 0."
            ) from None
    skipped, inputs = content.get("skipped", {}), content.get("unvaried_inputs", [])
    if not isinstance(skipped, dict) or not isinstance(inputs, list):
        raise ConfigError(f"{file}: 'skipped' must be an object, and 'unvaried_inputs' a list.")
    unvaried = frozenset(name for name, why in skipped.items() if why == Reason.NEVER_VARIED)
    return Scales(qparams, shapes, [str(name) for name in inputs], unvaried)
