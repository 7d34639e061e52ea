"""`traindbg audit` and `traindbg.audit()` end a job without harm, and tell what they did."""

import json
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest
import torch
from audit.auditing import audited, classify, train
from jobs.common import Net, cnn, mlp
from safetensors.torch import save_file
from torch import nn
from watching import fingerprint, watched

import traindbg
from traindbg.adapters.torch.audit import auditor
from traindbg.conditions.audit_kinds import AUDIT_KINDS
from traindbg.report.summary import report_document

TRAINDBG = Path(sys.executable).with_name("traindbg")
JOB = """
import atexit, os, subprocess, sys, torch
from torch import nn
from torch.utils.data import DataLoader

def save():
    open("real.pt", "w").write("three steps")

def train(wrap=lambda model: model, workers=0):
    model = wrap(nn.Sequential(nn.Linear(4, 8), nn.Softmax(dim=0), nn.Linear(8, 1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in DataLoader(torch.randn(400, 4), batch_size=8, num_workers=workers):
        print("a step")
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

def rank(number):
    from torch.distributed.fsdp import fully_shard
    torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=number, world_size=2)
    try:
        train(fully_shard)
    finally:
        save()
"""


def audit(folder, ending, *options):
    (folder / "real.pt").write_text("a week's work")
    (folder / "job.py").write_text(JOB + textwrap.dedent(ending))
    command = [TRAINDBG, "audit", "--out", "run", "--steps", "3", *options, "job.py"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    assert (folder / "real.pt").read_text() == "a week's work"
    left = [each for each in psutil.process_iter(["cwd", "status"]) if each.info["cwd"] == str(folder)]
    assert not psutil.wait_procs(left, 1)[1]
    assert "Traceback" not in result.stderr, result.stderr
    return result


def test_nothing_is_saved_and_no_process_is_left(tmp_path):
    ending = """
        subprocess.Popen([sys.executable, "-c", "import time; time.sleep(200)"])
        atexit.register(save)
        try:
            train(workers=1)
        finally:
            save()
    """
    result = audit(tmp_path, ending)
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert result.returncode == 1 and lines.count("a step") == 3 and "[1/9] batch_leak" in result.stderr
    assert "does not apply future_leak The targets are not later inputs." in lines
    assert any(line.startswith("found batch_leak ") for line in lines)
    assert "non_finite" in " ".join(lines).partition("Also passed:")[2].partition("Not settled")[0]


def test_spawned_ranks_with_sharded_weights_and_their_parent(tmp_path):
    ending = """
        if __name__ == "__main__":
            torch.multiprocessing.start_processes(rank, nprocs=2, start_method="fork")
            save()
    """
    result = audit(tmp_path, ending, "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["run"]["ranks"], report["run"]["state"]) == (1, 2, "finished")
    assert [(each["kind"], each["op"]) for each in report["findings"]] == [("batch_leak", "softmax")]
    assert report["findings"][0]["dependence"]["columns"] == list(range(8))


def test_ctrl_c_during_an_experiment(tmp_path):
    ending = """
        def interrupt(module, args, calls=[]):
            calls.append(1)
            if len(calls) == 5:
                os.kill(os.getpid(), 2)
        try:
            train(lambda model: model.register_forward_pre_hook(interrupt) and model)
        except KeyboardInterrupt:
            save()
    """
    result = audit(tmp_path, ending)
    assert result.returncode == 130 and "The audit was stopped first." in result.stdout


def test_a_script_that_trains_nothing(tmp_path):
    (tmp_path / "job.py").write_text("print('hello')")
    result = subprocess.run([TRAINDBG, "audit", "job.py"], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stderr) == (2, "traindbg: Nothing was audited. The job made no backward pass.\n")


def save_by_hand(weights, path):
    with open(path, "wb") as file:
        file.write(b"three steps")


@pytest.mark.parametrize("save", [torch.save, save_file, save_by_hand])
@pytest.mark.parametrize("steps", [1, 9])
def test_a_block_saves_neither_on_its_way_nor_as_it_is_left(folder, save, steps):
    (path := folder / "real.pt").write_text("a week's work")
    model = mlp(4, 8, 3)

    def job():
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        try:
            for _ in range(2):
                model(torch.randn(8, 4)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        finally:
            save(model.state_dict(), path)

    outcome = audited(job, folder, steps=steps)
    assert (outcome.run.steps, outcome.check("batch_leak").outcome) == (min(steps, 2), "passed")
    assert path.read_text() == "a week's work"
    save(model.state_dict(), path)
    assert path.read_bytes() != b"a week's work"


def test_a_block_leaves_the_model_as_its_steps_did(folder):
    def job(steps):
        torch.manual_seed(0)
        models.append(model := nn.Sequential(cnn(), nn.Dropout(0.1), nn.Softmax(0)))
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(steps):
            optimizer.zero_grad()
            model(torch.randn(4, 1, 8, 8)).log().mean().neg().backward()
            optimizer.step()

    models = []
    job(3)
    expected = torch.rand(1)
    assert audited(lambda: job(100), folder, ignore=()).check("batch_leak").outcome == "found"
    assert torch.rand(1) == expected and fingerprint(models[0]) == fingerprint(models[1])
    assert all(each.training for each in models[1].modules())


def test_both_models_of_a_job_that_ends_early_and_lets_go_of_them(folder):
    def job():
        first, second = mlp(4, 8, 1), nn.Sequential(mlp(4, 8, 2), nn.Softmax(0))
        first(torch.randn(8, 4)).square().mean().backward()
        second(torch.randn(8, 4)).square().mean().backward()

    assert [each.model for each in audited(job, folder, steps=9).alarms] == ["Sequential#2"]


def test_an_experiment_that_takes_too_long_costs_only_itself(folder, monkeypatch):
    def forward(m, x):
        if not m.training:
            monkeypatch.setattr(auditor.time, "monotonic", lambda: now() + 1000)
        return m.body(x)

    now = auditor.time.monotonic
    body = nn.Sequential(mlp(4, 8, 3), nn.Softmax(0))
    outcome = audited(lambda: classify(Net(forward, body=body), 8, 4), folder)
    assert (outcome.check("batch_leak").outcome, outcome.check("batch_leak").reason) == (
        "not_run",
        "The replay took too long.",
    )
    assert outcome.check("input_ignored").outcome == "passed"


def test_a_non_finite_loss_ends_the_audit(folder):
    outcome = audited(lambda: train(mlp(4, 8, 1), lambda model: model(torch.randn(8, 4)).sqrt().mean()), folder)
    assert [each.kind for each in outcome.alarms] == ["non_finite"]
    assert outcome.check("batch_leak").reason == "The job was halted first."


def test_an_observed_diagnosis_is_in_it(folder):
    outcome = audited(lambda: classify(nn.Sequential(mlp(4, 8, 3), nn.Softmax(1)), 8, 4), folder, steps=4)
    assert outcome.check("double_softmax").outcome == "found"


def test_a_head_that_is_yet_to_be_used_is_not_judged_where_the_audit_ends(folder):
    model = Net(lambda m, x: m.first(x), first=mlp(4, 8, 3), later=nn.Conv1d(2, 2, 1))
    assert audited(lambda: classify(model, 8, 4), folder, steps=40).alarms == []


def test_a_job_whose_optimizer_never_steps(folder, monkeypatch):
    def job():
        model = mlp(4, 3)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        while optimizer:
            model(torch.randn(8, 4)).square().mean().backward()

    monkeypatch.setattr(auditor, "MOST_PASSES_OF_A_STEP", 30)
    assert [each.kind for each in audited(job, folder).alarms] == ["not_in_optimizer"]


def test_a_run_lists_the_kinds_as_not_run_and_may_ignore_them(folder):
    checks = report_document(watched(lambda: classify(mlp(4, 3), 8, 4), folder, ignore=["batch_leak"]).run)["checks"]
    own = {(each["outcome"], each["reason"]) for each in checks if each["kind"] in set(AUDIT_KINDS) - {"batch_leak"}}
    assert own == {("not_run", "It needs `traindbg audit`.")}


def test_each_kind_has_an_experiment():
    assert {each.kind for each in auditor.EXPERIMENTS} == {*AUDIT_KINDS, "wrong_mode"}


@pytest.mark.parametrize("arguments", [{"steps": 0}, {"steps": "3"}, {"out": nn.ReLU()}, {"ignore": ["batch_leek"]}])
def test_bad_arguments(arguments):
    with pytest.raises(traindbg.TraindbgError):
        traindbg.audit(**arguments)
