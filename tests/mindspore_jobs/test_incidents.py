"""Hangs and memory."""

import inspect
import time

import mindspore as ms
import numpy as np
from mindspore import nn
from mindspore_jobs.parts import Net, alarms, batches, stepper, train


class Sleeps(nn.Cell):
    calls = 0

    def construct(self, x):
        Sleeps.calls += 1
        time.sleep(4 * (Sleeps.calls == 7))
        return x


def test_a_stall_is_told_with_its_cell_and_line(watched, capfd):
    train(Net(), 2)  # MindSpore's first step is long.
    watched(lambda: train(Net(Sleeps()), 8), hang_after=2)
    told = capfd.readouterr().err
    assert "hang" in told and "middle" in told and f":{inspect.getsourcelines(Sleeps)[1] + 5}" in told


def test_tensors_that_pile_up_are_named(watched):
    def job():
        step, history = stepper(Net()), []
        for x, y in batches(60):
            step(x, y)
            history.append(ms.Tensor(np.ones((1024, 512), np.float32)))

    (found,) = alarms(watched(job))
    assert found.kind == "memory_growth" and "`history` keeps" in found.message
