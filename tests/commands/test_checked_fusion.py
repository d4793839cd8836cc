"""A fusion is checked against the original, and undone if the two disagree."""

import onnx
import pytest

import lpconvert
from lpconvert.graph.serde import to_proto
from lpconvert.passes.fusion import fold_affine
from lpconvert.passes.fusion.recurrent import fold_linear as linear
from lpconvert.passes.fusion.recurrent import lstm
from tests.helpers import parse
from tests.passes.fusion.recurrent.graphs import Net, random
from tests.passes.fusion.recurrent.test_cells import STATES
from tests.passes.fusion.recurrent.test_loops import scan


def fuse_file(model, folder, **options):
    onnx.save(to_proto(model), folder / "model.onnx")
    return lpconvert.fuse_model(folder / "model.onnx", **options)


def layer_and_rnn(net, x="x"):
    layer = net.op("MatMul", x, net.weight(3, 8))
    return layer, net.op("RNN", layer, net.weight(1, 5, 8), net.weight(1, 5, 5), hidden_size=5)


def statuses(report):
    return {fusion.node: fusion.status for fusion in report.fusions}


@pytest.mark.parametrize("spoilt", [[0], [2], [1, 2]])
def test_only_the_wrong_fusions_are_undone(spoilt, tmp_path, monkeypatch):
    net, fold = Net(), linear._folded_weights
    nodes = [layer_and_rnn(net)[1] for _ in range(3)]
    wrong = [nodes[index] for index in spoilt]

    def faulty_fold(node, layers):
        weights, bias = fold(node, layers)
        return weights, bias + (node.name in wrong)

    monkeypatch.setattr(linear, "_folded_weights", faulty_fold)
    model, feeds = net.model("float[4, 2, 3] x", *nodes), [{"x": random(4, 2, 3)}]
    report = fuse_file(model, tmp_path, eval=feeds)
    assert statuses(report) == {x: "undone" if x in wrong else "verified" for x in nodes}
    assert report.passed and report.ops["MatMul"]["fp32"] == len(wrong)
    assert sum("was undone" in warning for warning in report.warnings) == len(wrong)


def test_the_step_that_replaces_an_undone_loop_fusion_is_checked_too(tmp_path, monkeypatch):
    net, store = Net(), lstm.LstmWriter._store
    monkeypatch.setattr(lstm.LstmWriter, "_store", lambda *given: store(*given[:3], given[3] + 1))
    report = fuse_file(net.model(f"float[4, N, 3] x, {STATES}", *scan(net)), tmp_path)
    assert [fusion.status for fusion in report.fusions] == ["undone", "undone"]
    assert not report.changed and "LSTM" not in report.ops


def test_an_excluded_node_is_absorbed_neither_over_the_sequence_nor_step_by_step(tmp_path):
    net = Net()
    model = net.model(f"float[4, N, 3] x, {STATES}", *scan(net))
    onnx.save(to_proto(model), tmp_path / "model.onnx")
    report = lpconvert.to_fp16(tmp_path / "model.onnx", exclude_ops=["Tanh"])
    assert {fusion.reason for fusion in report.fusions} == {"excluded"}
    assert "LSTM" not in report.ops


def test_a_random_model_keeps_its_fusion_unverified_and_says_why(tmp_path):
    net = Net()
    _, node = layer_and_rnn(net)
    # Without a seed, the draws depend on the node's place in the graph, which the fusion changes.
    noisy = net.op("Add", node, net.op("RandomNormalLike", node))
    report = fuse_file(net.model("float[4, 2, 3] x", noisy), tmp_path)
    assert statuses(report) == {node: "not_verified"}
    assert "two runs of the original itself agree to only" in report.warnings[0]


def normalised_convolutions(folder, count):
    lines = [
        f"c{i} = Conv(t{i}, k{i}) t{i + 1} = BatchNormalization(c{i}, v, v, v, v)"
        for i in range(count)
    ]
    text = f"g(float[1,4,3,3] t0) => (float[1,4,3,3] t{count}) {{ {' '.join(lines)} }}"
    kernels = {f"k{i}": random(4, 4, 1, 1, seed=i) for i in range(count)}
    onnx.save(parse(text, v=abs(random(4)) + 1, **kernels), folder / "model.onnx")
    return folder / "model.onnx"


@pytest.mark.parametrize(("count", "wrong"), [(3, []), (3, [1]), (12, range(12))])
def test_a_batch_norm_is_reported_and_undone_by_itself(count, wrong, tmp_path, monkeypatch):
    scale, spoilt = fold_affine.scale_outputs, {f"c{i}" for i in wrong}
    monkeypatch.setattr(
        fold_affine, "scale_outputs", lambda x, factors: scale(x, factors + (x.name in spoilt))
    )
    report = lpconvert.to_fp16(normalised_convolutions(tmp_path, count))
    assert {(x.kind, x.node, *x.absorbed, x.status) for x in report.fusions} == {
        ("batch_norm", f"c{i}", f"t{i + 1}", "undone" if i in wrong else "verified")
        for i in range(count)
    }
    assert sum(report.ops.get("BatchNormalization", {}).values()) == len(wrong)


def test_a_second_rule_does_not_repeat_an_undone_fusion(tmp_path, monkeypatch):
    scale = fold_affine.scale_outputs
    monkeypatch.setattr(fold_affine, "scale_outputs", lambda x, factors: scale(x, factors + 1))
    report = lpconvert.to_int8(normalised_convolutions(tmp_path, 1), weights_only=True)
    assert [(x.kind, x.status) for x in report.fusions] == [("batch_norm", "undone")]
