"""What a job can see of its own process is the same as under plain Python."""

import ast
import copy
import functools
import inspect
import pickle
import signal
import threading
import warnings
from collections import UserDict
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

import cloudpickle
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from watching import Apply, batches, mlp, train, unchanged, watched

from traindbg.adapters.torch import trees
from traindbg.adapters.torch.hooks import transparency
from traindbg.adapters.torch.kernels.table import StatsTable
from traindbg.endpoints.endpoint import Endpoint
from traindbg.runtime.trees import MAX_CONTAINERS


@pytest.mark.parametrize("options", [{}, {"op_debug": "all"}])
def test_torch_drops_no_argument(folder, options):
    weight = (torch.arange(6) < 3).float()[:, None]

    def job():
        out = torch.zeros(4, 4)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.chain_matmul(torch.eye(4), torch.eye(4), out=out)
        inner = Apply(lambda x: x * F.l1_loss(x, x * 0, weight=weight))
        return out, train(nn.Sequential(mlp(), inner), batches(3), lambda y: F.l1_loss(y, y * 0, weight=weight))

    unchanged(job, folder, **options)


def calls_for_modes():
    """Each function of the installed torch that hands its arguments to a mode, with that call."""
    root = Path(torch.__file__).parent
    for file in root.rglob("*.py"):
        if not {"_dynamo", "testing"} & set(file.parts) and b"handle_torch_function(" in (text := file.read_bytes()):
            module = ".".join(file.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__")
            tree = ast.parse(text)
            tops = [(None, each) for each in tree.body]
            tops += [(kind.name, each) for kind in tree.body if isinstance(kind, ast.ClassDef) for each in kind.body]
            for owner, function in (pair for pair in tops if isinstance(pair[1], ast.FunctionDef)):
                for call in ast.walk(function):
                    if isinstance(call, ast.Call) and ast.unparse(call.func).endswith("handle_torch_function"):
                        yield module, owner, function, call


def test_every_argument_that_the_installed_torch_drops_is_put_back():
    scanned = 0
    for module, owner, function, call in calls_for_modes():
        declared = [each.arg for each in (*function.args.posonlyargs, *function.args.args, *function.args.kwonlyargs)]
        passed = {
            each.id
            for value in (*call.args[2:], *call.keywords)
            for each in ast.walk(value)
            if isinstance(each, ast.Name)
        }
        scanned += 1
        is_factory = any(isinstance(each, ast.FunctionDef) for each in function.body)
        is_packed = any(isinstance(each, ast.Starred) for each in call.args) and not function.args.vararg
        if (
            not (dropped := {name for name in declared if not {name, f"{name}_tuple"} & passed})
            or is_factory
            or is_packed
        ):
            continue
        scope = vars(import_module(module))
        code = inspect.unwrap(getattr(scope[owner], function.name) if owner else scope[function.name]).__code__
        if ast.unparse(call.args[0]) == "self":  # An op of `torch.ops`, which passes on all that it got.
            continue
        public = eval(ast.unparse(call.args[0]), scope)
        keywords = tuple(each.arg for each in call.keywords)
        restored = transparency._dropped_parameters(public, code, len(call.args) - 2, keywords)
        assert dropped <= set(restored), f"{module}.{function.name}"
    assert scanned > 100


def test_a_direct_forward_keeps_its_fused_path(folder):
    def job():
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        encoder, padding = nn.TransformerEncoder(layer, 1).eval(), torch.arange(5) >= torch.tensor([[3], [5]])
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            x = torch.randn(2, 5, 8)
            result = encoder.forward(x, src_key_padding_mask=padding)
            assert not result[0, 3:].any()  # Only the fused path leaves zeros at the padding.
            return result, torch.jit.script(layer.eval())(x)

    unchanged(job, folder)


def test_warnings_point_at_the_jobs_line(folder):
    def job():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            F.softmax(torch.ones(2, 2))
            torch.ones(1).std()
            (torch.ones(1, requires_grad=True) * 2).grad  # noqa: B018
            nn.utils.clip_grad_norm_((each for each in ()), 1.0)
        assert len(caught) >= 3
        return [(each.filename, each.lineno) for each in caught]

    unchanged(job, folder)


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x * 1)
    backward = staticmethod(lambda _, gradient: -gradient)


@pytest.mark.parametrize("dumps", [pickle.dumps, cloudpickle.dumps])
def test_patched_functions_pickle(folder, dumps):
    clip = nn.utils.clip_grad_norm_  # Imported before the block.

    def job():
        model = train(mlp(), batches(1))
        things = [functools.partial(clip), nn.utils.clip_grad_value_, Reverse.apply, model.__call__, model.zero_grad]
        return [callable(each) for each in pickle.loads(dumps([*things, torch.compile, torch.Tensor.backward]))]

    unchanged(job, folder)


def test_compiling_twice_makes_the_same_graphs(folder):
    def job():
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.net = mlp()

            @torch.compile(backend="eager")
            def forward(self, x):
                return self.net(x)

        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
        loss = torch.compile(torch.compile(lambda y: y.abs().mean(), backend="eager"), backend="eager")
        model = train(torch.compile(train(Net(), batches(2), loss), backend="eager"), batches(2))
        torch.compiler.disable(torch.compile(lambda x: x + 1, backend="eager"))(torch.ones(1))
        return model, torch._dynamo.utils.counters["stats"]["unique_graphs"]

    unchanged(job, folder)


def test_compiled_autograd_traces_no_hook(folder):
    def job():
        model = mlp()
        loss = model(torch.rand(6, 4)).square().mean()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
            loss.backward()
        return model

    [gap] = unchanged(job, folder, allow_gaps=True).run.gaps
    assert "Compiled autograd" in gap.reason


def test_no_thread_shows(folder):
    unchanged(lambda: (train(mlp(), batches(3)), threading.active_count()), folder, dump_step="1")


def test_recursion_goes_as_deep(folder):
    class Tree(nn.Module):
        def forward(self, depth):
            return len(inspect.stack(0)) if depth == 0 else self(depth - 1)

    unchanged(lambda: Tree()(120) - Tree()(60), folder)


@pytest.mark.parametrize("kind", [RuntimeError, KeyError, TimeoutError])
@pytest.mark.parametrize(("owner", "method"), [(StatsTable, "add"), (StatsTable, "take_later"), (Endpoint, "put")])
def test_a_signal_handlers_exception_reaches_the_job(folder, monkeypatch, owner, method, kind):
    original, raised = getattr(owner, method), []

    def interrupted(*args, **kwargs):
        if threading.current_thread() is threading.main_thread() and raised == ["armed"]:
            raised.append("raised")
            signal.raise_signal(signal.SIGUSR1)
        return original(*args, **kwargs)

    def stop(*_):
        raise kind

    def job():
        model = train(mlp(), batches(2))
        raised.append("armed")
        with pytest.raises(kind):
            train(model, batches(2))

    monkeypatch.setattr(owner, method, interrupted)
    before = signal.signal(signal.SIGUSR1, stop)
    try:
        assert watched(job, folder).run.state == "finished"
    finally:
        signal.signal(signal.SIGUSR1, before)


def refusing(base, *methods):
    def refuse(*_):
        raise AssertionError("traindbg called a method of the batch")

    return type("Batch", (base,), dict.fromkeys(methods, refuse))


@pytest.mark.parametrize("base", [dict, UserDict, list, tuple])
def test_a_batchs_own_methods_are_not_called(folder, base):
    kind = refusing(base, "__getitem__", "__iter__", "__len__", "items", "keys", "values", "__copy__", "__reduce_ex__")
    is_mapping = base in (dict, UserDict)

    def read(batch):
        return base.__getitem__(batch, "x" if is_mapping else 0)

    def job():
        data = [kind({"x": x} if is_mapping else [x]) for x in batches(3)]
        return train(nn.Sequential(Apply(read), mlp()), data)

    assert unchanged(job, folder).steps_of(":input") == [0, 1, 2]


@dataclass(eq=False)
class Node:
    x: torch.Tensor
    neighbours: list = field(default_factory=list)


def test_the_work_on_an_argument_is_bounded():
    nodes = [Node(torch.ones(1)) for _ in range(2000)]
    for number, node in enumerate(nodes):
        node.neighbours = nodes[max(number - 20, 0) : number + 20]
    vocabulary, seen = {str(number): number for number in range(50_000)}, []
    twin, same = trees.swap_leaves(
        (nodes[0], vocabulary), torch.Tensor, lambda tensor: seen.append(0) or copy.copy(tensor)
    )
    assert twin.neighbours[0] is twin and twin.x is not nodes[0].x and same is vocabulary
    assert len(seen) <= MAX_CONTAINERS >= len(trees.tensors_in(nodes[0]))


def test_a_new_tensor_and_optimizer_for_each_batch_searches_nothing(folder, monkeypatch):
    def job():
        model = mlp().requires_grad_(False)
        for x in batches(40):
            delta = nn.Parameter(torch.zeros(6, 4))
            train(lambda x, delta=delta: model(x + delta), [x], optimizer=torch.optim.SGD([delta], 0.1))

    searches = []
    monkeypatch.setattr("traindbg.adapters.torch.models.TorchModels._search", lambda *_: searches.append(0))
    assert watched(job, folder).run.steps >= 39
    assert 0 < len(searches) <= 8


def test_a_model_that_is_passed_to_a_step_is_not_taken_for_a_closure(folder):
    class LayerwiseSGD(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self, model):
            for depth, each in enumerate(model.parameters(), 1):
                each -= 0.01 / depth * each.grad

    def job():
        model = mlp()
        optimizer = LayerwiseSGD(model.parameters(), {})
        for x in batches(3):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step(model)
        return model

    assert not unchanged(job, folder).alarms


def test_an_optimizer_sees_the_attributes_of_its_closure(folder):
    class Scaled(torch.optim.SGD):
        def step(self, closure):
            self.param_groups[0]["lr"] = closure.rate
            return super().step(closure)

    def job():
        def closure():
            optimizer.zero_grad()
            model(torch.ones(2, 4)).square().mean().backward()

        model, closure.rate = mlp(), 0.01
        optimizer = Scaled(model.parameters(), lr=1.0)
        optimizer.step(closure)
        return model

    assert not unchanged(job, folder).alarms
