"""A decoder takes each passage as a prompt and single steps, on a cache that starts empty."""

import functools
import json
import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lpconvert.analysis.kv_cache import find_cache
from lpconvert.errors import ConfigError, SampleError
from lpconvert.runtime import Runtime
from lpconvert.samples import open_samples
from lpconvert.samples.find_probes import find_probes
from lpconvert.samples.run import first_calls, first_samples, run_samples
from lpconvert.settings.options import SampleOptions
from tests.decoders import HEAD, HEADS, WORDS, decoder, loaded, renamed, write_decoder

EXPORTS = Path(__file__).parents[1] / "passes/fusion/exports"
IDS = np.random.default_rng(0).integers(2, 32, (2, 12))
GLOBS = (("memory.*", "new_memory.*"),)


@functools.cache
def opened(name=None, **options):
    model = loaded(onnx.load(EXPORTS / f"{name}.onnx") if name else decoder(**options))
    return model, Runtime().open(model, threads=1)


def run(session, samples):
    """The calls, and each passage's logits joined from them."""
    calls = list(run_samples(session, samples))
    joined = [[calls[at].outputs["logits"] for at in stream] for stream in samples.streams]
    return calls, [np.concatenate(parts, 1) for parts in joined]


def whole_logits(ids, mask=None):
    mask = np.ones_like(ids) if mask is None else mask
    feed = {"input_ids": ids, "attention_mask": mask}
    positions = np.maximum(mask.cumsum(1) - 1, 0)
    return opened(cache=False)[1].run(feed | {"position_ids": positions})["logits"]


def empty_cache(model, rows):
    return {x: np.zeros((rows, HEADS, 0, HEAD), np.float32) for x, _ in find_cache(model).pairs}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gemm": True},
        {"merged": True},
        {"builder": True},
        {"builder": True, "head_size": "kv_cache_dim"},
        {"ids": np.int32},
        {"length": 1},
        {"length": 5},
        {"cache": False, "length": 40},
    ],
    ids=str,
)
def test_steps_give_the_logits_of_one_call(tmp_path, options):
    path, results = write_decoder(tmp_path, passages=3), []
    for model, session in (opened(cache=False), opened(**options)):
        samples = open_samples(tmp_path / "calib.txt", model, SampleOptions(), path)
        results.append(run(session, samples)[1])
    assert samples.count == 3
    assert samples.cache_outputs == {x.name for x in model.graph.outputs} - {"logits"}
    for whole, joined in zip(*results, strict=True):
        np.testing.assert_allclose(joined[:, : whole.shape[1]], whole, atol=1e-4)


@pytest.mark.parametrize(
    ("length", "calls"), [(1, [1]), (2, [1, 1]), (5, [3, 1, 1]), (12, [8, 1, 1, 1, 1])]
)
def test_a_prompt_is_followed_by_a_few_steps(length, calls):
    model, session = opened(merged=True)
    samples = open_samples([{"input_ids": IDS[:, :length]}], model, SampleOptions())
    feeds = [call.feed for call in run(session, samples)[0]]
    assert [x["input_ids"].shape[1] for x in feeds] == calls
    assert [x["past_key_values.1.value"].shape[2] for x in feeds] == [0, *np.cumsum(calls)[:-1]]
    assert [x["use_cache_branch"].item() for x in feeds] == [False] + [True] * (len(calls) - 1)
    assert bool(samples.state) == (length > 1)
    assert bool(samples.cache_outputs) == (length > 2) != samples.leaves_cache_untried
    assert not first_samples(samples, 1).cache_outputs


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    paddings=st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=2, max_size=2),
    cached=st.none() | st.integers(0, 11),
    has_positions=st.booleans(),
    merged=st.booleans(),
)
def test_padded_batches_with_any_cache(paddings, cached, has_positions, merged):
    model, session = opened(merged=merged)
    mask = np.array([[left <= at < 12 - right for at in range(12)] for left, right in paddings])
    mask, start = mask.astype(np.int64), cached or 0
    positions = np.maximum(mask.cumsum(1) - 1, 0)
    feed = {"input_ids": IDS[:, start:], "attention_mask": mask}
    feed |= {"position_ids": positions[:, start:]} if has_positions else {}
    feed |= {} if cached is None else empty_cache(model, 2)
    if cached:
        before = {"input_ids": IDS, "attention_mask": mask, "position_ids": positions}
        outputs = opened()[1].run(
            {x: y[:, :start] for x, y in before.items()} | empty_cache(model, 2)
        )
        feed |= {x: outputs[source] for x, source in find_cache(model).pairs}
    (joined,) = run(session, open_samples([feed], model, SampleOptions()))[1]
    is_real = mask[:, start:] == 1
    assert not is_real[:, joined.shape[1] :].any()
    expected = whole_logits(IDS, mask)[:, start:][is_real]
    np.testing.assert_allclose(joined[is_real[:, : joined.shape[1]]], expected, atol=1e-4)


def test_steps_take_tokens_and_not_the_padding_after_them():
    model, _ = opened()
    feed = {"input_ids": IDS[:1], "attention_mask": np.arange(12)[None] < 7}
    samples = open_samples([feed], model, SampleOptions())
    assert [x["input_ids"].tolist() for x in samples][1:] == [[[x]] for x in IDS[0, 3:7]]


def test_calls_of_a_fixed_length_stay_within_the_positions(tmp_path):
    (model, session), path = opened(builder=True, length=5), write_decoder(tmp_path)
    (text := tmp_path / "long.txt").write_text(" ".join(WORDS))
    (joined,) = run(session, open_samples(text, model, SampleOptions(), path))[1]
    assert joined.shape[1] == 125


def test_half_a_cache_is_an_error():
    model, _ = opened()
    feed = {"input_ids": IDS} | dict(list(empty_cache(model, 2).items())[:1])
    with pytest.raises(SampleError, match=r"but not 'past_key_values.0.value'"):
        open_samples([feed], model, SampleOptions())


def test_unknown_head_sizes_are_an_error():
    with pytest.raises(SampleError, match=r"what size an empty 'past_key_values.0.key' has"):
        open_samples([{"input_ids": IDS}], loaded(decoder(head_size="size")), SampleOptions())


@pytest.mark.parametrize("name", ["optimum_gpt2", "optimum_llama", "optimum_t5_merged"])
def test_optimums_exports(name):
    model, session = opened(name)
    states = np.random.default_rng(0).standard_normal((2, 7, 16))
    feed = {"input_ids": IDS, "encoder_hidden_states": states}
    samples = open_samples(
        [feed | {"encoder_attention_mask": np.ones((2, 7))}], model, SampleOptions()
    )
    (joined,), (whole,) = (run(session, x)[1] for x in (samples, samples.in_calls_of(99)))
    assert len(samples) == 5 and len(samples.cache_outputs) == len(model.graph.outputs) - 1
    np.testing.assert_allclose(joined, whole, atol=1e-4)


def test_an_encoders_cache_that_is_given_is_kept():
    (merged, session), (with_past, other) = (
        opened("optimum_t5_merged"),
        opened("optimum_t5_decoder"),
    )
    rng = np.random.default_rng(0)
    cache = {x: rng.standard_normal((2, 2, 7, 8)) for x in find_cache(with_past).of_encoder}
    feed = {"input_ids": IDS[:, :4], "encoder_attention_mask": np.ones((2, 7))} | cache
    samples = open_samples([feed], with_past, SampleOptions())
    assert [x["input_ids"].shape for x in samples] == [(2, 1)] * 4
    assert run(other, samples)[1][0].shape == (2, 4, 32)

    feed |= {"encoder_hidden_states": np.zeros((2, 7, 16)), "use_cache_branch": [True]}
    samples = open_samples([feed], merged, SampleOptions())
    last = run(session, samples)[0][-1].feed
    assert all(np.allclose(last[name], array) for name, array in cache.items())
    assert {x.split(".")[2] for x in samples.cache_outputs} == {"decoder"}
    with pytest.raises(
        SampleError, match=r"no array for the input 'past_key_values.0.encoder.key'"
    ):
        open_samples([{x: feed[x] for x in feed if x not in cache}], with_past, SampleOptions())


def test_the_original_writes_the_ids_for_an_encoders_output(tmp_path):
    model, session = opened("optimum_t5_merged")
    states = np.random.default_rng(0).standard_normal((2, 7, 16))
    feed = {"encoder_hidden_states": states, "encoder_attention_mask": np.ones((2, 7))}

    def written(*feeds, **config):
        (tmp_path / "generation_config.json").write_text(json.dumps(config))
        path = tmp_path / "onnx/decoder.onnx"
        return open_samples(feeds, model, SampleOptions(), path, lambda: session).in_calls_of(99)

    given, made = samples = written(feed | {"input_ids": IDS}, feed, decoder_start_token_id=5)
    ids = made["input_ids"]
    assert np.array_equal(given["input_ids"], IDS)
    assert ids.shape == (2, 32) and (ids[:, 0] == 5).all()
    np.testing.assert_array_equal(run(session, samples)[1][1].argmax(-1)[:, :-1], ids[:, 1:])
    (ended,) = written(feed, decoder_start_token_id=5, eos_token_id=ids[:, 1].tolist())
    np.testing.assert_array_equal(ended["input_ids"], ids[:, :2])
    with pytest.raises(SampleError, match="with a decoder_start_token_id beside the model"):
        written(feed)
    with pytest.raises(SampleError, match="out of data bounds"):
        written(feed, decoder_start_token_id=32)


@pytest.mark.parametrize("form", ["text", "passages", "steps", "steps after a phantom token"])
def test_state_names_other_caches_by_globs(tmp_path, form):
    model = loaded(renamed(decoder(), past_key_values="memory", present="new_memory"))
    assert find_cache(model) is None
    path, ids, places = write_decoder(tmp_path), IDS[:1], np.arange(12)[None]
    extra = int("phantom" in form)
    mask = (np.arange(12 + extra) >= extra)[None]
    cuts = [(0, 12)] * 2 if form == "passages" else [(0, 10), (10, 11), (11, 12)]
    source = [
        {
            "input_ids": ids[:, a:b],
            "position_ids": places[:, a:b],
            "attention_mask": mask[:, : b + extra],
        }
        for a, b in cuts
    ]
    if form == "text":
        (source := tmp_path / "one.txt").write_text(" ".join(WORDS[x] for x in ids[0]))
    samples = open_samples(source, model, SampleOptions(state=GLOBS), path)
    assert samples.are_passages == ("steps" not in form) and len(samples.state) == 4
    joined = run(Runtime().open(model), samples)[1][-1]
    np.testing.assert_allclose(joined, whole_logits(ids), atol=1e-4)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (("memory.*", "present.*"), "no input matches 'memory"),
        (("past_key_values.*", "present"), "the same number of"),
        (("past_key_values.*", "next.*"), "has no output 'next.0.key'"),
    ],
)
def test_globs_that_do_not_fit(state, message):
    with pytest.raises(ConfigError, match=message):
        open_samples([{"input_ids": IDS}], opened()[0], SampleOptions(state=(state,)))


def test_a_cache_of_a_fixed_size_is_run_as_it_is_given(tmp_path):
    proto, path = decoder(length=1), write_decoder(tmp_path)
    for value in (*proto.graph.input[1:2], *proto.graph.input[3:], *proto.graph.output[1:]):
        dims = value.type.tensor_type.shape.dim
        dims[min(2, len(dims) - 1)].dim_value = 5 if value.name.startswith("past") else 6
    model = loaded(proto)
    feed = {x: np.ones((1, HEADS, 5, HEAD)) for x, _ in find_cache(model).pairs}
    feed |= {"input_ids": [[3]], "position_ids": [[5]], "attention_mask": np.ones((1, 6))}
    samples = open_samples([feed], model, SampleOptions())
    assert len(run(Runtime().open(model), samples)[0]) == 1 and not samples.cache_outputs
    with pytest.raises(SampleError, match="cannot fill the input 'attention_mask'"):
        open_samples(tmp_path / "calib.txt", model, SampleOptions(), path)


def test_a_copy_for_a_worker_runs_alike(tmp_path):
    (model, session), path = opened(), write_decoder(tmp_path, passages=2)
    samples = open_samples(tmp_path / "calib.txt", model, SampleOptions(), path)
    part = samples.select(samples.streams[1:])
    copy = pickle.loads(pickle.dumps(part))
    assert part.tokenizer is samples.tokenizer and copy.tokenizer is None
    assert copy.label(2).endswith("calib.txt:2, step 2")
    np.testing.assert_array_equal(run(session, copy)[1][0], run(session, samples)[1][1])


def test_the_first_calls_take_both_branches():
    feeds = [{"input_ids": IDS[:, :1]}, {"input_ids": IDS}]
    samples = open_samples(feeds, opened(merged=True)[0], SampleOptions())
    assert [x["use_cache_branch"].item() for x in first_calls(samples, 1)] == [False, True]


@pytest.mark.parametrize(
    "options",
    [{"merged": True}, {"builder": True, "head_size": "size"}, {"name": "optimum_t5_merged"}],
    ids=str,
)
def test_probes_read_a_cache_of_their_own(options):
    model, session = opened(**options)
    probes = find_probes(model, session, 0)
    assert probes.count == 2 and len(probes.cache_outputs) == len(model.graph.outputs) - 1
