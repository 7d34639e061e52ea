"""Three runs as format 1 first wrote them: halted, killed, and of two ranks. The archive must never be made again."""

import json
import math
import tarfile
from pathlib import Path

import numpy as np
import pytest

import traindbg
from traindbg.cli.main import main


@pytest.fixture
def runs(tmp_path):
    with tarfile.open(Path(__file__).with_name("format-1.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "runs"


@pytest.fixture
def ask(capsys):
    def ask(*words):
        assert main([*map(str, words), "--json"]) in (0, 1)
        printed = capsys.readouterr()
        assert printed.err == ""
        return json.loads(printed.out)

    return ask


@pytest.mark.parametrize(
    ("name", "state", "steps", "ranks", "rows"),
    [
        ("halted", "halted", 5, 1, [102, 23, 84, 14]),
        ("killed", "killed", 12, 1, [204, 47, 60, 0]),
        ("ranks", "finished", 12, 2, [408, 96, 131, 0]),
    ],
)
def test_each_opens_whole(runs, ask, name, state, steps, ranks, rows):
    report = ask("report", runs / name)
    assert ([report["run"][key] for key in ("state", "steps", "ranks")], report["gaps"]) == ([state, steps, ranks], [])
    counts = ", ".join(f"(select count(*) from {table})" for table in ("stats", "scalars", "facts", "ops"))
    assert list(ask("sql", runs / name, f"select {counts}")["rows"][0].values()) == rows


def test_the_fault_and_its_op(runs, ask):
    fault = ask("report", runs / "halted")["findings"][0]
    named = [fault[key] for key in ("kind", "step", "phase", "module", "op", "line", "samples")]
    assert named == ["non_finite", 5, "forward", "", "log", 18, [21]]
    assert ask("replay", runs / "halted")["reproduced"]
    run = traindbg.open_run(runs / "halted")
    assert run.tensor("batch/batch.0").numpy()[1, 2] == run.tensor("op/input0").numpy()[1, 2] == -1
    assert run.tensor("weights/fc1.weight").shape == (8, 4)
    assert run.tensor("recent-step5/step0.batch.0").shape == (4, 4)


def test_dumps_agree_with_their_rows(runs):
    tensors = traindbg.open_run(runs / "halted").tensors(dumped=True)
    assert len(tensors) == 40
    for tensor in tensors:
        assert (tensor.numpy().shape, tensor.numpy().max()) == (tensor.shape, tensor.stats.max)
        assert math.isclose(np.abs(tensor.numpy()).mean(), tensor.stats.abs_mean, rel_tol=1e-5)


def test_the_graph_and_measurements(runs):
    run = traindbg.open_run(runs / "halted")
    (activation,) = run.nodes("act")
    assert (activation.kind, activation.inputs[0].name, activation.outputs[0].name) == ("Tanh", "fc1", "fc2")
    assert run.check("weight_change_too_large abs_mean_update_ratio_gt=0.05").hits[0].step == 1


def test_lineage_labels_and_diff(runs, ask):
    listed = {run["path"]: run for run in ask("runs", runs)["runs"]}
    assert (listed["halted"]["tags"], listed["halted"]["remark"]) == (["baseline"], "A negative input.")
    assert (listed["killed"]["hyperparameters"]["learning_rate"], listed["killed"]["metrics"]["accuracy"]) == (
        0.02,
        0.5,
    )
    assert {run["dataset_mark"] for run in listed.values()} == {"3754078166"}
    assert "class Net(nn.Module)" in json.dumps(ask("runs", runs / "ranks"))
    first = ask("diff", runs / "halted", runs / "killed")["first_difference"]
    assert (first["step"], first["phase"]) == (0, "optimizer")


def test_a_newer_format_is_refused(runs, capsys):
    header = runs / "halted" / "run.json"
    header.write_text(json.dumps(json.loads(header.read_text()) | {"format": 2}))
    assert main(["report", str(header.parent)]) == 2
    assert "format 2" in capsys.readouterr().err
