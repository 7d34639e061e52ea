import random

import pytest
import torch
from scipy.stats import spearmanr
from torch import nn
from torch.nn import functional as F
from watching import watched

import traindbg
from traindbg.lineage.importance import SIGNIFICANCE, importance


@pytest.mark.slow
def test_a_real_sweep(folder, command):
    x = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))

    def job(rate, decay, label, seed):
        torch.manual_seed(seed)
        traindbg.log(label=label)
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=rate, weight_decay=decay)
        for _ in range(5):
            optimizer.zero_grad()
            F.mse_loss(model(x), 3 * x.sum(1, keepdim=True)).backward()
            optimizer.step()

    chance = random.Random(0)
    for seed in range(30):
        settings = chance.uniform(0.02, 0.8), 10 ** chance.uniform(-8, -5), chance.choice("abc"), seed
        watched(lambda settings=settings: job(*settings), folder)
    first, *others = command("runs", folder, "--importance", "loss", "--json")["parameters"]
    assert first["name"] == "learning_rate" and first["importance"] > 0.7 and first["chance"] < 0.01
    assert abs(first["correlation"]) < 0.5  # It is best in the middle.
    assert {each["name"] for each in others} == {"weight_decay", "user_defined/label", "seed"}
    assert all(each["chance"] > SIGNIFICANCE for each in others)
    assert command("runs", folder, "--importance", "loss").split("\n")[3].startswith("learning_rate")


def rows(count, result, seed=0):
    chance = random.Random(seed)
    made = [
        {"path": str(number), "x": chance.random(), "n": chance.randrange(4), "kind": chance.choice("abc")}
        | {"name": f"run{number}"}
        for number in range(count)
    ]
    return [row | {"loss": result(row) + chance.gauss(0, 0.1), "argument/x": 2 * row["x"]} for row in made]


def test_sign_text_and_twins():
    runs = rows(40, lambda row: {"a": 2, "b": 0, "c": 4}[row["kind"]] - 2 * row["x"])
    kind, x, _, name = importance(runs, "loss").parameters
    assert (kind.name, kind.correlation, x.same_as, name.importance) == ("kind", None, ["argument/x"], None)
    assert x.correlation == pytest.approx(spearmanr([row["x"] for row in runs], [row["loss"] for row in runs])[0])
    assert x.correlation < 0


def test_noise_is_rarely_taken_for_an_effect():
    found = [importance(rows(20, lambda row: 0, seed), "loss") for seed in range(60)]
    assert sum(not each.notes for each in found) <= 6


def test_too_few_runs():
    found = importance(rows(5, lambda row: row["x"] * 100), "loss")
    assert "Too few runs" in found.notes[0] and sum(count for _, _, count in found.histogram) == 5
    assert (found.parameters[0].name, found.parameters[0].importance) == ("x", None)
    assert found.parameters[0].correlation == pytest.approx(1)
    assert importance([], "loss").parameters == []


def test_a_diverged_loss_is_the_worst():
    found = importance(rows(30, lambda row: float("nan") if row["x"] > 0.6 else 1), "loss")
    assert (found.runs, found.parameters[0].name) == (30, "x") and found.parameters[0].correlation > 0.5
