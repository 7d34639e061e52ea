"""The tape, without a job."""

import gc

import torch

from traindbg.adapters.torch.taping.tape import Tape
from traindbg.runtime.frames import Place


def test_the_collector_may_free_results_while_they_are_gone_through():
    tape, weight, thresholds = Tape(), torch.ones(1, requires_grad=True), gc.get_threshold()
    gc.disable()
    try:
        for _ in range(5000):
            cycle = [weight.neg()]
            tape.end(tape.begin("op", "neg", torch.neg, (weight,), {}, Place()), cycle[0])
            cycle.append(cycle)
        gc.set_threshold(gc.get_count()[0] + 500)
        gc.enable()
        tape.end_step()
    finally:
        gc.set_threshold(*thresholds)
        gc.enable()
    assert tape.live_results() == []
