"""`--provider cuda`, with a stand-in that runs on the CPU and records what it was asked for."""

from types import SimpleNamespace

import onnxruntime
import pytest

import lpconvert
from lpconvert import runtime
from lpconvert.report import summary
from tests.engines.support import dense
from tests.precisions.int8.support import quantize, save

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


@pytest.fixture
def gpu(monkeypatch):
    seen = SimpleNamespace(is_preloaded=False, sessions=[])

    class Session(onnxruntime.InferenceSession):
        def __init__(self, source, options, providers, **others):
            super().__init__(source, options, [CPU], **others)
            self.cuda = dict(x for x in providers if x != CPU).get(CUDA)
            self.source, self.saves_graph = source, bool(options.optimized_model_filepath)
            seen.sessions.append(self)

        def get_providers(self):
            return [CUDA, CPU] if self.cuda and seen.is_preloaded else [CPU]

        def get_provider_graph_assignment_info(self):
            nodes = [x for y in super().get_provider_graph_assignment_info() for x in y.get_nodes()]
            parts = {CPU: [x for x in nodes if x.name == "y"], CUDA: nodes}
            return [SimpleNamespace(ep_name=x, get_nodes=y.copy) for x, y in parts.items()]

    def preload():
        print("Failed to load an optional library")
        seen.is_preloaded = True

    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(onnxruntime, "preload_dlls", preload)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])
    runtime.library.find_cuda.cache_clear()
    yield seen
    runtime.library.find_cuda.cache_clear()


def test_the_reference_runs_without_tf32_and_the_result_as_it_is_deployed(
    tmp_path, rng, gpu, capsys
):
    proto, feeds = dense(rng)
    assert lpconvert.to_fp16(save(tmp_path, proto), eval=feeds, provider="cuda").passed
    on_gpu = [x for x in gpu.sessions if x.cuda]
    reference, timed = (x.cuda["use_tf32"] for x in on_gpu if isinstance(x.source, str))
    assert (reference, timed) == ("0", "1")
    assert "1" in [x.cuda["use_tf32"] for x in on_gpu if isinstance(x.source, bytes)]
    assert capsys.readouterr().out == ""


def test_the_report_has_the_speed_the_nodes_on_the_cpu_and_the_emulated_error(tmp_path, rng, gpu):
    proto, feeds = dense(rng)
    path = save(tmp_path, proto)
    on_cpu = lpconvert.to_fp16(path, eval=feeds)
    assert on_cpu.measured.cpu_nodes is None and on_cpu.measured.emulated_sqnr_db is None
    converted = lpconvert.to_fp16(path, eval=feeds, provider="cuda")
    compared = lpconvert.compare_models(path, converted.model.path, eval=feeds, provider="cuda")
    for report in converted, compared:
        how = report.measured
        assert how.speedup > 0 and (how.timed_on, how.method) == ("cuda", "native")
        assert how.cpu_nodes == ["y"] and any("y (Gemm)" in x for x in report.warnings)
        assert how.gpu_sqnr_db == pytest.approx(report.outputs[0].sqnr_db, abs=0.1)
        assert how.emulated_sqnr_db == pytest.approx(on_cpu.outputs[0].sqnr_db, abs=0.1)
        assert "emulated on a CPU" in dict(summary.facts(report))["Accuracy"][-1]


def test_int8_for_a_cpu_is_checked_and_timed_on_the_cpu(tmp_path, rng, gpu):
    options = {"ignore_speed": True, "provider": "cuda"}
    result = quantize(tmp_path, *dense(rng), **options)
    assert {bool(x.cuda) for x in gpu.sessions if x.saves_graph} == {False}
    assert result.node("y").kernel == "QGemm" and result.report.measured.timed_on == "cpu"


def test_a_model_for_tensorrt_is_not_timed_on_another_runtime(tmp_path, rng, gpu):
    options = {"target": "tensorrt", "engine": False, "provider": "cuda"}
    how = quantize(tmp_path, *dense(rng), **options).report.measured
    assert how.speedup is None and how.emulated_sqnr_db > 25
