"""GradScaler's ordinary skips are silent, and a collapse is a fault."""

import pytest
import torch
from torch import nn
from watching import Apply, batches, log_first, mlp, place, unchanged, watched

fused_or_not = pytest.mark.parametrize("fused", [False, True])


def train_scaled(model, data, *, fused=False, scale=2.0**16, gain=1.0, enabled=True):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01 / gain, fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=scale, enabled=enabled)
    for x in data:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = model(x).float().square().mean() * gain
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return model


def bad_from(first, count):
    return (x * (step < first) for step, x in enumerate(batches(count)))


@fused_or_not
def test_finding_the_level_is_silent_even_below_one(folder, fused):
    outcome = unchanged(lambda: train_scaled(mlp(), batches(40), fused=fused, gain=1e8), folder)
    assert (outcome.alarms, outcome.run.steps) == ([], 40)
    assert outcome.rows("loss_scale", "scalars")[-1]["value"] < 1
    assert outcome.rows("skipped", "scalars")[-1]["value"] == 0


@fused_or_not
def test_rows_describe_unscaled_gradients(folder, fused):
    scaled = watched(lambda: train_scaled(mlp(), batches(1), fused=fused, scale=256.0), folder)
    plain = watched(lambda: train_scaled(mlp(), batches(1), enabled=False), folder)
    for name in ("0:output_grad", "0.weight:grad"):
        assert scaled.rows(name)[0]["rms"] == pytest.approx(plain.rows(name)[0]["rms"], rel=0.01)
    for name in ("loss", "grad_norm"):
        assert scaled.rows(name, "scalars")[0]["value"] == pytest.approx(
            plain.rows(name, "scalars")[0]["value"], rel=0.01
        )


@fused_or_not
def test_one_bad_batch_is_a_warning(folder, fused):
    fault = unchanged(lambda: train_scaled(log_first(), batches(9, 4), fused=fused, scale=256.0), folder).fault
    assert (fault.severity, fault.step, *place(fault)) == ("warning", 4, "forward", "log", "0")


@fused_or_not
def test_a_collapse_from_the_forward_pass(folder, fused):
    outcome = watched(lambda: train_scaled(log_first(), bad_from(5, 60), fused=fused, scale=256.0), folder)
    assert (outcome.halted, outcome.fault.severity, outcome.fault.step) == (True, "error", 5)
    assert place(outcome.fault) == ("forward", "log", "0")


def test_a_collapse_from_the_backward_pass(folder):
    model = nn.Sequential(nn.Linear(4, 4, bias=False), Apply(lambda x: x.square().sum(1).sqrt()))  # guilty
    outcome = watched(lambda: train_scaled(model, bad_from(5, 60), scale=256.0), folder)
    assert (outcome.halted, outcome.fault.step, *place(outcome.fault)) == (True, 5, "backward", "sqrt", "1")
