"""One rerun of an audit. It sees ops as the user wrote them, and can change or keep the tensors between them."""

from __future__ import annotations

import inspect
import random
import sys
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from traindbg.adapters.torch import internals
from traindbg.adapters.torch.replay.observer import Arguments, Observer
from traindbg.adapters.torch.replay.player import TapedStep
from traindbg.adapters.torch.trees import named_tensors, swap_leaves, tensors_in
from traindbg.core.op_names import op_name
from traindbg.runtime.forking import CannotReplay
from traindbg.runtime.frames import Place, place_of

RECURRENT_OPS = frozenset({"lstm", "gru", "rnn_tanh", "rnn_relu"})
ATTENTION_OPS = frozenset({"scaled_dot_product_attention", "multi_head_attention"})
INPUT, OUTPUT, RESULT = "input", "output", "result"
_FINISHED = "the trial has what it needs"

Change = Callable[[Tensor], Tensor]


class Spot(NamedTuple):
    """Names the same tensor in every rerun of a step, also when a router has chosen other experts."""

    model: str | None
    module: str | None
    op: str  # Or `INPUT` or `OUTPUT`, for the module's own.
    call: int  # Counts this op in this module.
    part: str = RESULT  # Or an input's name, or the position of an op's argument or a module's output.

    @property
    def owner(self) -> str:
        return " of ".join(filter(None, [self.module, self.model])) or "the step"


@dataclass(frozen=True)
class Setup:
    """How a trial differs from the job's own step."""

    evaluates: bool = False  # With every module in eval mode.
    keeps_dropout: bool = False
    seed: int | None = None  # For all that the models draw, in place of the step's own random numbers.
    # Batch norm's statistics. The first trial fills this in, and later ones use the same. None leaves it alone.
    norms: dict[Spot, tuple[Tensor, Tensor]] | None = field(default_factory=dict)


class Trial(Observer):
    """A rerun's observer. Subclasses override the methods from `run` down, whose own ops are not observed."""

    def __init__(self, setup: Setup, changes: Mapping[Spot, Change] | None = None, wanted: Collection[Spot] = ()):
        super().__init__()
        self.setup = setup
        self.running: list[nn.Module] = []
        self.draws = 0  # Ops that drew random numbers.
        self.has_dropout = False
        self.loss: float | None = None
        self._changes, self._wanted = changes or {}, wanted
        self._counts: Counter[tuple[str | None, str | None, str]] = Counter()
        self._model_depth: int | None = None  # Of the outermost running module that has weights.
        self._functions = _Functions(self)
        self._has_concluded = False

    def play(self, step: TapedStep) -> None:
        """Raises `CannotReplay` unless it came as far as the loss, or to where that talks to other ranks."""
        rerun = step.rerun(observe=self, run_hooks=True)
        vars(self).pop("boundary", None)  # These frames and stand-ins would keep the rerun's graph alive.
        vars(self).pop("_sandbox", None)
        if rerun.obstacle not in (None, _FINISHED):
            raise CannotReplay(rerun.obstacle)

    @property
    def is_in_model(self) -> bool:
        return self._model_depth is not None

    def place(self, frame: FrameType) -> Place:
        place = place_of(frame, self.boundary)
        if place.user is None and self.call is not None:
            return Place(self.call.place.user, place.library or self.call.place.library)
        return place

    def __enter__(self) -> Trial:
        super().__enter__()
        self._functions.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._functions.__exit__(*error)
        super().__exit__(*error)

    def run_op(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], written: list[Tensor], frame: FrameType
    ) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags and "attention" not in func.__name__:
            self.draws += 1
        with internals.without_torch_function():
            return func(*args, **kwargs)

    def module_called(self, module: nn.Module, given: nn.Module, arguments: Arguments) -> Arguments:
        self.running.append(module)
        with internals.hidden():
            if self.setup.evaluates and len(self.running) == 1:
                for each in internals.modules_of(module):
                    each.training = False
            if self._model_depth is not None or not has_weights(module):
                return arguments
            self._model_depth = len(self.running)
            spot = self._next(INPUT)
            if self.setup.seed is not None:
                _seed(self.setup.seed + 1000 * spot.call)
            args, kwargs = arguments
            named = zip(_argument_names(module, len(args)), args, strict=True)
            return (
                tuple(self._visit_input(spot, name, value) for name, value in named),
                {name: self._visit_input(spot, name, value) for name, value in kwargs.items()},
            )

    def module_returned(self, module: nn.Module, output: Any) -> None:
        with internals.hidden():
            spot = self._next(OUTPUT)
            is_outermost = self._model_depth == len(self.running)
            outputs = {spot._replace(part=str(at)): each for at, each in enumerate(tensors_in(output))}
            for part, tensor in outputs.items():
                self._visit(part, tensor)
            self.outputs_seen(module, outputs, is_outermost=is_outermost)
        self.running.pop()
        if is_outermost:
            self._model_depth = None

    def loss_ready(self, roots: Sequence[Tensor]) -> None:
        if not self._has_concluded:
            self._has_concluded = True
            with internals.hidden(), torch.enable_grad():
                self.loss = sum(float(root.detach().double().sum()) for root in roots) if roots else None
                self.conclude(roots)
            raise CannotReplay(_FINISHED)

    def stop(self, reason: str, tensors: list[Tensor]) -> NoReturn:
        if not self.is_in_model and any(op == INPUT for _, _, op in self._counts):
            self.loss_ready([])
        raise CannotReplay(reason)

    def _next(self, op: str) -> Spot:
        key = (*(self.modules[-1] if self.modules else (None, None)), op)
        self._counts[key] += 1
        return Spot(*key, self._counts[key] - 1)

    def _visit_input(self, spot: Spot, name: str, value: Any) -> Any:
        names = {id(tensor): path for path, tensor in named_tensors(value, name)}

        def visit(tensor: Tensor) -> Tensor:
            part = spot._replace(part=names.get(id(tensor), name))
            return self.input_seen(part, self._visit(part, tensor))

        return swap_leaves(value, Tensor, visit) if names else value

    def _visit(self, spot: Spot, tensor: Tensor) -> Tensor:
        if spot in self._changes:
            with internals.hidden():
                changed = self._changes[spot](tensor.detach())
                # The job may differentiate with respect to the original.
                is_linked = tensor.requires_grad and changed.shape == tensor.shape
                tensor = changed + (tensor - tensor.detach()) if is_linked else changed
        if spot in self._wanted:
            with internals.hidden():
                self.keep(spot, tensor)
        return tensor

    def _function(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        spot = self._next(op_name(name))
        if self._changes or self._wanted:
            args = tuple(
                self._visit(spot._replace(part=str(at)), each) if isinstance(each, Tensor) else each
                for at, each in enumerate(args)
            )
        if drops_out(spot.op, args, kwargs):
            self.has_dropout = True
            if not self.setup.keeps_dropout:
                func, args, kwargs = _without_dropout(spot.op, func, args, kwargs)
        if func is F.batch_norm and self.setup.norms is not None:
            kwargs = self._with_held_statistics(spot, self.setup.norms, args, kwargs)
            args = (kwargs.pop("input"),)
        result = self.run(spot, func, args, kwargs, frame)
        result = self._visit(spot, result) if isinstance(result, Tensor) else result
        return self.result_seen(spot, (args, kwargs), result, frame)

    def _with_held_statistics(
        self, spot: Spot, norms: dict[Spot, tuple[Tensor, Tensor]], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> dict[str, Any]:
        named = dict(inspect.signature(F.batch_norm).bind(*args, **kwargs).arguments)
        if not named.get("training"):
            return named
        if spot not in norms:
            with internals.hidden():
                values = named["input"].detach()
                like = next(each for each in (named.get("weight"), named["running_mean"], values) if each is not None)
                variance, mean = torch.var_mean(values.float(), [0, *range(2, values.ndim)], correction=0)
                norms[spot] = mean.to(like.dtype), variance.to(like.dtype)
        return named | {"running_mean": norms[spot][0], "running_var": norms[spot][1], "training": False}

    def run(self, spot: Spot, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType) -> Any:
        """Runs one op."""
        return func(*args, **kwargs)

    def result_seen(self, spot: Spot, arguments: Arguments, result: Any, frame: FrameType) -> Any:
        """Returns what the job is to get for an op's result, which may have been changed."""
        return result

    def keep(self, spot: Spot, tensor: Tensor) -> None:
        """This is one of the wanted tensors."""

    def input_seen(self, spot: Spot, tensor: Tensor) -> Tensor:
        """Returns what the model is to get for it."""
        return tensor

    def outputs_seen(self, module: nn.Module, outputs: dict[Spot, Tensor], *, is_outermost: bool) -> None:
        """`is_outermost` says that no module with weights is running around this one, which has some."""

    def conclude(self, roots: Sequence[Tensor]) -> None:
        """The forward pass is over. There are no roots where the loss needs other ranks."""


class _Functions(TorchFunctionMode):
    def __init__(self, trial: Trial) -> None:
        super().__init__()
        self._trial = trial

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        return self._trial._function(func, args, kwargs or {}, sys._getframe(1))


def has_weights(module: nn.Module) -> bool:
    return next(nn.Module.parameters(module), None) is not None


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_meta and tensor.numel() > 0


def drops_out(op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether this call has a rate of dropout above 0, and is not told that it is an evaluation."""
    if not ("dropout" in op or op in ATTENTION_OPS or op in RECURRENT_OPS):
        return False
    rate = kwargs.get("p", kwargs.get("dropout_p", next((each for each in args if type(each) is float), 0)))
    told = args[-3] if op in RECURRENT_OPS else args[2] if "dropout" in op and len(args) > 2 else True
    return bool(rate and kwargs.get("training", kwargs.get("train", told)))


def _without_dropout(op: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any, Any]:
    if "dropout" in op and args and func is not torch.native_dropout:
        return Tensor.clone, args[:1], {}  # A copy, as the job may go on to change it in place.
    rates = {name: 0.0 for name in ("p", "dropout_p") if name in kwargs}
    return func, tuple(0.0 if type(each) is float else each for each in args), kwargs | rates


def _argument_names(module: nn.Module, count: int) -> list[str]:
    try:
        parameters = inspect.signature(module.forward).parameters.values()
        names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    except (TypeError, ValueError):  # A traced module's `forward` has no signature.
        names = []
    return [*names[:count], *(f"argument {position}" for position in range(len(names), count))]


def _seed(seed: int) -> None:
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
