"""A stamp beside each output records what it was made from, and what was written.

Stamps hold hashes of content, and neither times nor absolute paths, so they survive a fresh
checkout and a CI cache. A stamp that is missing, damaged or of another version only means work.
"""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import xxhash

from lpconvert.commands.destinations import resolved_config
from lpconvert.errors import LpconvertError
from lpconvert.jobs.expand import Job
from lpconvert.model_io import model_digest, write_text
from lpconvert.model_io.source_file import SourceFile, digest_of
from lpconvert.report import from_json
from lpconvert.results import Report
from lpconvert.samples import data_files, generation_file, preprocessor_file, tokenizer_file
from lpconvert.settings.user_code import split_spec
from lpconvert.version import versions

STAMP_VERSION = 1
_FORMAT = "lpconvert-stamp"
# Where the work is done changes no result, and the stamp lists the results by itself.
_NOT_INPUTS = ("jobs", "scheduler", "dry_run", "config", "output", "report", "save_plan")


class Fingerprints:
    """Hashes all that jobs read. Samples and models that they share are read once."""

    def __init__(self) -> None:
        self._files: dict[Path, str] = {}
        self._models: dict[Path, str] = {}

    def of(self, job: Job) -> str | None:
        """None if an input cannot be read. The conversion then says why."""
        try:
            inputs = self._inputs(job)
        except (LpconvertError, OSError):
            return None
        return xxhash.xxh3_128_hexdigest(json.dumps(inputs, sort_keys=True).encode())

    def _inputs(self, job: Job) -> dict[str, Any]:
        if job.model not in self._models:
            self._models[job.model] = model_digest(job.model)
        settings = job.config.settings
        # This covers config files too, by the op lists and options that they resolve to.
        options = resolved_config(job.config, job.command)
        for name in ("calib", "eval"):
            if (source := getattr(settings, name)) is not None:
                options[name] = self._tree(source, data_files(source))
        for name in ("loader", "metric"):
            if (spec := getattr(settings, name)) is not None:
                file, function = split_spec(spec)
                options[name] = [self._file(file), function]
        for name in ("plan", "scales"):
            if (file := getattr(settings, name)) is not None:
                options[name] = self._file(file)
        beside = tokenizer_file(job.model, settings.tokenizer), generation_file(job.model)
        options["tokenizer"] = [self._file(x) for x in beside if x and x.is_file()]
        if (config := preprocessor_file(job.model)) and config.is_file():
            options["preprocessor"] = self._file(config)
        options["custom_ops"] = [self._file(library) for library in settings.custom_ops]
        return {
            "command": job.command,
            "model": self._models[job.model],
            "options": {name: value for name, value in options.items() if name not in _NOT_INPUTS},
            "depends_on": [self._tree(path, _files_under(path)) for path in job.depends_on],
            "versions": {name: x for name, x in versions().items() if name != "python"},
        }

    def _tree(self, root: Path, files: Iterable[Path]) -> dict[str, str]:
        return {path.relative_to(root).as_posix(): self._file(path) for path in files}

    def _file(self, path: Path) -> str:
        if path not in self._files:
            self._files[path] = _hash(path)
        return self._files[path]


def write_stamp(job: Job, fingerprint: str) -> None:
    write_text(_stamp_path(job), json.dumps(_stamp(job, fingerprint), indent=2) + "\n")


def previous_report(job: Job, fingerprint: str) -> Report | None:
    """The last run's report, if it had the same inputs and all that it wrote is intact."""
    try:
        stored = json.loads(_stamp_path(job).read_bytes())
        if stored["inputs"] != fingerprint or stored != _stamp(job, fingerprint):
            return None
        return from_json(job.destination.report.read_text(encoding="utf-8"))
    except (LpconvertError, OSError, ValueError, TypeError, KeyError, RecursionError):
        return None


def _stamp(job: Job, fingerprint: str) -> dict[str, Any]:
    model = job.destination.model
    results = {
        Path(os.path.relpath(path, model.parent)).as_posix(): (
            model_digest(path) if path == model else _hash(path)
        )
        for path in job.results
    }
    return {"format": _FORMAT, "version": STAMP_VERSION, "inputs": fingerprint, "results": results}


def _stamp_path(job: Job) -> Path:
    model = job.destination.model
    return model.with_name(f".{model.stem}.stamp.json")


def _files_under(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return [x for x in path.rglob("*") if x.is_file() and "__pycache__" not in x.parts]


def _hash(path: Path) -> str:
    return digest_of([SourceFile.at(path).hash()])
