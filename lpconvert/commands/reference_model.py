"""The original model, opened together with the samples that it runs on."""

import functools
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field

import onnx_ir as ir

from lpconvert.analysis.float_formats import HALF_FORMATS
from lpconvert.analysis.main_type import main_type
from lpconvert.analysis.runtime_versions import unmet_needs
from lpconvert.analysis.wide_offsets import offset_arithmetic
from lpconvert.commands.as_written import OpenedFile, open_as_written, open_with_exact_inputs
from lpconvert.commands.old_versions import refuse_known_faults, require_onnx, require_runtime
from lpconvert.errors import ConfigError, ModelError, RunError, SampleError
from lpconvert.evaluate.budget import FP32_SQNR_DB
from lpconvert.evaluate.measure import MetricSettings
from lpconvert.evaluate.session import check_loads, needs_emulation, open_faithfully
from lpconvert.graph.checker import Complaint, complaints
from lpconvert.graph.inference import check_valid
from lpconvert.graph.op_traits import CONTROL_FLOW, RANDOM_DRAWS
from lpconvert.graph.walk import ENDLESS, HALF_TYPES, is_tensor_of, nodes_of
from lpconvert.model_io import LoadedModel, ModelSource, load_model, path_of
from lpconvert.passes.exact_block_products import exact_block_products, has_block_products
from lpconvert.passes.prepare import prepare
from lpconvert.passes.published_types import (
    remove_idle_casts,
    restore_interface,
    store_narrow,
    to_fp32,
)
from lpconvert.plan import Precision
from lpconvert.progress import stage
from lpconvert.results import SamplesRead
from lpconvert.runtime import Runtime, Session, installation_notes
from lpconvert.samples import Loader, Samples, open_samples
from lpconvert.samples.find_probes import find_probes
from lpconvert.samples.run import first_calls, first_samples, run_samples
from lpconvert.settings.options import SampleOptions, Settings

_TYPE_OF = {precision: half.dtype for precision, half in HALF_FORMATS.items()}
_OTHER_CALLS = {
    1: "The original does not run on a prompt, so it was given one token at a time.",
    ENDLESS: "The original does not run on its own cache, so each sample was given in one call.",
}


@dataclass
class ReferenceModel:
    file: LoadedModel
    model: ir.Model
    """Prepared, and in fp32 if it is to leave its published type. No later stage changes it."""
    runtime: Runtime
    precision: Precision | None = None
    """What it is to be converted to."""
    notes: list[str] = field(default_factory=list)
    complaints: Collection[Complaint] = ()
    """What onnx's checker says about the original, and may therefore say about a result."""
    published_type: ir.DataType | None = None
    """The type that `model` no longer has."""
    calib: Samples | None = None
    eval: Samples | None = None
    sources: dict[str, SamplesRead] = field(default_factory=dict)
    probes: Samples | None = None
    session: Session | None = None
    """Runs the user's file, and not `model`."""
    not_measured: str = ""
    """Why, if there is nothing to run."""
    own_noise: float = 0.0
    """The noise ratio between two runs of the original, which random ops make differ."""
    is_unfused: bool = False
    has_exact_inputs: bool = False

    @property
    def prepared(self) -> ir.Model:
        """In its published types."""
        return self.file.model

    def open_original(self, *, optimise: bool = True) -> OpenedFile:
        # A conversion does not repeat fp16's rounding, so a figure should not hold it either.
        emulate = self.published_type != ir.DataType.FLOAT16
        return open_as_written(self.file.path, self.runtime, optimise=optimise, emulate=emulate)

    def open_for_timing(self, runtime: Runtime) -> Session:
        """In fp32 and on one thread. A file's weights load in half the memory of a model's."""
        if self.published_type is None:
            with suppress(RunError):  # only a copy loads
                return runtime.open_file(self.file, threads=1)
        return runtime.open(self.model, threads=1)

    def unfuse_quantizers(self, *, beside_half: bool = False) -> None:
        """Run the original's Q/DQ as an emulated model does, free of integer kernels' quirks.

        Beside a 16-bit model, that goes for its block-wise products too.
        """
        is_quantized = nodes_of(self.model, "DequantizeLinear")
        in_blocks = beside_half and has_block_products(self.model)
        if not (is_quantized or in_blocks) or not self.session or self.runtime.is_gpu:
            return
        if needs_emulation(self.model, self.runtime):
            return
        self.is_unfused, self.has_exact_inputs = True, in_blocks
        if in_blocks:
            self.session = open_with_exact_inputs(self.file.path, self.runtime)
        else:
            self.session = self.open_original(optimise=False).session

    def check_valid(self, converted: ir.Model) -> None:
        check_valid(converted, self.complaints)

    def open_alike(self, rewritten: ir.Model) -> Session:
        """Open an exact rewrite as the original was opened, so that only a mistake shows."""
        if self.has_exact_inputs:
            rewritten = exact_block_products(rewritten)
        if self.is_unfused:
            return self.runtime.open(rewritten, optimise=False)
        return open_faithfully(rewritten, self.runtime)

    def coarsest(self, precision: Precision) -> Precision:
        """Whose default budget applies. No result comes closer to bf16 than its own rounding."""
        is_finer = precision is Precision.FP16 and self.published_type == ir.DataType.BFLOAT16
        return Precision.BF16 if is_finer else precision

    def as_published(self, result: ir.Model, *, is_converted: bool) -> ir.Model:
        """A result made from `model`, with the original's interface and no weight widened."""
        if self.published_type is None:
            return result
        if not is_converted:
            return self.prepared
        result = result.clone()
        if self.published_type in HALF_TYPES:
            store_narrow(result, self.published_type)
        restore_interface(result, self.prepared)
        return result


@stage("Loading")
def open_reference(
    path: ModelSource,
    settings: Settings,
    precision: Precision | None,
    *,
    loader_is_eval: bool = False,
) -> ReferenceModel:
    """`precision` is what the model is to be converted to; None where it is only compared."""
    runtime = Runtime(settings.provider, settings.custom_ops)
    file = load_model(path)
    require_onnx(file.model, str(path))
    try:
        as_written = complaints(file.model)
        notes = [*installation_notes(), *file.notes, *prepare(file.model)]
    except ModelError as error:
        raise ModelError(f"{path} is not a valid model: {error}") from error
    reference = ReferenceModel(file, file.model, runtime, precision, notes)
    _tolerate(reference, as_written, complaints(file.model))
    _leave_published_type(reference)
    sources = {"calib": settings.calib, "eval": settings.eval}
    if (loader := settings.loader) is not None:
        role = "eval" if loader_is_eval else "calib"
        if sources[role] is not None:
            raise ConfigError(f"give either --{role} or --loader, not both.")
        sources[role] = Loader(loader) if isinstance(loader, str) else loader
    options = settings.only(SampleOptions)
    original = functools.cache(lambda: reference.open_original().session)
    reference.calib, reference.eval = (
        None
        if source is None
        else open_samples(source, file.model, options, path_of(path), original)
        for source in sources.values()
    )
    original.cache_clear()
    opened = {role: x for role in sources if (x := getattr(reference, role)) is not None}
    reference.notes += dict.fromkeys(note for x in opened.values() for note in x.notes)
    reference.sources = {role: x.origin for role, x in opened.items() if x.origin}
    if settings.state and reference.calib is None and reference.eval is None:
        raise ConfigError("--state needs samples: add --calib or --eval.")
    if settings.verify:
        runtime.check_available()
        _start(reference, settings)
    else:
        reference.not_measured = "--no-verify was given."
    for role, samples in ("calibration", reference.calib), ("evaluation", reference.eval):
        if samples is not None and samples.leaves_cache_untried:
            reference.notes.append(
                f"No {role} sample has a step that reads what an earlier step put in the cache, so "
                "they say little of how the model generates. Give longer ones, or a filled cache."
            )
    return reference


def _tolerate(
    reference: ReferenceModel, as_written: list[Complaint], remaining: list[Complaint]
) -> None:
    """Where a complaint remains after `prepare`, ONNX Runtime decides whether it is a fault."""
    if remaining:
        require_runtime(reference.prepared, str(reference.file.path), reference.runtime, None)
        try:
            check_loads(reference.prepared, reference.runtime, None)
        except RunError as error:
            raise ModelError(
                f"{reference.file.path} is not a valid model: {remaining[0].text} {error}"
            ) from error
    reference.complaints = found = list(dict.fromkeys([*as_written, *remaining]))
    if found:
        more = f" (and {len(found) - 1} more)" if len(found) > 1 else ""
        reference.notes.append(
            f"onnx's checker objects to the original{more}: {found[0].text.rstrip('.')}."
            + " ONNX Runtime loads it, but other runtimes may refuse it and the result."
            * bool(remaining)
        )


def _leave_published_type(reference: ReferenceModel) -> None:
    """Every conversion starts from fp32. A model with only a small part in another type stays."""
    prepared, precision = reference.prepared, reference.precision
    if precision is None or precision is Precision.FP32:
        return
    found, wanted = main_type(prepared), _TYPE_OF.get(precision)
    if found in (ir.DataType.FLOAT, wanted):
        return
    dtypes = HALF_TYPES if found in HALF_TYPES else (found,)
    interface = (*prepared.graph.inputs, *prepared.graph.outputs)
    if nodes_of(prepared, "BitCast") or any(
        x.dtype in dtypes and not is_tensor_of(x, *dtypes) for x in interface
    ):
        reference.notes.append(
            f"The model stays in {found.name.lower()}, since it reads the bits of its values or "
            "has a sequence or an optional of them in its interface."
        )
        return
    reference.model, reference.published_type = prepared.clone(), found
    spared = offset_arithmetic(reference.model) if found == ir.DataType.DOUBLE else ()
    to_fp32(reference.model, dtypes, spared)
    remove_idle_casts(reference.model)
    prepare(reference.model)


@stage("Trying the original")
def _start(reference: ReferenceModel, settings: Settings) -> None:
    """Load the model and try a sample, so that a misfit shows before the long work."""
    refuse_known_faults(reference.prepared, str(reference.file.path))
    try:
        opened = reference.open_original()
    except RunError as error:
        hint = "" if settings.custom_ops else " If it holds custom ops, add --custom-ops LIB."
        if needs := unmet_needs(reference.prepared):
            hint = f" The model {needs[0]}."
        if reference.calib is not None or reference.eval is not None:
            raise RunError(f"{reference.file.path}: {error}{hint}") from error
        reference.not_measured = f"{error}{hint}"
        return
    reference.session = opened.session
    if opened.refusal:
        reference.notes.append(
            "The reference is a copy of the original, sorted, inlined and with its layers in fp32. "
            f"{opened.refusal}"
        )
    reference.calib, reference.eval = (
        samples and _tried(samples, opened.session, reference.notes)
        for samples in (reference.calib, reference.eval)
    )
    # Samples may leave a branch untaken, whose range and fusions only probes can then check.
    has_branches = reference.precision is not None and nodes_of(reference.model, *CONTROL_FLOW)
    if reference.calib is None or reference.precision is Precision.FP16 or has_branches:
        _find_probes(reference, reference.session, settings.seed)
    may_train = any(len(node.inputs) > 2 for node in nodes_of(reference.model, "Dropout"))
    if may_train or nodes_of(reference.model, *RANDOM_DRAWS, "Multinomial"):
        reference.own_noise = _noise_of(reference.session, reference, reference.session)
    elif reference.published_type == ir.DataType.DOUBLE:
        with suppress(RunError, SampleError):  # the verdict reports what does not run
            _check_fp32_copy(reference, reference.session)


def _tried(samples: Samples, session: Session, notes: list[str]) -> Samples:
    """A decoder may refuse a prompt, or a filled cache, though its shapes do not say so."""
    try:
        _run_first(samples, session)
    except SampleError as error:
        ways = _OTHER_CALLS.items() if samples.are_passages and samples.state else ()
        for tokens, note in ways:
            with suppress(SampleError):
                _run_first(others := samples.in_calls_of(tokens), session)
                notes += [note] * (note not in notes)
                return others
        if samples.origin and (how := samples.origin.preparation):
            # The cause is often a rate or a size that the input's shape does not state.
            raise SampleError(
                " ".join([str(error), f"It was given: {how}.", *samples.notes])
            ) from error
        raise
    return samples


def _run_first(samples: Samples, session: Session) -> None:
    for _ in run_samples(session, first_calls(samples, 1)):
        pass


def _check_fp32_copy(reference: ReferenceModel, original: Session) -> None:
    copy = reference.runtime.open(reference.as_published(reference.model, is_converted=True))
    if _noise_of(copy, reference, original) > 10 ** (-FP32_SQNR_DB / 10):
        reference.notes.append(
            "This model needs float64: the fp32 copy from which it is converted already scores "
            f"under {FP32_SQNR_DB:g} dB. Look for a large offset, or a number beyond fp32's range."
        )


def _noise_of(candidate: Session, reference: ReferenceModel, original: Session) -> float:
    for samples in (reference.calib, reference.eval, reference.probes):
        if samples is not None:
            few = first_samples(samples, 2)
            first_run = list(run_samples(original, few))
            return MetricSettings().measure(first_run, candidate, few).noise_ratio
    return 0.0


def _find_probes(reference: ReferenceModel, session: Session, seed: int) -> None:
    try:
        reference.probes = find_probes(reference.prepared, session, seed)
    except SampleError as error:
        if reference.calib is None:
            reference.not_measured = f"There are no samples, and no synthetic input ran: {error}"
