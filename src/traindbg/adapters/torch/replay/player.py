"""Runs the calls behind a backward pass again, in a sandbox and under an observer."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from traindbg.adapters.torch import internals
from traindbg.adapters.torch.models import TorchModels
from traindbg.adapters.torch.replay.observer import Given, Observer
from traindbg.adapters.torch.replay.sandbox import Sandbox
from traindbg.adapters.torch.taping.ambient import autocast_as
from traindbg.adapters.torch.taping.calls import OPERAND_TYPES, BackwardPass, Call, Held, Operand, calls_of
from traindbg.adapters.torch.trees import swap_leaves, tensors_in
from traindbg.core.errors import raise_if_from_signal_handler
from traindbg.core.op_names import node_op_name
from traindbg.core.patching import patch
from traindbg.runtime.forking import CannotReplay

Edit = Callable[[Held | Call, Tensor], Tensor]  # Is given each held tensor and each call's results, and replaces them.


@dataclass
class Rerun:
    """What running a step again gave, beside what its observer saw."""

    stand_ins: list[Tensor] = field(default_factory=list)  # For the parameters whose gradients were asked for.
    data: dict[str, Tensor] = field(default_factory=dict)  # What the models and the loss were fed.
    indices: dict[Call, Tensor] = field(default_factory=dict)  # What each `table[indices]` picked.
    skipped_hooks: bool = False
    raised: bool = False
    obstacle: str | None = None  # Why it ended early. The text completes "... because".


@dataclass(frozen=True)
class TapedStep:
    """A backward pass with the calls behind it. `Reruns` gives one only where the user's code may run again."""

    backward: BackwardPass
    models: TorchModels
    devices: Collection[torch.device]
    deadline: float
    whole: Mapping[int, Tensor]  # By `id`, what sharded parameters are parts of.

    def rerun(
        self,
        *,
        edit: Edit | None = None,
        observe: Observer | None = None,
        gradients_of: Sequence[Tensor] = (),
        run_hooks: bool = False,
        zero_seed: bool = False,
    ) -> Rerun:
        """With no `gradients_of`, only the forward pass runs. The user's hooks may log or count, so they are left out.

        `zero_seed` backpropagates zeros.
        """
        result = Rerun()
        with Sandbox(self.devices, run_hooks=run_hooks, whole=self.whole) as sandbox:
            try:
                _Player(self, sandbox, observe or Observer(), result, edit, zero_seed).play(gradients_of)
            except CannotReplay as obstacle:
                result.obstacle = str(obstacle)
            except (Exception, SystemExit) as error:
                raise_if_from_signal_handler(error)
                result.raised = True
                result.obstacle = f"the replay raised {type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
            result.skipped_hooks = sandbox.skipped_hooks
        return result


class _ReachedOptimizer(BaseException):
    """A compiled function may hold a whole step."""


class _Player:
    """Makes one rerun."""

    def __init__(
        self,
        step: TapedStep,
        sandbox: Sandbox,
        observer: Observer,
        result: Rerun,
        edit: Edit | None,
        zero_seed: bool,
    ) -> None:
        self._step, self._sandbox, self._observer, self._outcome = step, sandbox, observer, result
        self._edit, self._zero_seed = edit, zero_seed
        self._results: dict[Call, list[Tensor]] = {}
        self._held: dict[int, Tensor] = {}
        self._first_node = internals.next_node_number()
        self._thread = threading.get_ident()

    def play(self, parameters: Sequence[Tensor]) -> None:
        self._intercept()
        backward = self._step.backward
        self._observer.begin(self._sandbox, self._step.deadline, sys._getframe())
        with suppress(_ReachedOptimizer):
            for call in calls_of(backward):
                self._run(call)
        if backward.enclosing is None:
            self._backpropagate(backward, with_gradients=bool(parameters))
        self._outcome.stand_ins = [self._sandbox.stand_in(each) for each in parameters]

    def _run(self, call: Call) -> None:
        function = call.function() if isinstance(call.function, weakref.ref) else call.function
        try:
            if function is None:
                raise CannotReplay(f"the job has freed {call.name}")
            args, kwargs = swap_leaves((call.args, call.kwargs), OPERAND_TYPES, self._value)
        except CannotReplay:
            if call.requires_grad or call is self._step.backward.enclosing:
                raise
            return  # The job may still have its results.
        self._note_data(call, args)
        if isinstance(function, nn.Module):
            self._adopt(internals.unwrapped(function))
            self._sandbox.rewind(call.module_states or [])
        if call.randomness is not None:
            call.randomness.restore()
        self._observer.call = call
        self._observer.call_begins(function, args, kwargs)
        with torch.set_grad_enabled(call.grad_enabled), autocast_as(call.autocast, self._step.devices), self._observer:
            result = function(*args, **kwargs)
        results = tensors_in(args[0] if result is None and args else result)
        if self._edit is not None:
            results = [self._edit(call, tensor) for tensor in results]
        self._results[call] = results

    def _value(self, operand: Operand) -> Tensor:
        if isinstance(operand, Held):
            value = self._held_value(operand)
        elif operand.call in self._results:
            value = self._results[operand.call][operand.index]
        else:
            value = self._held_value(
                Held(operand.original, operand.version, operand.requires_grad, operand.shape, None)
            )
        return value

    def _held_value(self, held: Held) -> Tensor:
        tensor = held.tensor
        if tensor is None:
            raise CannotReplay("the job has freed one of the step's inputs")
        if id(tensor) in self._held:
            return self._held[id(tensor)]
        if internals.version(tensor) != held.version and not (tensor.requires_grad and tensor.is_leaf):
            raise CannotReplay("one of the step's inputs was changed in place after it was used")
        value = self._sandbox.stand_in_for_intermediate(tensor)
        if self._edit is not None:
            value = self._edit(held, value)
        if (parameter := self._step.models.of_parameter(tensor)) is not None:
            given = Given("parameter", parameter)
        else:
            given = Given("data" if tensor.is_leaf else "computed", held.part.name if held.part else "", held)
        self._observer.givens.setdefault(internals.storage_id(value), given)
        self._held[id(tensor)] = value
        return value

    def _note_data(self, call: Call, args: tuple[Any, ...]) -> None:
        if call.name == "index" and len(args) == 2 and isinstance(args[1], Tensor):
            self._outcome.indices[call] = args[1]
            return
        for position, operand in enumerate(call.operands):
            if isinstance(operand, Held) and operand.part is not None:
                name = operand.part.name
            elif call.kind != "op" or call.requires_grad:
                name = f"{call.name}.input.{position}"
            else:
                continue
            value = self._value(operand)
            if not value.requires_grad and all(value is not known for known in self._outcome.data.values()):
                self._outcome.data[f"{name}@{call.number}" if name in self._outcome.data else name] = value

    def _adopt(self, root: nn.Module) -> None:
        for module in self._sandbox.adopt(root):
            prefix = (self._step.models.of_module(module) or ("", ""))[1]
            for name, parameter in module.named_parameters(prefix, recurse=False):
                if internals.is_dtensor(parameter) or internals.is_partitioned(parameter):
                    raise CannotReplay(f"a replay needs all of {name}, and this rank holds a shard")
                self._observer.givens[internals.storage_id(parameter)] = Given("parameter", name)
            for name, buffer in module.named_buffers(prefix, recurse=False):
                self._observer.givens[internals.storage_id(buffer)] = Given("state", f"the buffer {name}")

    def _backpropagate(self, backward: BackwardPass, *, with_gradients: bool) -> None:
        roots = [self._value(root) for root in backward.roots]
        seeds = [
            torch.ones_like(root) if seed is None else self._value(seed)
            for root, seed in zip(roots, backward.seeds, strict=True)
        ]
        self._results = {}
        self._observer.loss_ready(roots)
        if with_gradients:
            with autocast_as(None, self._step.devices), self._observer:
                torch.autograd.backward(roots, seeds)

    def _intercept(self) -> None:
        """Until the sandbox closes, routes module calls, backward passes and optimizers through the player."""

        def is_replaying() -> bool:
            return threading.get_ident() == self._thread or internals.running_node() is not None

        def call_module(original: Callable[..., Any]) -> Callable[..., Any]:
            def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
                if not is_replaying():
                    return original(module, *args, **kwargs)
                if (device := internals.device_of_inputs(module)) is not None:
                    args, kwargs = swap_leaves((args, kwargs), Tensor, lambda tensor: tensor.to(device))
                given, module = module, internals.unwrapped(module)
                stack = self._observer.modules
                with internals.hidden():
                    if internals.is_fsdp1(module):
                        if internals.gathers_weights(module):  # Stopping it midway would corrupt its shards.
                            reason = "FSDP gathers weights from other ranks, which a replay never does"
                            self._observer.stop(reason, tensors_in((args, kwargs)))
                        module = module.get_submodule("module")
                    self._adopt(module)
                stack.append(self._step.models.of_module(module) or (stack[-1] if stack else (None, None)))
                try:
                    args, kwargs = self._observer.module_called(module, given, (args, kwargs))
                    output = original(module, *args, **kwargs)
                    self._observer.module_returned(module, output)
                    return output
                finally:
                    stack.pop()

            return call

        def run_backward(original: Callable[..., Any]) -> Callable[..., Any]:
            def run(roots: Any, seeds: Any, *args: Any, **kwargs: Any) -> Any:
                if is_replaying() and kwargs.get("accumulate_grad"):
                    with internals.hidden():
                        seeds = self._before_backward(roots, seeds)
                return original(roots, seeds, *args, **kwargs)

            return run

        def apply_function(original: Callable[..., Any]) -> Callable[..., Any]:
            def apply(cls: type, /, *args: Any, **kwargs: Any) -> Any:
                if not is_replaying():
                    return original(cls, *args, **kwargs)
                name, frame = node_op_name(cls.__name__), sys._getframe(1)
                result = self._observer.run_function(cls, partial(original, cls), (args, kwargs), frame)
                self._observer.opaque_call_returned(name, tensors_in(args), tensors_in(result), frame)
                return result

            return apply

        def zero_grad(original: Callable[..., Any]) -> Callable[..., Any]:
            return lambda *args, **kwargs: None if is_replaying() else original(*args, **kwargs)

        def stop(*_: Any) -> None:
            if is_replaying():
                raise _ReachedOptimizer

        patch(self._sandbox, nn.Module, "__call__", call_module)
        patch(self._sandbox, internals.FunctionBase, "apply", apply_function)
        patch(self._sandbox, torch.autograd, internals.RUN_BACKWARD, run_backward)
        patch(self._sandbox, torch.optim.Optimizer, "zero_grad", zero_grad)
        self._sandbox.callback(register_optimizer_step_pre_hook(stop).remove)

    def _before_backward(self, roots: Sequence[Tensor], seeds: Sequence[Tensor]) -> Sequence[Tensor]:
        outermost = self._observer.running_node() is None
        for node in internals.nodes_behind(root.grad_fn for root in roots):
            if node.name().endswith("AccumulateGrad"):
                leaf = node.variable  # type: ignore[attr-defined]
                self._sandbox.fence(leaf)
                self._sandbox.enter_context(node.register_hook(partial(self._take_gradient, leaf)))
            elif outermost and internals.node_number(node) < self._first_node:
                raise CannotReplay("the loss depends on a tensor that was computed out of the tape's sight")
            else:
                self._observer.node_found(node)
                if internals.custom_function(node) is not None:
                    node.register_hook(self._custom_backward_returned)
        if not outermost:
            return seeds
        self._observer.loss_ready(roots)
        return tuple(torch.zeros_like(seed) for seed in seeds) if self._zero_seed else seeds

    def _take_gradient(self, leaf: Tensor, *_: object) -> None:
        """Frees each gradient at once, so that a job near its memory limit needs no room for a second set."""
        with internals.hidden():
            if leaf.grad is not None:
                self._observer.gradient_ready(leaf, leaf.grad)
            # A reentrant checkpoint reads the gradients of its other leaves.
            if isinstance(leaf, nn.Parameter):
                leaf.grad = None

    def _custom_backward_returned(self, results: Any, incoming: Any) -> None:
        self._observer.opaque_call_returned("kernel", tensors_in(incoming), tensors_in(results), sys._getframe())
