"""Whole commands on a decoder with a cache, from a text file."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import lpconvert
from lpconvert.errors import LpconvertError
from tests.cli.project import cli
from tests.decoders import WORDS, decoder, renamed, text_lines, tokenizer, write_decoder
from tests.jobs.files import job_file

CACHE = {f"{side}.0.{x}" for side in ("past_key_values", "present") for x in ("key", "value")}
EXPORTS = Path(__file__).parents[1] / "passes/fusion/exports"
FLAG = "--no-keep-cache-types"


def written(folder, **options):
    return write_decoder(folder, passages=3, layers=1, **options), folder / "calib.txt"


def names_of_type(path, dtype):
    graph = onnx.load(path).graph
    return {x.name for x in (*graph.input, *graph.output) if x.type.tensor_type.elem_type == dtype}


def edited(path, edit, **options):
    edit((proto := decoder(layers=1, **options)).graph)
    onnx.save(proto, path)
    return path


def scale_output(graph, name, factor):
    """Only what the caller gets changes, and not what this call computes from it."""
    for node in graph.node:
        for names in node.input, node.output:
            names[:] = [f"{x}/inner" if x == name else x for x in names]
    graph.node.append(helper.make_node("Constant", [], [f"{name}/by"], value_float=factor))
    graph.node.append(helper.make_node("Mul", [f"{name}/inner", f"{name}/by"], [name]))


@pytest.mark.parametrize(
    ("convert", "dtype", "options"),
    [
        (lpconvert.to_fp16, TensorProto.FLOAT16, {}),
        (lpconvert.to_fp16, TensorProto.FLOAT16, {"merged": True}),
        (lpconvert.to_fp16, TensorProto.FLOAT16, {"builder": True}),
        (lpconvert.to_bf16, TensorProto.BFLOAT16, {}),
    ],
    ids=["fp16", "merged", "builder", "bf16"],
)
def test_the_cache_alone_becomes_16_bit(tmp_path, convert, dtype, options):
    model, text = written(tmp_path, **options)
    report = convert(model, calib=text, keep_cache_types=False)
    assert report.passed and FLAG not in "".join(report.hints + report.warnings)
    assert names_of_type(report.model.path, dtype) == CACHE
    assert lpconvert.compare_models(model, report.model.path, eval=text).passed


@pytest.mark.parametrize(
    ("convert", "role", "options"),
    [
        (lpconvert.to_fp16, "calib", {}),
        (lpconvert.to_fp16, "eval", {}),
        (lpconvert.to_int4, "calib", {"target": "cuda", "max_kl": 1}),
        (lpconvert.to_int8, "calib", {"target": "tensorrt"}),
    ],
    ids=["fp16", "only eval", "int4", "int8"],
)
def test_a_cache_that_the_user_names_becomes_16_bit(tmp_path, convert, role, options):
    model, text = written(tmp_path)
    onnx.save(renamed(decoder(layers=1), past_key_values="old", present="new"), model)
    options = options | {role: text, "state": ["old.*=new.*"], "search": False}
    report = convert(model, keep_cache_types=False, **options)
    assert report.passed and FLAG not in "".join(report.warnings)
    assert len(names_of_type(report.model.path, TensorProto.FLOAT16)) == len(CACHE)


def test_a_cache_that_is_cast_draws_a_hint(tmp_path):
    report = lpconvert.to_fp16(written(tmp_path)[0])
    assert report.measured.data == "synthetic" and FLAG in report.hints[0]
    assert names_of_type(report.model.path, TensorProto.FLOAT16) == set()


def test_a_model_without_a_cache(tmp_path):
    report = lpconvert.to_fp16(written(tmp_path, cache=False)[0], keep_cache_types=False)
    assert f"{FLAG} has no effect: no key-value cache was found." in report.warnings


@pytest.mark.parametrize("convert", [lpconvert.to_fp16, lpconvert.to_int4])
def test_an_input_keeps_the_type_of_the_output_that_feeds_it(tmp_path, convert):
    model, text = written(tmp_path)
    edited(model, lambda graph: scale_output(graph, "present.0.value", 1e5))
    (tmp_path / "one.txt").write_text(text.read_text().split()[0])
    report = convert(
        model, calib=tmp_path / "one.txt", keep_cache_types=False, target="cuda", max_kl=1
    )
    assert names_of_type(report.model.path, TensorProto.FLOAT16) == {
        x for x in CACHE if "key" in x[-3:]
    }
    assert any("keep it: past_key_values.0.value, present.0.value" in x for x in report.warnings)


@pytest.mark.parametrize("fault", ["cache", "then_branch", "else_branch"])
def test_a_fault_that_only_one_kind_of_call_shows(tmp_path, fault):
    def spoil(graph):
        if fault == "cache":
            return scale_output(graph, "present.0.value", -1.0)
        branch = next(x.g for x in graph.node[0].attribute if x.name == fault)
        return scale_output(branch, f"{fault}.logits", -1.0)

    model, text = written(tmp_path, merged=True)
    wrong = edited(tmp_path / "wrong.onnx", spoil, merged=True)
    assert lpconvert.compare_models(model, wrong, eval=text).passed is False


@pytest.mark.parametrize("tokens", [1, 2, 3, 4, 100])
def test_a_step_that_writes_a_wrong_cache(tmp_path, tokens):
    def spoil(graph):
        branch = next(x.g for x in graph.node[0].attribute if x.name == "then_branch")
        scale_output(branch, "then_branch.present.0.value", -1.0)

    model, text = written(tmp_path, merged=True)
    wrong = edited(tmp_path / "wrong.onnx", spoil, merged=True)
    report = lpconvert.compare_models(model, wrong, eval=text, max_length=tokens)
    assert report.passed is (tokens == 1), "only a prompt runs"
    assert any("say little of how the model generates" in x for x in report.warnings) == (
        tokens < 4
    )


@pytest.mark.parametrize("others", [[], ["/embed_tokens/Gather_output"]])
def test_a_cache_that_reaches_no_other_output_is_gated(tmp_path, others):
    def without_logits(graph):
        del graph.output[0]
        for name in others:
            graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * 3))

    def spoil(graph):
        without_logits(graph)
        scale_output(graph, "present.0.value", -1.0)

    model, text = written(tmp_path)
    edited(model, without_logits)
    wrong = edited(tmp_path / "wrong.onnx", spoil)
    assert lpconvert.compare_models(model, wrong, eval=text).passed is False
    report = lpconvert.to_int4(model, calib=text)
    assert report.passed and all(x.gated for x in report.outputs)


def test_passages_that_each_take_one_call_are_quantized(tmp_path):
    model = write_decoder(tmp_path, passages=8, layers=1, length=32)
    report = lpconvert.to_int8(model, calib=tmp_path / "calib.txt", search=False)
    assert report.passed and report.measured.samples == 2 and report.outputs[0].step_kl is None


def test_a_verdict_that_falls_on_single_words_says_so(tmp_path):
    model, text = written(tmp_path)
    text.write_text("\n".join([*WORDS[2:30], *text_lines(1)]))
    report = lpconvert.to_int4(model, calib=text, max_kl=1, search=False)
    assert report.outputs[0].tokens == report.measured.samples == 7
    assert sum("say little of how the model generates" in x for x in report.warnings) == 1


@pytest.mark.parametrize(
    ("words", "max_length", "is_told"), [(12, None, True), (40, None, False), (12, 16, False)]
)
def test_wrapped_lines_draw_a_warning(tmp_path, words, max_length, is_told):
    model, text = written(tmp_path)
    text.write_text("\n".join(text_lines(2, shortest=words, longest=words)))
    report = lpconvert.compare_models(model, model, eval=text, max_length=max_length)
    assert any(f"average {words} tokens" in x for x in report.warnings) == is_told


def test_probes_have_no_perplexity_to_show_and_name_the_way_to_a_verdict(tmp_path):
    model, _ = written(tmp_path)
    shown = " ".join(cli("fp16 --dry-run", model).stdout.split())
    assert "Next token: KL" in shown and ", perplexity" not in shown
    assert "For a verdict, add --eval DATA." in shown


def test_an_encoders_output_is_a_whole_sample(tmp_path):
    model = shutil.copy(EXPORTS / "optimum_t5_merged.onnx", tmp_path)
    (tmp_path / "config.json").write_text('{"decoder_start_token_id": 0}')
    states = np.random.default_rng(0).standard_normal((1, 7, 16))
    feed = {"encoder_hidden_states": states, "encoder_attention_mask": np.ones((1, 7))}
    report = lpconvert.to_fp16(model, calib=[feed], keep_cache_types=False)
    assert report.passed and report.outputs[0].tokens == 32
    assert any("wrote the 'input_ids' of 1 of 1 sample," in x for x in report.warnings)


@pytest.mark.parametrize(
    ("limited", "axis", "size", "note"),
    [("input_ids", 1, 1, "one token at a time"), ("past_key_values.0.key", 2, 0, "in one call")],
)
def test_a_decoder_that_takes_less_than_it_declares(tmp_path, limited, axis, size, note):
    def refuse_more(graph):
        nodes = onnx.parser.parse_graph(
            f"""g () => () {{
            n = Shape<start = {axis}, end = {axis + 1}>("{limited}")
            allowed = Constant<value_floats = {[0.0] * (size + 1)}>()
            nothing = Gather(allowed, n)
            logits = Add(unchecked, nothing) }}"""
        ).node
        graph.node[-1].output[0] = "unchecked"
        graph.node.extend(nodes)

    model, text = written(tmp_path)
    text.write_text(text_lines(1, longest=12)[0])
    report = lpconvert.compare_models(edited(model, refuse_more), model, eval=text)
    assert report.passed and any(note in x for x in report.warnings)


def test_calibration_counts_passages_and_is_the_same_in_two_processes(tmp_path):
    model, text = written(tmp_path, merged=True)
    alone, shared = (lpconvert.calibrate_model(model, calib=text, jobs=x) for x in (1, 2))
    assert alone["samples"] == 3 and alone["tensors"] == shared["tensors"]
    for branch in "then_branch", "else_branch":
        assert any(name.startswith(f"/{branch}") for name in alone["tensors"])


@pytest.mark.parametrize("name", ["tokenizer.json", "texts/a.csv"])
def test_no_report_replaces_the_tokenizer_or_the_text(tmp_path, name):
    model, text = written(tmp_path)
    (tmp_path / "texts").mkdir()
    (tmp_path / "texts/a.csv").write_text(f"text\n{text.read_text()}")
    before = (tmp_path / name).read_bytes()
    with pytest.raises(LpconvertError, match="input"):
        lpconvert.to_fp16(model, calib=tmp_path / "texts", report=tmp_path / name)
    assert (tmp_path / name).read_bytes() == before


def test_a_job_runs_again_when_its_text_or_tokenizer_changes(tmp_path):
    text = written(tmp_path, cache=False)[1]
    (tmp_path / "texts").mkdir()
    text = text.rename(tmp_path / "texts/a.txt")
    jobs = tmp_path / "jobs.yaml"
    job_file("model.onnx", at=jobs, calib="texts")

    def status():
        return lpconvert.run_jobs(jobs).jobs[0].status

    assert [status(), status()] == ["converted", "skipped"]
    tokenizer(WORDS[:2] + WORDS[:1:-1]).save(str(tmp_path / "tokenizer.json"))
    assert status() == "converted"
    text.write_text(text_lines(1, seed=1)[0])
    assert status() == "converted"
