"""What the probes leave alone."""

from types import SimpleNamespace

import torch
from torch import nn
from watching import watched

from traindbg.adapters.torch.probes.kinds.layers import Silence
from traindbg.adapters.torch.probes.kinds.schedules import size_of


def test_only_a_layer_whose_gradient_has_become_zeros_is_searched_for_silent_units(folder, monkeypatch):
    looks, look, now = {"0": [], "2": []}, Silence.look, SimpleNamespace(step=0)

    def counted(probe, member, *rest):
        looks[member.path].append(now.step)
        look(probe, member, *rest)

    def job():
        model = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
        for now.step in range(64):
            nn.init.constant_(model[0].bias, 5.0 if now.step < 22 else -50.0)
            optimizer.zero_grad()
            (model(x := torch.randn(16, 4)) - x[:, :1]).square().mean().backward()
            optimizer.step()

    monkeypatch.setattr(Silence, "look", counted)
    (dead,) = [each for each in watched(job, folder).alarms if each.kind == "dead_units"]
    assert (dead.module, dead.step) == ("0", 24)
    assert looks == {"0": [*range(8), *range(24, 64, 4)], "2": list(range(8))}


def test_a_schedulers_milestones_are_not_used_up():
    pending = iter([30, 60])
    assert size_of({"gamma": 0.1, "milestones": pending}) == size_of({"gamma": 0.1, "milestones": None})
    assert size_of({"gamma": 0.1, "milestones": list(pending)})[0] == 60


def test_a_schedule_of_the_jobs_own_may_have_a_start_factor_alone():
    assert size_of({"start_factor": 0.1, "total_iters": 5})[0] is None
