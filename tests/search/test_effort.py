"""What a search costs, and what is left of one that is interrupted."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import lpconvert
from lpconvert import runtime
from lpconvert.errors import RunError
from lpconvert.progress import Remark, reporting_to
from lpconvert.search import greedy, partial_trials, trials
from lpconvert.settings.effort import EFFORTS
from tests import judge
from tests.cli.project import (
    WIDTH,
    cli,
    enter_project,
    feeds,
    messages,
    report_of,
    save,
    save_samples,
    snapshot,
)
from tests.helpers import parse

INT8 = "quantize --calib calib --ignore-speed"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    return enter_project(tmp_path, monkeypatch)


def save_blocks(count, *, convolutions=False):
    rng, lines, weights = np.random.default_rng(0), [], {}
    op, shape, data = "MatMul", (WIDTH, WIDTH), f"float[n, {WIDTH}]"
    if convolutions:
        op, shape, data = "Conv<pads = [1, 1, 1, 1]>", (16, 16, 3, 3), "float[n, 16, 8, 8]"
        save_samples("calib", [{"x": x["x"].reshape(1, 16, 8, 8)} for x in feeds()])
    for at in range(count):
        source = f"v{at - 1}" if at else "x"
        lines.append(
            f"p{at} = {op}({source}, W{at}) r{at} = Relu(p{at}) v{at} = Sub({source}, r{at})"
        )
        weights[f"W{at}"] = rng.normal(size=shape) / 12 * rng.uniform(0.1, 1)
    text = f"m ({data} x) => ({data} v{count - 1}) {{ {' '.join(lines)} }}"
    save(parse(text, **weights), "model.onnx")


def just_missed(command):
    """The command, with a budget that its first plan misses."""
    first = report_of(f"{command} --no-search --min-sqnr 0 --dry-run")
    return f"{command} --min-sqnr {first['outputs'][0]['sqnr_db'] + 2}"


@pytest.mark.parametrize(
    ("command", "convolutions"),
    [(INT8, False), (INT8, True), (f"{INT8} --dynamic", False), ("bf16 --calib calib", False)],
)
def test_a_partial_trial_measures_what_the_whole_model_would(command, convolutions, monkeypatch):
    save_blocks(6, convolutions=convolutions)
    command, pairs = just_missed(command), []
    noises = partial_trials.PartialTrials.noises

    def both_ways(self, batch):
        partial = noises(self, batch)
        assert len(self._baseline.segments) > 3
        whole = partial_trials.PartialTrials(**self.__getstate__())
        whole._baseline = None
        pairs.extend(zip(partial, noises(whole, batch), strict=True))
        return partial

    monkeypatch.setattr(partial_trials.PartialTrials, "noises", both_ways)
    assert report_of(f"{command} --dry-run")["search"]["kept"]
    assert len(pairs) > 6
    np.testing.assert_allclose(*zip(*pairs, strict=True), rtol=0.02, atol=1e-11)


def test_a_trial_loads_only_the_nodes_round_its_change(monkeypatch):
    save_blocks(16)
    command, loaded = just_missed(INT8), []
    opened = partial_trials.open_faithfully

    def counting(model, *rest):
        loaded.append(sum(node.name.startswith("v") for node in model.graph))
        return opened(model, *rest)

    monkeypatch.setattr(partial_trials, "open_faithfully", counting)
    cli(command)
    assert len(loaded) > 16 and max(loaded) <= 2


def test_segments_that_do_not_run_leave_the_search_to_the_whole_model(monkeypatch):
    save_blocks(6)
    command, opened = just_missed(INT8), runtime.Runtime.open

    def refusing(self, model, **options):
        if not self.keeps_buffers:
            raise RunError("an input has another shape than was declared")
        return opened(self, model, **options)

    expected = report_of(command)["search"]["kept"]
    monkeypatch.setattr(runtime.Runtime, "open", refusing)
    assert [x["nodes"] for x in report_of(command)["search"]["kept"]] == [
        x["nodes"] for x in expected
    ]


def test_every_effort_meets_the_budget_and_fast_does_less():
    save_blocks(26)
    save_samples("calib", feeds(40))
    command = just_missed(INT8)
    reports = {x: report_of(f"{command} --effort {x}") for x in ("fast", "thorough")}
    assert all(x["passed"] and x["search"]["kept"] for x in reports.values())
    fast, thorough = (x["search"]["evaluations"] for x in reports.values())
    limits = EFFORTS["fast"]
    assert fast <= 3 + limits.ranking_trials + limits.level_trials + 2 * limits.path_trials
    assert fast < thorough
    note = "--effort fast used only 32 of the calibration samples."
    assert [note in x["warnings"] for x in reports.values()] == [True, False]


def interrupt_after(monkeypatch, is_due):
    confirm = trials._ModelTrials.confirm

    def interrupting(self, levels):
        if is_due(outcome := confirm(self, levels)):
            raise KeyboardInterrupt
        return outcome

    monkeypatch.setattr(trials._ModelTrials, "confirm", interrupting)


@pytest.mark.parametrize("command", [INT8, "fp16 --calib calib"])
def test_an_interrupted_search_leaves_a_model_that_meets_the_budget(command, monkeypatch):
    save_blocks(6)
    command = just_missed(command)
    cli(command)
    before = snapshot()
    interrupt_after(monkeypatch, lambda outcome: outcome.holds)
    said = messages(cli(command, code=130))
    (name,) = snapshot().keys() - before.keys()
    assert re.fullmatch(r"model\.(int8|fp16)\.interrupted\.onnx", name) and name in said
    assert f"run: lpconvert compare model.onnx {name} --eval DATA" in said
    assert snapshot().items() > before.items()
    onnx.checker.check_model(name, full_check=True)
    scores = judge.judge(Path("model.onnx"), Path(name), Path("calib"))
    assert scores["sqnr_db"] > float(command.split()[-1]) - 0.1
    Path("model.onnx").rename("network.onnx")
    assert report_of("inspect")["model"]["path"].endswith("network.onnx")


@pytest.mark.parametrize(
    ("flags", "holds", "reason"),
    [
        ("", False, "No model had met the budget"),
        ("--dry-run", True, "A dry run"),
        ("--max-size 0.1", True, "larger than --max-size"),
    ],
)
def test_an_interruption_writes_nothing_that_misses_the_budget(flags, holds, reason, monkeypatch):
    save_blocks(6)
    command, before = just_missed(INT8), snapshot()
    interrupt_after(monkeypatch, lambda outcome: outcome.holds == holds)
    assert reason in messages(cli(f"{command} {flags}", code=130))
    assert snapshot() == before


def test_the_search_tells_its_best_result_so_far():
    save_blocks(6)
    budget, events = float(just_missed(INT8).split()[-1]), []
    with reporting_to(events.append):
        lpconvert.to_int8(calib="calib", ignore_speed=True, min_sqnr=budget)
    first, *_, last = [x.text for x in events if isinstance(x, Remark)]
    assert first.startswith("the best so far misses") and last.startswith("the best so far meets")
    assert float(re.search(r"at (\S+) dB", last)[1]) >= round(budget, 1)


def test_near_duplicates_count_as_few_samples(monkeypatch):
    rng, factors = np.random.default_rng(0), []
    save_blocks(2)
    search = greedy.search

    def noting(*arguments):
        factors.append((found := search(*arguments)).before.error_factor)
        return found

    monkeypatch.setattr(greedy, "search", noting)
    for spread in (1.0, 0.05):
        sources = rng.normal(size=(5, 8, WIDTH))
        near = sources.repeat(8, axis=0) * (spread < 1) + spread * rng.normal(size=(40, 8, WIDTH))
        save_samples("calib", [{"x": x.astype(np.float32)} for x in near])
        cli(f"{INT8} --min-sqnr 10")
    assert factors[0] < 1.4 and factors[1] == 1 + 1 / 4**0.5  # one of the five is held out
