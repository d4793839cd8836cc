"""Keep what a search had found when Ctrl-C came. The last finished output and its report stay."""

import shlex
from pathlib import Path

import onnx_ir as ir

from lpconvert.evaluate.budget import size_check
from lpconvert.model_io import LoadedModel, stage_model
from lpconvert.search.greedy import Outcome
from lpconvert.settings.options import Settings


def save_interrupted(
    model: ir.Model, outcome: Outcome, path: Path, source: LoadedModel, settings: Settings
) -> str:
    """`model` is valid, and met the budget in the search. Returns what to tell the user."""
    found = f"The best model so far met the budget on calibration samples{outcome.figure}"
    if settings.dry_run:
        return f"{found}. A dry run does not write it."
    external = settings.external_data or source.has_external_data
    with stage_model(model, path, external_data=external, protect=source.files) as staged:
        limit = settings.max_size
        if limit is not None and not size_check(staged.size / source.size, limit).passed:
            return f"{found}, but is larger than --max-size allows, and was not written."
        staged.commit()
    check = shlex.join(
        ["lpconvert", "compare", *map(str, source.files[:1] or ["MODEL"]), str(path)]
    )
    return f"{found}, and is in {path}. For its final check, run: {check} --eval DATA"
