"""From a job file's entries to jobs: one conversion each, with every path settled."""

import glob
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lpconvert.commands.destinations import Destination
from lpconvert.errors import ConfigError, LpconvertError
from lpconvert.jobs.job_file import COMMAND_OF, Entry
from lpconvert.model_io.find import OUTPUT_ENDINGS
from lpconvert.settings.config import Config, resolve_config
from lpconvert.settings.options import OPTIONS, applies_to, kind_of


@dataclass(frozen=True)
class Job:
    model: Path
    precision: str
    config: Config
    depends_on: tuple[Path, ...] = ()
    error: str | None = None
    """Why it cannot even start. That is this job's failure, and the others still run."""

    @property
    def command(self) -> str:
        return COMMAND_OF[self.precision]

    @property
    def destination(self) -> Destination:
        ending = f"{self.precision}.onnx"
        return Destination.for_input(self.model, ending, self.config.settings.output)

    @property
    def results(self) -> list[Path]:
        """The files that it writes when it succeeds, external data apart."""
        settings, to = self.config.settings, self.destination
        paths = [to.model, to.report, *settings.report, settings.save_plan]
        return list(dict.fromkeys(filter(None, paths)))


@dataclass(frozen=True)
class Flags:
    """What the command line sets for every job."""

    plan_folder: Path | None = None
    save_plan_folder: Path | None = None
    dry_run: bool = False

    def options(self) -> dict[str, Any]:
        folders = {"plan": self.plan_folder, "save_plan": self.save_plan_folder}
        plans = {k: x / "{name}.{precision}.plan.json" for k, x in folders.items() if x is not None}
        return plans | ({"dry_run": True} if self.dry_run else {})


def plan_jobs(entries: Sequence[Entry], file: Path, flags: Flags) -> list[Job]:
    found = [pair for entry in entries for pair in _jobs_of(entry, file.parent, flags)]
    jobs = [job for job, _ in found if job.error is None]
    outputs = {job.destination.model.resolve() for job in jobs if not _replaces_itself(job)}
    # An output with a name of the user's choosing is found by the next run's glob.
    return [job for job, is_globbed in found if not (is_globbed and job.model.resolve() in outputs)]


def check_collisions(jobs: Sequence[Job], file: Path, summaries: Iterable[Path]) -> None:
    """Jobs run in any order, so none may write what another reads or writes."""
    jobs = [job for job in jobs if job.error is None]
    inputs = {path.resolve() for path in (file, *(job.model for job in jobs))}
    results = [(path, f"{x.model} in {x.precision}") for x in jobs for path in x.results]
    writers: dict[Path, str] = {}
    for path, writer in [*results, *((path, "--report") for path in summaries)]:
        place = path.resolve()
        if place in inputs:
            raise ConfigError(f"{file}: {writer} would write {path}, which is an input.")
        if place in writers:
            raise ConfigError(
                f"{file}: {writers[place]} and {writer} would both write {path}. Give each its "
                "own 'output_dir', or put {name} and {precision} in the path."
            )
        writers[place] = writer


def _replaces_itself(job: Job) -> bool:
    return job.destination.model.resolve() == job.model.resolve()


def _jobs_of(entry: Entry, folder: Path, flags: Flags) -> Iterator[tuple[Job, bool]]:
    """Each job, and whether a glob found its model."""
    pattern = os.path.expanduser(entry.pattern)  # noqa: PTH111 (Path's own raises on `~typo`)
    named = folder / pattern
    is_glob = glob.escape(pattern) != pattern and not named.exists()
    models = _matches(pattern, folder) if is_glob else {named: Path(named.stem)}
    if not models or named.is_dir():
        error = f"{named} is a folder. Write {named / '*.onnx'}." if models else "no model matches."
        yield from ((Job(named, x, Config(), error=error), False) for x in entry.options)
        return
    for model, name in models.items():
        for precision, options in entry.options.items():
            yield _job(model, name, precision, options, flags), is_glob


def _matches(pattern: str, folder: Path) -> dict[Path, Path]:
    """Each model, and its name: its path below the pattern's fixed folders, without `.onnx`."""
    parts = Path(pattern).parts
    fixed = len(list(itertools.takewhile(lambda part: glob.escape(part) == part, parts)))
    # Unlike Path.glob, this takes absolute patterns, and passes over hidden files and folders.
    paths = sorted(map(Path, glob.glob(pattern, root_dir=folder, recursive=True)))  # noqa: PTH207
    return {
        folder / path: Path(*path.parts[fixed:]).with_suffix("")
        for path in paths
        if path.suffix.lower() == ".onnx"
        and not path.name.lower().endswith(OUTPUT_ENDINGS)
        and not (folder / path).is_dir()
    }


def _job(model: Path, name: Path, precision: str, written: Mapping[str, Any], flags: Flags) -> Job:
    command = COMMAND_OF[precision]
    forced = {key: value for key, value in flags.options().items() if applies_to(key, command)}
    if applies_to("format", command):
        forced["format"] = precision
    options = {
        key: _filled(value, name, precision) if _names_files(key) else value
        for key, value in {**written, **forced}.items()
    }
    folder, depends_on = options.pop("output_dir", None), options.pop("depends_on", ())
    if folder is not None:
        options.setdefault("output", folder / f"{name}.{precision}.onnx")
    job = Job(model, precision, Config(), depends_on)
    try:
        return replace(job, config=resolve_config(command, options))
    except LpconvertError as error:
        return replace(job, error=str(error))


def _names_files(key: str) -> bool:
    return key in ("loader", "metric") or key not in OPTIONS or kind_of(key).is_path


def _filled(value: Any, name: Path, precision: str) -> Any:
    if isinstance(value, tuple):
        return tuple(_filled(item, name, precision) for item in value)
    return type(value)(str(value).replace("{precision}", precision).replace("{name}", str(name)))
