import json

import pytest
from formats.fuzzing import fuzz, mutated
from formats.mindspore_writers import FC, LOG, Float, Op, encode, graph, record, write_events

from traindbg.formats.opening import open_folder
from traindbg.store.graph import read_graph
from traindbg.store.lineage import read_lineage


def entries(**values):
    return [{1: key, 2: value} for key, value in values.items()]


def loss(step, value):
    return {2: step, 5: {1: [{1: "loss/auto", 3: Float(value)}]}}


def train(rate):
    return {
        6: {1: {1: "Adam", 2: Float(rate), 4: 3}, 2: {2: 96}, 3: {1: "Net", 2: Float(0.5)}, 4: {3: '{"ckpt": "a"}'}}
    }


SOURCE = {2: {1: entries(op_type="Mnist", usage="None")}, 4: {1: {4: entries(count=-1)}, 3: [Float(0.5)]}}
MAP = {2: {1: entries(op_type="Map"), 2: entries(columns={1: ["x", ""]}), 3: entries(flag=1)}, 3: [{2: [8, 8]}]}
LINEAGE = [{9: MAP | {1: [SOURCE]}}, {10: {1: [{3: entries(hidden=16)}, {5: entries(dropout=0.1)}]}}, train(0.01)]
EVALUATION = {7: {2: '{"accuracy": 0.9, "matrix": [1]}', 3: {2: 64}}}
BUCKETS = [{1: -1.0, 2: 2.0, 3: 1}, {1: 1.0, 2: 2.0, 3: 2}]
VALUES = [
    {1: "fc.weight/auto", 9: {1: BUCKETS, 5: 3.0, 6: -1.0, 7: 3.0, 8: 3}},
    {1: "labels", 8: {1: [1, 2], 2: 4, 3: [Float(7), Float(9)]}},
]
EVENTS = [
    {3: "MindSpore.Event:1"},
    {4: graph([Op(FC, ["inputs0", "fc.weight"], None), LOG], ["inputs0"], ["fc.weight"], LOG.name)},
    loss(1, 4),
    loss(2, 3),
    loss(2, 2),
    {2: 2, 5: {1: VALUES}},
]


def losses(top):
    return [(row["step"], row["value"]) for row in open_folder(top).table("scalars").to_pylist()]


def test_lineage(tmp_path):
    write_events(tmp_path, "lineage", LINEAGE, time=99)
    write_events(tmp_path, "lineage", [EVALUATION], time=100)
    lineage = read_lineage(open_folder(tmp_path))
    counts = {"train_dataset_count": 96, "test_dataset_count": 64}
    assert (
        lineage.hyperparameters == {"optimizer": "Adam", "learning_rate": 0.01, "epoch": 3, "network": "Net"} | counts
    )
    assert (lineage.metrics, lineage.user_defined) == ({"loss": 0.5, "accuracy": 0.9}, {"hidden": 16, "dropout": 0.1})
    assert [each.path for each in lineage.checkpoints] == ["a"]
    assert lineage.dataset_graph == {
        "op_type": "Map",
        "flag": True,
        "columns": ["x", None],
        "operations": [{"size": [8, 8]}],
        "children": [{"op_type": "Mnist", "usage": None, "sampler": {"count": -1, "weights": [0.5]}, "children": []}],
    }
    write_events(tmp_path, "lineage", [train(0.2), train(0.3)], time=101)
    again = read_lineage(open_folder(tmp_path))
    assert (again.hyperparameters["learning_rate"], again.metrics, again.dataset_graph) == (0.3, {"loss": 0.5}, None)


def test_scalars_histograms_tensors_and_the_graph(tmp_path):
    write_events(tmp_path, "MS", EVENTS)
    run = open_folder(tmp_path)
    assert (losses(tmp_path), run.steps, run.findings) == ([(1, 4), (2, 2)], 2, [])
    weight, labels = run.table("stats").to_pylist()
    assert [weight[key] for key in ("name", "role", "count", "mean")] == ["fc.weight", "weight", 3, 1]
    assert [weight[key] for key in ("shape", "dtype", "zeros", "rms")] == [None] * 4
    [fact] = run.table("facts").to_pylist()
    assert json.loads(fact["text"]) == [[-1, 2, 1], [1, 2, 2]]
    assert (labels["dtype"], run.load(run.dumps()[0]).tolist()) == ("int32", [[7, 9]])
    assert [node.op for node in read_graph(run) if node.op] == ["matmul", "log"]


def test_devices_are_ranks(tmp_path):
    for device in (0, 3):
        write_events(tmp_path, "MS", [loss(1, device)], device=device)
    assert open_folder(tmp_path).ranks == [0, 3]


@pytest.mark.parametrize(("last", "severity"), [(1, "warning"), (float("nan"), "error")])
def test_a_loss_that_is_not_finite(tmp_path, last, severity):
    write_events(tmp_path, "MS", [loss(1, 1), loss(2, float("inf")), loss(3, last)])
    assert [(each.step, each.severity) for each in open_folder(tmp_path).findings] == [(2, severity)]


@pytest.mark.parametrize(
    ("tail", "kept", "problem"),
    [
        (record(loss(2, 2))[:-1], [1], "is cut short"),
        (record(loss(2, 2))[:5], [1], "is cut short"),
        (record(loss(2, 2), length=2**62), [1], "is cut short"),
        (record(loss(2, 2)).replace(b"loss", b"moss") + record(loss(3, 3)), [1, 3], "has a damaged record"),
        (record(loss(-2, 2)) + record(loss(3, 3)), [1, 3], "out of range"),
        (b"\1" * 40, [1], "is damaged from byte"),
    ],
    ids=range(6),
)
def test_a_bad_record_loses_only_itself(tmp_path, tail, kept, problem):
    path = write_events(tmp_path, "MS", [])
    path.write_bytes(record(loss(1, 1)) + tail)
    assert [step for step, _ in losses(tmp_path)] == kept
    assert problem in open_folder(tmp_path).damaged[path]


@pytest.mark.parametrize("depth", [80, 3000])
def test_a_dataset_graph_that_nests_too_deeply(tmp_path, depth):
    stage = b""
    for _ in range(depth):
        stage = encode({1: stage})
    path = write_events(tmp_path, "lineage", [{9: stage}, train(0.01)])
    run = open_folder(tmp_path)
    assert "nests too deeply" in run.damaged[path]
    assert read_lineage(run).hyperparameters["epoch"] == 3


def test_fuzzed_framing(tmp_path):
    fuzz(tmp_path, [write_events(tmp_path, "MS", EVENTS), write_events(tmp_path, "lineage", LINEAGE)], rounds=10)


@pytest.mark.parametrize(("kind", "events"), [("MS", EVENTS), ("lineage", [*LINEAGE, EVALUATION])])
def test_fuzzed_events_with_sound_crcs(tmp_path, kind, events):
    def mutate(_, rng):
        return b"".join(record(mutated(encode(event), rng)) for event in events * 8)

    fuzz(tmp_path, [write_events(tmp_path, kind, events)], rounds=8, mutate=mutate)
