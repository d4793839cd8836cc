"""The original model, opened together with the samples that it runs on."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx_ir as ir

from lpconvert.errors import ConfigError, ModelError, RunError, SampleError
from lpconvert.evaluate.measure import Yardstick, needs_emulation, open_faithfully
from lpconvert.graph.inference import check_valid
from lpconvert.graph.walk import all_nodes, is_op, opset_of
from lpconvert.model_io import LoadedModel, find_model, load_model
from lpconvert.passes.prepare import prepare
from lpconvert.results import ModelFile
from lpconvert.runtime import Runtime, Session
from lpconvert.samples import Samples, loader_source, open_samples
from lpconvert.samples.options import SampleOptions
from lpconvert.samples.run import first_samples, run_samples
from lpconvert.samples.synthetic import probe_candidates
from lpconvert.settings.options import Settings

_RANDOM_OPS = (
    *("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform"),
    "RandomUniformLike",
)


@dataclass
class Subject:
    file: LoadedModel
    model: ir.Model
    """Prepared. No later stage changes it."""
    runtime: Runtime
    notes: list[str] = field(default_factory=list)
    calib: Samples | None = None
    eval: Samples | None = None
    probes: Samples | None = None
    session: Session | None = None
    not_measured: str = ""
    """Why, if there is nothing to run."""
    own_noise: float = 0.0
    """The noise ratio between two runs of the original, which random ops make differ."""
    is_unfused: bool = False

    def unfuse_quantizers(self) -> None:
        """Run the original's Q/DQ as an emulated model does, free of integer kernels' quirks."""
        is_quantized = any(is_op(node, "DequantizeLinear") for node in all_nodes(self.model.graph))
        if is_quantized and self.session and not needs_emulation(self.model, self.runtime):
            self.session = self.runtime.open(self.model, optimise=self.runtime.provider != "cpu")
            self.is_unfused = self.runtime.provider == "cpu"

    def open_alike(self, rewritten: ir.Model) -> Session:
        """Open an exact rewrite as the original was opened, so that only a mistake shows."""
        if self.is_unfused:
            return self.runtime.open(rewritten, optimise=False)
        return open_faithfully(rewritten, self.runtime)

    def describe(self) -> ModelFile:
        file = self.file
        return ModelFile(str(file.path), file.size, file.digest, opset_of(self.model))


def locate(model: str | os.PathLike[str] | None) -> Path:
    return find_model(Path()) if model is None else Path(model)


def open_subject(path: Path, settings: Settings, *, loader_is_eval: bool = False) -> Subject:
    runtime = Runtime(settings.provider, settings.custom_ops)
    file = load_model(path)
    try:
        notes = [*file.notes, *prepare(file.model)]
        check_valid(file.model)
    except ModelError as error:
        raise ModelError(f"{path} is not a valid model: {error}") from error
    subject = Subject(file, file.model, runtime, notes)
    sources = {"calib": settings.calib, "eval": settings.eval}
    if (loader := settings.loader) is not None:
        role = "eval" if loader_is_eval else "calib"
        if sources[role] is not None:
            raise ConfigError(f"give either --{role} or --loader, not both.")
        sources[role] = loader_source(loader) if isinstance(loader, str) else loader
    subject.calib, subject.eval = (_samples(x, file.model, settings) for x in sources.values())
    if settings.state and subject.calib is None and subject.eval is None:
        raise ConfigError("--state needs samples: add --calib or --eval.")
    if settings.verify:
        runtime.check_available()
        _start(subject, settings)
    else:
        subject.not_measured = "--no-verify was given."
    return subject


def _samples(source: Any, model: ir.Model, settings: Settings) -> Samples | None:
    if source is None:
        return None
    options = SampleOptions(
        batch_size=settings.batch_size,
        state=settings.state,
        image_size=settings.image_size,
        image_mean=settings.image_mean or None,
        image_std=settings.image_std or None,
        image_channels=settings.image_channels,
        image_layout=settings.image_layout,
    )
    return open_samples(source, model, options)


def _start(subject: Subject, settings: Settings) -> None:
    """Load the model and try a sample, so that a misfit shows before the long work."""
    try:
        subject.session = open_faithfully(subject.model, subject.runtime)
    except RunError as error:
        hint = "" if settings.custom_ops else " If it holds custom ops, add --custom-ops LIB."
        if subject.calib is not None or subject.eval is not None:
            raise RunError(f"{subject.file.path}: {error}{hint}") from error
        subject.not_measured = f"{error}{hint}"
        return
    for samples in (subject.calib, subject.eval):
        if samples is not None:
            next(run_samples(subject.session, first_samples(samples, 1)))
    if subject.calib is None:
        _find_probes(subject, subject.session, settings.seed)
    if any(map(_may_be_random, all_nodes(subject.model.graph))):
        subject.own_noise = _own_noise(subject, subject.session)


def _may_be_random(node: ir.Node) -> bool:
    return is_op(node, *_RANDOM_OPS) or (is_op(node, "Dropout") and len(node.inputs) > 2)


def _own_noise(subject: Subject, session: Session) -> float:
    for samples in (subject.calib, subject.eval, subject.probes):
        if samples is not None:
            few = first_samples(samples, 2)
            return Yardstick({}).measure(list(run_samples(session, few)), session, few).noise_ratio
    return 0.0


def _find_probes(subject: Subject, session: Session, seed: int) -> None:
    failure = "none could be made."
    try:
        for feeds in probe_candidates(subject.model, seed):
            try:
                for feed in feeds:
                    session.run(feed)
            except RunError as error:
                failure = str(error)
                continue
            subject.probes = open_samples(feeds, subject.model, SampleOptions())
            return
    except SampleError as error:
        failure = str(error)
    subject.not_measured = f"There are no samples, and no synthetic input ran: {failure}"
