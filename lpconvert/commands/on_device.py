"""What only running a result on its own provider shows: its speed, and where each node runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import onnx_ir as ir

from lpconvert.commands.final_check import Verdict
from lpconvert.commands.reference_model import ReferenceModel
from lpconvert.errors import ResourceError, RunError, SampleError, first_few
from lpconvert.evaluate.measure import MetricSettings
from lpconvert.evaluate.metrics import sqnr_db
from lpconvert.evaluate.op_precisions import precisions
from lpconvert.evaluate.session import open_faithfully
from lpconvert.evaluate.timing import measure_speedups
from lpconvert.graph.walk import name_of
from lpconvert.plan import Precision
from lpconvert.progress import stage
from lpconvert.runtime import Runtime
from lpconvert.samples import Samples
from lpconvert.samples.run import run_samples
from lpconvert.target import Target

# Timings move by a few percent, so a model at the same speed draws no warning.
_SLOWER = 0.97


@stage("Timing")
def add_speed(
    verdict: Verdict,
    reference: ReferenceModel,
    converted: ir.Model,
    samples: Samples,
    runtime: Runtime,
) -> None:
    runtime = replace(runtime, tf32=True)  # both run as they are deployed
    sessions = reference.open_for_timing(runtime), runtime.open(converted, threads=1)
    call, prompt, tokens = measure_speedups(sessions, samples, on_gpu=runtime.is_gpu)
    verdict.measured = replace(
        verdict.measured,
        speedup=call,
        prompt_speedup=prompt,
        prompt_tokens=tokens,
        timed_on=runtime.provider,
    )
    if call < _SLOWER:
        verdict.warnings.append(f"On this machine the result runs at {call:.2f} of fp32's speed.")


def add_gpu_findings(
    verdict: Verdict,
    reference: ReferenceModel,
    converted: ir.Model,
    samples: Samples,
    metrics: MetricSettings,
    target: Target | None,
) -> None:
    """For a verdict that was measured on a GPU. None stands for any target."""
    runtime, original = reference.runtime, reference.session
    if not runtime.is_gpu or not verdict.outputs or original is None:
        return
    # Some ops have a kernel only for CUDA.
    with stage("Emulating on the CPU"), _or_warning(verdict, "emulated on the CPU"):
        session = open_faithfully(converted, runtime.on_cpu(), target)
        emulated = metrics.measure(run_samples(original, samples), session, samples)
        real_db, emulated_db = (sqnr_db(1.0, x) for x in (verdict.noise, emulated.noise_ratio))
        verdict.measured = replace(
            verdict.measured, gpu_sqnr_db=real_db, emulated_sqnr_db=emulated_db
        )
    if target is None or (target.provider in (None, runtime.provider) and not target.builds_engine):
        with _or_warning(verdict, "checked for nodes on the CPU"):
            _add_cpu_nodes(verdict, converted, runtime)
        with _or_warning(verdict, "timed"):  # two more sessions may not fit the GPU's memory
            add_speed(verdict, reference, converted, samples, runtime)


@contextmanager
def _or_warning(verdict: Verdict, done: str) -> Iterator[None]:
    try:
        yield
    except (RunError, SampleError, ResourceError) as error:
        verdict.warnings.append(f"The result could not be {done}: {error}")


def _add_cpu_nodes(verdict: Verdict, converted: ir.Model, runtime: Runtime) -> None:
    """ONNX Runtime keeps arithmetic on shapes on the CPU by design, so that draws no warning."""
    on_cpu = runtime.nodes_on_cpu(converted)
    verdict.measured = replace(verdict.measured, cpu_nodes=list(on_cpu))
    on_shapes = {name_of(x) for x, y in precisions(converted).items() if y is Precision.OTHER}
    if heavy := [f"{name} ({op})" for name, op in on_cpu.items() if name not in on_shapes]:
        verdict.warnings.append(
            f"{len(heavy)} of the float nodes ran on the CPU, which costs copies to and from the "
            f"GPU, and hides their 16-bit rounding: {first_few(heavy)}."
        )
