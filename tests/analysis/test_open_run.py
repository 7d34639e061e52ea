"""The Python API, on a real run with dumps."""

import csv
import gc
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from watching import batches, log_first, train, watched

import traindbg
from traindbg import TraindbgError

RANGE = "tensor_range range_start_inclusive=-0.2 range_end_inclusive=0.3 range_percentage_gt=1 on fc1:output"
CHANGES = ["weight_change_too_large abs_mean_update_ratio_gt=1e-6", "weight_not_changed rtol=0.02", RANGE]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.act, self.fc2 = nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)
        self.add_module("=idle", nn.Identity())

    def forward(self, x):
        hidden = self.act(self.fc1(x))
        return self.fc2(hidden)


def record(folder, **options):
    gc.collect()
    return traindbg.open_run(str(watched(lambda: train(Net(), batches(5)) and None, folder, **options).run.path))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return record(tmp_path_factory.mktemp("run"), dump_step="0-2", dump_mode="all")


def names(items):
    return [item.name for item in items]


def test_what_a_run_has(run):
    assert (run.state, run.ranks, run.steps(), run.steps(dumped=True)) == ("finished", [0], [0, 1, 2, 3, 4], [0, 1, 2])
    assert run.steps(ranks=1) == run.nodes(ranks=1) == run.tensors(ranks=[1]) == run.tensors(steps=[]) == []


def test_nodes_by_name_pattern_and_source(run):
    assert names(run.nodes("fc*")) == names(run.nodes(re.compile(r"^FC\d$", re.I))) == ["fc1", "fc2"]
    assert (names(run.nodes("Net/act")), names(run.nodes("Net")), run.nodes("N*t/" * 2)) == (["act"], [""], [])
    line = Net.forward.__code__.co_firstlineno + 1
    assert names(run.nodes(source=f"test_open_run.py:{line}")) == names(run.nodes(source="hidden =")) == ["fc1", "act"]
    assert run.nodes(source=f"open_run.py:{line}") == []
    assert names(run.tensors(source=re.compile("return self"), steps=4, roles="output")) == ["fc2:output"]


def test_walking_the_graph(run):
    (act,) = run.nodes("act")
    assert (act.kind, names(act.inputs), names(act.outputs), act.parent.kind) == ("Tanh", ["fc1"], ["fc2"], "Net")
    assert act in act.parent.children
    (fed,) = act.inputs[0].tensors(steps=1, roles="output")
    assert fed.consumers == run.tensor("act:input").consumers == [act]
    assert names(run.tensor("fc2.weight").consumers) == ["fc2"] and run.tensor("fc2.bias:grad").consumers == []
    assert np.allclose(np.tanh(fed.numpy()), run.tensor("act:output", step=1).numpy(), atol=1e-6)


def test_tensors_have_statistics_and_where_dumped_values(run):
    weights = run.tensors("fc1.weight", steps=range(0, 99, 2))
    assert [(each.step, each.is_dumped) for each in weights] == [(0, True), (2, True), (4, False)]
    with pytest.raises(TraindbgError, match="--dump-step 4"):
        weights[-1].numpy()
    everything = run.tensors(dumped=True, steps=1)
    assert {"fc1:input", "fc2:output_grad", "fc2.bias:grad"} < set(names(everything))
    assert all(each.stats.max == each.numpy().max() and each.node for each in everything)
    assert run.tensors(slots=1) == []


def test_tables(run):
    assert run.table("scalars", steps=[1, 3])["step"].unique().to_pylist() == [1, 3]
    assert run.sql("select count(*) n from stats").to_pylist() == [{"n": len(run.table())}]
    assert run.table(ranks=5).schema == run.table().schema and len(run.summary(ranks=5)) == 0
    limit = sorted(max(each.stats.max, -each.stats.min) for each in run.tensors("fc1:output"))[2]
    (row,) = [row for row in run.summary(limit=limit).to_pylist() if row["name"] == "fc1:output"]
    assert (row["rows"], row["out_of_range"], row["clean"], row["nan"]) == (5, 2, 3, 0)


def test_dumps_give_the_measurements_that_a_live_watch_takes(run, folder):
    measured = record(folder, watches=CHANGES)
    for watch in CHANGES:
        expected = [hit for hit in measured.check(watch).hits if hit.step <= 2]
        found = run.check(watch)
        assert expected and [(hit.step, hit.tensor) for hit in found.hits] == [(h.step, h.tensor) for h in expected]
        assert [hit.values for hit in found.hits] == [pytest.approx(hit.values) for hit in expected]
        assert not found.complete and {each.first_step for each in found.unjudged if each.error_code == 32} == {3}


def test_a_change_is_never_taken_over_several_steps(folder):
    with pytest.raises(TraindbgError, match="consecutive steps"):
        record(folder, dump_step="1|3").check("weight_not_changed")


def test_chosen_tensors_are_checked_whatever_their_role(run):
    found = run.check("weight_change_too_large abs_mean_update_ratio_gt=0", tensors=run.tensors("act:output", steps=2))
    now, before = (run.tensor("act:output", step=step).numpy().astype("f8") for step in (2, 1))
    (hit,) = found.hits
    assert found.complete and (hit.tensor, hit.limits["abs_mean_update_ratio_gt"]) == ("act:output", 0)
    assert hit.values["abs_mean_update_ratio_gt"] == pytest.approx(abs(now - before).mean() / abs(before).mean())


def test_the_graph_is_exported(run, tmp_path):
    run.export_graph(tmp_path / "graph.csv")
    rows = {row["name"]: row for row in csv.DictReader((tmp_path / "graph.csv").read_text().splitlines(True))}
    assert (rows["act"]["inputs"], rows["act"]["outputs"]) == ("fc1", "fc2") and "'=idle" in rows
    run.export_graph(tmp_path / "graph.dot")
    assert (tmp_path / "graph.dot").read_text().count("->") >= 2


@pytest.mark.parametrize(
    "misuse",
    [
        lambda run: run.tensors(steps="3"),
        lambda run: run.tensors(roles="outputs"),
        lambda run: run.table("rows"),
        lambda run: run.check(["tensor_overflow"]),
        lambda run: run.check("dead_units", tensors=[]),
        lambda run: run.export_graph("graph.xlsx"),
        lambda run: traindbg.open_run(run.path / "nowhere"),
    ],
)
def test_misuse_raises_our_error(run, misuse):
    with pytest.raises(TraindbgError):
        misuse(run)


def test_a_damaged_file_is_warned_of(run, tmp_path):
    copy = shutil.copytree(run.path, tmp_path / "copy")
    next(copy.glob("*/stats-*")).write_bytes(b"")
    with pytest.warns(RuntimeWarning, match="damaged"):
        assert len(traindbg.open_run(copy).table()) == 0


def test_a_fault_and_what_it_saved(folder):
    run = traindbg.open_run(watched(lambda: train(log_first(), batches(3, bad_step=1)), folder).run.path)
    assert run.findings[0].op == "log" and run.check("tensor_overflow on 0:output").hits[0].step == 1
    assert torch.tensor(run.tensor("op/input0").numpy()).log().isinf().sum() == run.tensor("op/result").stats.neg_inf


def test_it_needs_no_torch(run):
    script = """
import sys, traindbg
run = traindbg.open_run(sys.argv[1])
run.check("weight_not_changed"), run.tensor("act:input").stats
sys.exit("torch" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script, run.path]).returncode == 0
