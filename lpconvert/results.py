"""Reports as data. Field names are the JSON reports' keys, so none is renamed or removed."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

SCHEMA_VERSION = 1
RUN_SCHEMA_VERSION = 1


@dataclass(frozen=True)
class ModelFile:
    path: str
    size_bytes: int
    """External data included."""
    hash: str
    opset: int


@dataclass(frozen=True)
class OutputResult:
    """One output's error, pooled over all samples. A metric with no meaning for it is None."""

    name: str
    sqnr_db: float | None = None
    cosine: float | None = None
    max_abs_error: float | None = None
    top1_agreement: float | None = None
    equal_share: float | None = None
    """For outputs that are not floats."""
    new_non_finite: int = 0
    """NaNs and infinities that fp32 did not have."""
    shape_mismatches: int = 0
    """Samples on which the two outputs differ in shape."""
    sqnr_db_by_step: list[float | None] | None = None
    """With --state: over consecutive parts of the streams, so that drift shows."""
    worst_sample_sqnr_db: float | None = None
    worst_sample: str | None = None
    lost_masks: int = 0
    """Infinities, NaNs and huge mask fills that did not stay what they were."""
    paired_rows: float | None = None
    """Where the model chooses rows: the share that both models chose. The figures are of those."""
    is_spectrogram: bool = False
    gated: bool = True
    parts: list["OutputResult"] = field(default_factory=list)
    """Where the graph joins unlike things into this output. Each holds the budget."""
    kl: float | None = None
    """For next-token logits: the mean of KL(original || converted) over `tokens`, in nats."""
    tokens: int | None = None
    original_perplexity: float | None = None
    perplexity: float | None = None
    step_kl: float | None = None
    """Over only the tokens that were given after a prompt, on the model's own cache."""


@dataclass(frozen=True)
class Continuation:
    """What each model writes after a prompt. Without a tokenizer, the texts list ids."""

    prompt: str
    original: str
    converted: str
    tokens: int
    same_tokens: int
    """How many the two share before they part."""


def judged(outputs: list[OutputResult]) -> list[OutputResult]:
    """What holds the budget: the gated outputs, or their parts."""
    return [x for output in outputs if output.gated for x in output.parts or [output]]


def judged_logits(outputs: list[OutputResult]) -> OutputResult | None:
    return next((x for x in judged(outputs) if x.kl is not None), None)


@dataclass(frozen=True)
class Check:
    """One limit of the budget, applied to one output or to the whole model."""

    limit_name: str
    """report.schema.json lists them."""
    output: str | None
    limit: float | None
    value: float | None
    passed: bool
    detail: str
    part: str | None = None


@dataclass(frozen=True)
class HowMeasured:
    data: str
    """eval, held-out, calib, synthetic or none."""
    samples: int
    method: str
    """native, emulated or none."""
    provider: str
    detail: str
    """A sentence; where nothing was measured, it says why."""
    metric: float | None = None
    speedup: float | None = None
    """For a decoder with a cache, of one token."""
    prompt_speedup: float | None = None
    prompt_tokens: int | None = None
    timed_on: str | None = None
    """The provider on which the speed-ups were measured."""
    gpu_sqnr_db: float | None = None
    emulated_sqnr_db: float | None = None
    """On a GPU: the worst output's SQNR there, and what emulating on a CPU makes of it."""
    cpu_nodes: list[str] | None = None
    """On a GPU: the nodes that ONNX Runtime left on the CPU."""


@dataclass(frozen=True)
class SamplesRead:
    """What a file or a folder of samples gave."""

    path: str
    samples: int
    files: int
    passed_over: dict[str, int] = field(default_factory=dict)
    """The other files of a folder, counted by extension."""
    preparation: str | None = None
    """How images or audio became arrays."""
    preprocessor_config: str | None = None


@dataclass(frozen=True)
class EngineResult:
    """What TensorRT's builder made of the model. No engine is ever run."""

    built: bool | None
    """None if that was not tried."""
    detail: str
    builder: str | None = None
    shapes: dict[str, list[int]] = field(default_factory=dict)
    """Of the inputs that it was built for."""
    layers: int | None = None


@dataclass(frozen=True)
class Evidence:
    """What was seen at one node's outputs."""

    low: float | None = None
    high: float | None = None
    """The range in the fp32 model."""
    headroom: float | None = None
    """The largest value of the node's format, or of its int8 range, over the largest seen."""
    overflows: int = 0
    underflows: int = 0
    own_sqnr_db: float | None = None
    """The error that the node adds when it is given exact inputs."""
    accumulated_sqnr_db: float | None = None
    original_node: str | None = None
    """The node's name in the original model, where its converter renamed it."""


@dataclass(frozen=True)
class NodeResult:
    name: str
    op_type: str
    precision: str
    reason: str
    detail: str
    storage: str | None = None
    """The precision of its stored weights, where that differs from its arithmetic."""
    kernel: str | None = None
    """What ONNX Runtime's CPU provider runs for a quantized node, or TensorRT for a product."""
    scales: dict[str, Any] | None = None
    evidence: Evidence | None = None


@dataclass(frozen=True)
class FusionResult:
    kind: str
    node: str
    absorbed: list[str]
    status: str
    """verified, not_verified, refused or undone."""
    reason: str
    detail: str


@dataclass(frozen=True)
class Fallback:
    """Nodes that the search moved to a higher precision, and what that bought."""

    nodes: list[str]
    precision: str
    storage: str | None
    gain_db: float
    kl_removed: float | None = None


@dataclass(frozen=True)
class SearchResult:
    evaluations: int
    sqnr_db_before: float | None
    sqnr_db_after: float | None
    kept: list[Fallback]
    kl_before: float | None = None
    kl_after: float | None = None
    """Where the budget is one on KL divergence."""


@dataclass(frozen=True, kw_only=True)
class Report:
    """What a command did and found."""

    schema_version: int = SCHEMA_VERSION
    command: str
    passed: bool | None
    """None if nothing was gated."""
    changed: bool
    original: ModelFile | None
    """None for inspect."""
    model: ModelFile
    """The model that `ops` and `nodes` describe."""
    written: bool = False
    size_ratio: float | None = None
    target: str | None = None
    measured: HowMeasured
    sources: dict[str, SamplesRead] = field(default_factory=dict)
    """Under calib and eval, if they are files."""
    outputs: list[OutputResult] = field(default_factory=list)
    continuations: list[Continuation] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    hints: list[str] = field(default_factory=list)
    """Options that would make the result faster."""
    min_onnxruntime: str | None = None
    engine: EngineResult | None = None
    ops: dict[str, dict[str, int]]
    fusions: list[FusionResult] = field(default_factory=list)
    search: SearchResult | None = None
    first_overflow: str | None = None
    """The first node, in graph order, whose result does not fit its format."""
    worst_nodes: list[str] = field(default_factory=list)
    """The few lowered nodes that add the most error by themselves."""
    nodes: list[NodeResult]
    versions: dict[str, str] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)


class Status(StrEnum):
    CONVERTED = "converted"
    SKIPPED = "skipped"
    FAILED = "failed"
    ERROR = "error"


_EXIT_CODES = {Status.FAILED: 1, Status.ERROR: 2}


@dataclass(frozen=True, kw_only=True)
class JobResult:
    """One model in one precision. A skipped job has the figures of the run that converted it."""

    model: str
    precision: str
    status: Status
    passed: bool | None = None
    """None if nothing was gated."""
    output: str | None = None
    report: str | None = None
    """The path of its JSON report."""
    size_ratio: float | None = None
    sqnr_db: float | None = None
    """Of the worst output."""
    kl: float | None = None
    """Of a language model's logits."""
    speedup: float | None = None
    """Over fp32, where the result was timed. For a decoder with a cache, of one token."""
    measured_on: str = "none"
    problems: list[str] = field(default_factory=list)
    """The error, or each limit that was missed."""
    warnings: list[str] = field(default_factory=list)
    trace: str = field(default="", repr=False, compare=False)
    """For debugging, and in no report."""


@dataclass(frozen=True, kw_only=True)
class RunReport:
    schema_version: int = RUN_SCHEMA_VERSION
    jobs: list[JobResult]
    versions: dict[str, str] = field(default_factory=dict)

    @property
    def exit_code(self) -> int:
        """The worst of the jobs' codes: 2 after an error, 1 after a missed budget, else 0."""
        return max((_EXIT_CODES.get(job.status, 0) for job in self.jobs), default=0)
