"""Where results go, and the parts of a report that every command fills in alike."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lpconvert.errors import ConfigError
from lpconvert.graph.walk import opset_of
from lpconvert.model_io import LoadedModel, ModelSource, check_destination, path_of, write_text
from lpconvert.report import render
from lpconvert.results import ModelFile, Report
from lpconvert.settings.config import Config
from lpconvert.settings.options import OPTIONS, applies_to
from lpconvert.settings.policy import OpList
from lpconvert.settings.user_code import split_spec


@dataclass(frozen=True)
class Destination:
    model: Path

    @classmethod
    def for_input(
        cls, source: ModelSource, ending: str, output: Path | str | None
    ) -> "Destination":
        """`ending` is such as `fp16.onnx`. An `output` that is a folder gets the default name."""
        path = path_of(source) or Path("model.onnx")
        default = path.with_name(f"{path.stem}.{ending}")
        if output is None:
            return cls(default)
        is_folder = str(output).endswith(os.sep) or Path(output).is_dir()
        return cls(Path(output, default.name) if is_folder else Path(output))

    @property
    def report(self) -> Path:
        return self._sibling("report.json")

    @property
    def failed_model(self) -> Path:
        return self._sibling("failed.onnx")

    @property
    def interrupted_model(self) -> Path:
        return self._sibling("interrupted.onnx")

    @property
    def failed_report(self) -> Path:
        return self._sibling("failed.report.json")

    def _sibling(self, ending: str) -> Path:
        return self.model.with_name(f"{self.model.name.removesuffix('.onnx')}.{ending}")


def input_files(config: Config, model: ModelSource) -> list[Path]:
    """What a command reads besides the model. A plan may be saved over the one that it replays."""
    # Not at the top, since `inspect` reads no samples.
    from lpconvert.samples import data_files, preprocessor_file, tokenizer_file

    settings = config.settings
    files = [*config.files, *settings.custom_ops, settings.scales]
    files += [tokenizer_file(path_of(model), settings.tokenizer), preprocessor_file(path_of(model))]
    files += [settings.plan] * (settings.plan != settings.save_plan)
    files += [split_spec(x)[0] for x in (settings.loader, settings.metric) if isinstance(x, str)]
    for source in (settings.calib, settings.eval):
        if isinstance(source, Path):  # JSON in a folder of samples may be the last run's report
            files += [x for x in data_files(source) if x == source or x.suffix != ".json"]
    return list(filter(None, files))


def check_destinations(paths: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
    """Fail before the long work if a result would replace an input or another result."""
    protected = [path for path in inputs if path is not None]
    seen: set[Path] = set()
    for path in filter(None, paths):
        check_destination(path, protected)
        if path.resolve() in seen:
            raise ConfigError(f"two results would both be written to {path}.")
        seen.add(path.resolve())


def describe_file(file: LoadedModel) -> ModelFile:
    return ModelFile(str(file.path), file.size, file.digest, opset_of(file.model))


def write_reports(report: Report, paths: Iterable[Path]) -> None:
    for path in paths:
        write_text(path, render(report, path.suffix))


def resolved_config(config: Config, command: str) -> dict[str, Any]:
    """Every option that the command takes, with its value after files and defaults, as JSON."""
    names, policy = [name for name in OPTIONS if applies_to(name, command)], config.policy
    resolved = {name: _as_json(getattr(config.settings, name)) for name in names}
    if applies_to("exclude_ops", command):
        resolved["ops"] = {
            str(op_list): sorted(op for op, found in policy.lists.items() if found is op_list)
            for op_list in OpList
        }
        resolved |= {"unlisted": policy.unlisted, "skip_rules": list(policy.skip_rules)}
    return resolved


def _as_json(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, tuple):
        return [_as_json(item) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    return f"<{getattr(value, '__name__', type(value).__name__)}>"
