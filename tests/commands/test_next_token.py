"""The verdict on a language model, and what its reports show."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest

import lpconvert
from lpconvert.jobs import summary as run_summary
from lpconvert.report import render
from tests.commands.test_decoders import edited, scale_output, written
from tests.decoders import POSITIONS, WORDS, decoder, text_lines
from tests.helpers import parse
from tests.jobs.files import job_file


def with_noisy_weights(graph):
    rng = np.random.default_rng(0)
    for tensor in (x for x in graph.initializer if "proj.weight" in x.name):
        noisy = onnx.numpy_helper.to_array(tensor) + rng.normal(0, 0.03, tensor.dims)
        tensor.CopyFrom(onnx.numpy_helper.from_array(noisy.astype(np.float32), tensor.name))


def with_hidden_state(graph):
    graph.node.append(onnx.helper.make_node("Identity", graph.node[-1].input[:1], ["hidden"]))
    graph.output.append(onnx.helper.make_tensor_value_info("hidden", 1, [None] * 3))


def logits_of(ids, edit=lambda graph: None):
    """From the same model without a cache, in one call."""
    edit((proto := decoder(layers=1, cache=False)).graph)
    ids = np.array([ids])
    feed = {"input_ids": ids, "attention_mask": ids * 0 + 1}
    feed["position_ids"] = np.arange(ids.size)[None]
    return onnxruntime.InferenceSession(proto.SerializeToString()).run(None, feed)[0][0]


def ids_of(text):
    return [WORDS.index(word) for word in text.split()]


@pytest.mark.parametrize(
    ("options", "flags", "prompts"),
    [
        ({}, {}, 3),
        ({}, {"batch_size": 3}, 1),
        ({"merged": True}, {}, 3),
        ({"builder": True}, {}, 3),
        ({"length": 1}, {}, 3),
        ({"cache": False}, {}, 1),
        ({"length": 4}, {}, 0),
    ],
    ids=["plain", "batch", "merged", "builder", "one token", "no cache", "four tokens"],
)
def test_compare_reports_the_distribution_and_what_each_model_writes(
    tmp_path, options, flags, prompts
):
    model, text = written(tmp_path, **options)
    noisy = edited(tmp_path / "noisy.onnx", with_noisy_weights, **options)
    report = lpconvert.compare_models(model, noisy, eval=text, max_kl=10, **flags)
    lines = text.read_text().splitlines()

    before, after = (
        np.concatenate([logits_of(ids_of(x), *edit) for x in lines], dtype=float)
        for edit in ([], [with_noisy_weights])
    )
    before, after = (x - np.logaddexp.reduce(x, -1, keepdims=True) for x in (before, after))
    kl = (np.exp(before) * (before - after)).sum(-1).mean()
    assert report.passed and report.outputs[0].kl == pytest.approx(kl, rel=1e-3)
    assert report.measured.samples == (1 if flags else 3)
    assert [x.gated for x in report.outputs] == [True, False][: 1 + options.get("cache", True)]

    assert len(report.continuations) == prompts
    for shown in report.continuations:
        assert any(x.startswith(shown.prompt) for x in lines)
        assert f"| {shown.original} | {shown.converted} |" in render(report, ".md")
        assert f"<td>{shown.original}</td><td>{shown.converted}</td>" in render(report, ".html")
        prompt, ours, theirs = map(ids_of, (shown.prompt, shown.original, shown.converted))
        for new, edit in (ours, []), (theirs, [with_noisy_weights]):
            greedy = logits_of(prompt + new, *edit).argmax(-1)[len(prompt) - 1 : -1]
            assert new == greedy.tolist() and len(new) == shown.tokens >= 6
        same = shown.same_tokens
        assert ours[:same] == theirs[:same] and (same == shown.tokens or ours[same] != theirs[same])


def test_without_a_tokenizer_a_left_padded_text_is_continued_in_ids(tmp_path):
    model, _ = written(tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    ids = np.array([[0] * 20 + [5, 6, 7, 8, 9, 10]])
    np.savez(tmp_path / "a.npz", input_ids=ids, attention_mask=np.sign(ids))
    [shown] = lpconvert.compare_models(model, model, eval=tmp_path / "a.npz").continuations
    assert (shown.prompt, shown.tokens, shown.same_tokens) == ("5 6 7", 3, 3)
    assert int(shown.original.split()[0]) == logits_of([5, 6, 7])[-1].argmax()


def test_a_model_that_is_wrong_only_in_single_steps_fails(tmp_path):
    def spoil(graph):
        branch = next(x.g for x in graph.node[0].attribute if x.name == "then_branch")
        scale_output(branch, "then_branch.logits", 0.0)

    model, text = written(tmp_path, merged=True)
    text.write_text("\n".join(text_lines(8, shortest=POSITIONS, longest=POSITIONS)))
    wrong = edited(tmp_path / "wrong.onnx", spoil, merged=True)
    report = lpconvert.compare_models(model, wrong, eval=text, max_kl=0.2)
    assert [x.limit_name for x in report.checks if not x.passed] == ["step_kl"]
    assert report.passed is False and report.outputs[0].step_kl > 1


@pytest.mark.parametrize("values", ["[0.0]", "[0.0, nan]"], ids=["error", "NaN"])
def test_a_model_that_breaks_only_when_it_writes_fails(tmp_path, values):
    def refuse_twelve(graph):
        nodes = onnx.parser.parse_graph(
            f"""g () => () {{
            n = Shape<start = 1, end = 2>(input_ids)
            twelve = Constant<value_int = 12>()
            is_twelve = Equal(n, twelve)
            index = Cast<to = 7>(is_twelve)
            zero = Constant<value_floats = {values}>()
            nothing = Gather(zero, index)
            logits = Add(unchecked, nothing) }}"""
        ).node
        graph.node[-1].output[0] = "unchecked"
        graph.node.extend(nodes)

    model, text = written(tmp_path)
    text.write_text(text_lines(1, shortest=32)[0])
    wrong = edited(tmp_path / "wrong.onnx", refuse_twelve)
    report = lpconvert.compare_models(model, wrong, eval=text)
    assert report.passed is False and "runs on the start of" in report.checks[0].detail


@pytest.mark.parametrize(("length", "prompt"), [(None, 64), (1, None)])
def test_a_prompt_and_a_token_are_timed_apart(tmp_path, length, prompt):
    model, text = written(tmp_path, length=length)
    text.write_text("\n".join(text_lines(2, shortest=70, longest=70)))
    report = lpconvert.to_int8(model, calib=text, max_kl=10, search=False)
    how = report.measured
    assert how.speedup > 0 and how.prompt_tokens == prompt
    assert (how.prompt_speedup is None) == (prompt is None)
    for suffix in ".md", ".html", ".xml":
        page = render(report, suffix)
        assert f"KL {report.outputs[0].kl:.3g}" in page
        assert ("x for a prompt of 64" in page) == bool(prompt)


def test_a_job_summary_shows_kl_even_when_the_job_is_skipped(tmp_path):
    written(tmp_path)
    job_file("model.onnx", at=(jobs := tmp_path / "jobs.yaml"), calib="calib.txt")
    for status in "converted", "skipped":
        run = lpconvert.run_jobs(jobs)
        [job] = json.loads(run_summary.to_json(run))["jobs"]
        assert job["status"] == status and 0 <= job["kl"] < 1e-3
        assert f"| {job['kl']:.3g} |" in run_summary.to_markdown(run)
        assert f"KL: {job['kl']:.3g}" in run_summary.to_junit(run)


def test_an_overflow_late_in_a_later_passage_is_traced(tmp_path):
    def huge_unknown_word(graph):
        table = next(x for x in graph.initializer if x.name == "embed_tokens.weight")
        rows = onnx.numpy_helper.to_array(table).copy()
        rows[1] *= 1e4
        table.CopyFrom(onnx.numpy_helper.from_array(rows, table.name))

    model, text = written(tmp_path)
    edited(model, huge_unknown_word)
    result = lpconvert.to_fp16(model, calib=text, include_ops=["Pow"], search=False)
    lines = text_lines(20, shortest=80, longest=80)
    lines[-1] += " unknown " + lines[0][:49]
    text.write_text("\n".join(lines))
    report = lpconvert.compare_models(model, result.model.path, eval=text)
    assert report.passed is False and "Pow" in report.first_overflow


def test_a_model_that_sees_no_other_token_is_no_language_model(tmp_path, rng):
    text = "g(int64[1, n] ids) => (float[1, n, 50] y) { e = Gather(table, ids) y = MatMul(e, w) }"
    proto = parse(text, table=rng.normal(size=(50, 16)), w=rng.normal(size=(16, 50)))
    onnx.save(proto, model := tmp_path / "model.onnx")
    report = lpconvert.compare_models(model, model, eval=[{"ids": np.arange(8)[None]}])
    assert report.passed and report.outputs[0].kl is None


def test_a_limit_on_kl_leaves_other_outputs_their_default(tmp_path):
    def spoil(graph):
        with_hidden_state(graph)
        scale_output(graph, "hidden", -1.0)

    model, text = written(tmp_path)
    wrong = edited(tmp_path / "wrong.onnx", spoil)
    report = lpconvert.compare_models(edited(model, with_hidden_state), wrong, eval=text, max_kl=1)
    checks = [(x.output, x.limit_name, x.limit, x.passed) for x in report.checks]
    assert checks == [("logits", "max_kl", 1, True), ("hidden", "min_sqnr", 60, False)]
