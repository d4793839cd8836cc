"""The original model, opened together with the samples that it runs on."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from lpconvert.errors import ConfigError, ModelError, RunError, SampleError
from lpconvert.evaluate.measure import MetricSettings
from lpconvert.evaluate.session import needs_emulation, open_faithfully
from lpconvert.graph.inference import check_valid
from lpconvert.graph.op_traits import CONTROL_FLOW, RANDOM_DRAWS
from lpconvert.graph.walk import nodes_of, opset_of
from lpconvert.model_io import LoadedModel, find_model, load_model
from lpconvert.passes.prepare import prepare
from lpconvert.plan import Precision
from lpconvert.results import ModelFile
from lpconvert.runtime import Runtime, Session
from lpconvert.samples import Loader, Samples, open_samples
from lpconvert.samples.run import first_samples, run_samples
from lpconvert.samples.synthetic import probe_candidates
from lpconvert.settings.options import SampleOptions, Settings


@dataclass
class ReferenceModel:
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
        is_quantized = nodes_of(self.model, "DequantizeLinear")
        if is_quantized and self.session and not needs_emulation(self.model, self.runtime):
            self.session = self.runtime.open(self.model, optimise=self.runtime.provider != "cpu")
            self.is_unfused = self.runtime.provider == "cpu"

    def check_valid(self, converted: ir.Model) -> None:
        check_valid(converted)

    def open_alike(self, rewritten: ir.Model) -> Session:
        """Open an exact rewrite as the original was opened, so that only a mistake shows."""
        if self.is_unfused:
            return self.runtime.open(rewritten, optimise=False)
        return open_faithfully(rewritten, self.runtime)


def describe_file(file: LoadedModel) -> ModelFile:
    return ModelFile(str(file.path), file.size, file.digest, opset_of(file.model))


def locate(model: str | os.PathLike[str] | None) -> Path:
    return find_model(Path()) if model is None else Path(model)


def open_reference(
    path: Path, settings: Settings, precision: Precision | None, *, loader_is_eval: bool = False
) -> ReferenceModel:
    """`precision` is what the model is to be converted to; None where it is only compared."""
    runtime = Runtime(settings.provider, settings.custom_ops)
    file = load_model(path)
    try:
        notes = [*file.notes, *prepare(file.model)]
        check_valid(file.model)
    except ModelError as error:
        raise ModelError(f"{path} is not a valid model: {error}") from error
    reference = ReferenceModel(file, file.model, runtime, notes)
    sources = {"calib": settings.calib, "eval": settings.eval}
    if (loader := settings.loader) is not None:
        role = "eval" if loader_is_eval else "calib"
        if sources[role] is not None:
            raise ConfigError(f"give either --{role} or --loader, not both.")
        sources[role] = Loader(loader) if isinstance(loader, str) else loader
    reference.calib, reference.eval = (
        None if source is None else open_samples(source, file.model, settings.only(SampleOptions))
        for source in sources.values()
    )
    if settings.state and reference.calib is None and reference.eval is None:
        raise ConfigError("--state needs samples: add --calib or --eval.")
    if settings.verify:
        runtime.check_available()
        _start(reference, settings, precision)
    else:
        reference.not_measured = "--no-verify was given."
    return reference


def _start(reference: ReferenceModel, settings: Settings, precision: Precision | None) -> None:
    """Load the model and try a sample, so that a misfit shows before the long work."""
    try:
        reference.session = open_faithfully(reference.model, reference.runtime)
    except RunError as error:
        hint = "" if settings.custom_ops else " If it holds custom ops, add --custom-ops LIB."
        if reference.calib is not None or reference.eval is not None:
            raise RunError(f"{reference.file.path}: {error}{hint}") from error
        reference.not_measured = f"{error}{hint}"
        return
    for samples in (reference.calib, reference.eval):
        if samples is not None:
            next(run_samples(reference.session, first_samples(samples, 1)))
    # Samples may leave a branch untaken, whose range and fusions only probes can then check.
    has_branches = precision is not None and bool(nodes_of(reference.model, *CONTROL_FLOW))
    if reference.calib is None or precision is Precision.FP16 or has_branches:
        _find_probes(reference, reference.session, settings.seed)
    may_train = any(len(node.inputs) > 2 for node in nodes_of(reference.model, "Dropout"))
    if may_train or nodes_of(reference.model, *RANDOM_DRAWS, "Multinomial"):
        reference.own_noise = _own_noise(reference, reference.session)


def _own_noise(reference: ReferenceModel, session: Session) -> float:
    for samples in (reference.calib, reference.eval, reference.probes):
        if samples is not None:
            few = first_samples(samples, 2)
            first_run = list(run_samples(session, few))
            return MetricSettings({}).measure(first_run, session, few).noise_ratio
    return 0.0


def _find_probes(reference: ReferenceModel, session: Session, seed: int) -> None:
    failure = "none could be made."
    try:
        for feeds in probe_candidates(reference.model, seed):
            try:
                for feed in feeds:
                    session.run(feed)
            except RunError as error:
                failure = str(error)
                continue
            reference.probes = open_samples(feeds, reference.model, SampleOptions())
            return
    except SampleError as error:
        failure = str(error)
    if reference.calib is None:
        reference.not_measured = f"There are no samples, and no synthetic input ran: {failure}"
