"""`torch.compile` sees the same graphs under traindbg, and its faults are replayed eagerly."""

import math

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from watching import batches, fingerprint, mlp, place, watched


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = mlp()

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class Block(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x):
        return super().forward(x.abs().log()).sigmoid()  # guilty


def job(how, backend, bad_step=None):
    torch.compiler.reset()
    model = net = Net()
    optimizer = torch.optim.AdamW(net.parameters())
    options = {"backend": backend, "fullgraph": how not in ("step", "optimizer")}
    if how == "model":
        model = torch.compile(net, **options)
    elif how == "in place":
        net.compile(**options)
    elif how == "forward":
        net.forward = torch.compile(net.forward, **options)
    elif how == "blocks":
        net.blocks = nn.ModuleList(torch.compile(block, **options) for block in net.blocks)

    def loss(x):
        return model(x).square().mean()

    loss = torch.compile(loss, **options) if how == "function" else loss
    update = torch.compile(lambda: optimizer.step(), **options) if how == "optimizer" else optimizer.step

    def step(x):
        optimizer.zero_grad()
        loss(x).backward()
        update()

    step = torch.compile(step, **options) if how == "step" else step
    for x in batches(5, bad_step):
        step(x)
    return net


WAYS = ["model", "in place", "forward", "blocks", "function", "step", "optimizer"]


@pytest.mark.parametrize("how", WAYS)
def test_the_same_graphs_and_results(folder, how):
    plain, debugged = CompileCounterWithBackend("aot_eager"), CompileCounterWithBackend("aot_eager")
    torch.manual_seed(0)
    expected = fingerprint(job(how, plain))
    outcome = watched(lambda: job(how, debugged), folder)
    assert fingerprint(outcome.result) == expected
    assert (debugged.frame_count, debugged.op_count) == (plain.frame_count, plain.op_count)
    assert (outcome.alarms, outcome.run.steps) == ([], 5)
    assert outcome.steps_of("blocks.0.weight") == outcome.steps_of("blocks.0.weight:grad") == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("how", WAYS)
def test_a_fault_is_named(folder, how):
    fault = watched(lambda: job(how, "aot_eager", bad_step=3), folder).fault
    assert (fault.step, fault.model, *place(fault)) == (3, "Net", "forward", "log", "blocks.0")


def test_a_nan_that_only_compiled_code_makes(folder):
    def faulty_compiler(graph, _):
        return lambda *inputs: [output * math.nan for output in graph(*inputs)]

    fault = watched(lambda: job("model", faulty_compiler), folder).fault
    assert (fault.phase, fault.op) == ("forward", None)
    assert "only the compiled code" in " ".join(fault.notes).lower()
