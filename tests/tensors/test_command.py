"""`traindbg tensor` on real runs."""

import gc
import json
import shutil

import numpy as np
import pytest
import torch
from watching import batches, log_first, mlp, train, watched

from traindbg.cli.main import main


@pytest.fixture(scope="module")
def dumped(tmp_path_factory):
    weights = []

    def job():
        model = mlp().bfloat16()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        for x in batches(6):
            weights.append(model[0].weight.detach().float().numpy().copy())
            train(model, [x.bfloat16()], optimizer=optimizer)

    gc.collect()
    return watched(job, tmp_path_factory.mktemp("dumped"), dump_step="1|3-4").run.path, weights


@pytest.fixture
def command(capsys):
    def run(*words, status=0):
        capsys.readouterr()
        assert main(["tensor", *map(str, words)]) == status
        said = capsys.readouterr()
        return json.loads(said.out) if "--json" in words else said.out + said.err

    return run


def test_listing(dumped, command):
    run, _ = dumped
    assert {each["step"] for each in command(run, "--json")["tensors"]} == {1, 3, 4}
    assert "1, 3-4" in command(run)
    listed = command(run, "2", "--step", 3, "--json")["tensors"]
    assert {each["name"] for each in listed} >= {"2:output", "2.weight", "2.bias:grad"}
    assert all(each["name"].startswith("2") and each["step"] == 3 for each in listed)


@pytest.mark.parametrize("name", ["0.weight", "Sequential/0.weight", " 0.WEIGHT ", "0.w*t"])
def test_a_tensor_is_found_and_defaults_to_its_last_step(dumped, command, name):
    run, weights = dumped
    shown = command(run, name, "--json")
    assert (shown["step"], shown["dtype"], shown["values"]) == (4, "bfloat16", weights[4].tolist())


def test_the_change_is_since_the_previous_dumped_step(dumped, command):
    run, weights = dumped
    change = command(run, "0.weight", "--step", 3, "--change", "--json")["change"]
    assert change["step"] == 1 and change["values"] == (weights[3].astype("f8") - weights[1]).tolist()
    assert "Nothing changed" in command(run, "0.weight", "--tolerance", 1)


def test_a_slice_is_saved(dumped, command, tmp_path):
    run, weights = dumped
    assert "float32" in command(run, "0.weight", "--step", 1, "--slice", "[-1, :2]", "--save", tmp_path / "w.npy")
    assert np.array_equal(np.load(tmp_path / "w.npy"), weights[1][-1, :2])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["0.wieght"], "Did you mean 0.weight"),
        (["0.weight", "--step", 2], "1, 3, 4"),
        (["0.weight", "--rank", 2], "rank 2"),
        (["0.weight", "--step", 1, "--change"], "before step 1"),
        (["*.weight", "--slice", "0"], "matches 2 tensors"),
        (["--slice", "0"], "Name the tensor"),
        (["0.weight", "--save", "train.py"], ".npy"),
        (["0.weight", "--save", "/no/such/folder/w.npy"], "Cannot write"),
    ],
)
def test_refusals_name_the_cause(dumped, command, words, cause):
    assert cause in command(dumped[0], *words, status=2)


def test_an_empty_dump_says_why(folder, command):
    run = watched(lambda: train(mlp(), batches(2)), folder, dump_step="1", dump_layers=["decoder"]).run.path
    assert "decoder" in command(run) and "decoder" in command(run, "0:output", status=2)


def test_what_a_fault_saved_can_be_seen(folder, command):
    run = watched(lambda: train(log_first(), batches(3, bad_step=1)), folder).run
    assert "--dump-step" in command(run.path) and command(run.path, "--json")["tensors"] == []
    assert command(run.path, "op/result", "--json")["non_finite"]["axes"][0]["whole"] == [2]
    assert command(run.path, "weights/1.0.weight", "--json")["shape"] == [8, 4]
    assert command(run.path, "batch", "--json")["values"][2] == [0] * 4

    batch = run.path / run.findings[0].saved["batch"]
    batch.symlink_to(shutil.move(batch, folder))
    said = command(run.path)
    assert "not one of its own files" in said and "batch/" not in said and "op/result" in said
