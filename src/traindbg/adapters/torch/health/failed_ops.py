"""Finds the op that raised, with its operands and what made each."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from traindbg.adapters.torch import internals
from traindbg.adapters.torch.hooks.outside_ops import OutsideOps
from traindbg.adapters.torch.job import TorchJob
from traindbg.adapters.torch.replay.observer import Observer
from traindbg.adapters.torch.replay.reruns import Reruns
from traindbg.adapters.torch.taping.calls import BackwardPass, Call, calls_behind
from traindbg.adapters.torch.trees import tensors_in
from traindbg.core.op_names import op_name
from traindbg.core.records import Operand, dtype_name
from traindbg.runtime.frames import Place, place_of, variables_of
from traindbg.runtime.health.stacks import Visit

RERUN_SECONDS = 60.0
_MOST_OPERANDS = 6


class FailedOp(NamedTuple):
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    maker_of: Callable[[Tensor], str]  # Such as "from view in encoder, line 26", or nothing.

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def operands(self, job: TorchJob) -> list[Operand]:
        tensors = tensors_in((self.args, self.kwargs))[:_MOST_OPERANDS]
        labels = (
            ", ".join(filter(None, [f"input {number}", self.maker_of(each)])) for number, each in enumerate(tensors)
        )
        measured = ((label, each, job.framework.measure(each)) for label, each in zip(labels, tensors, strict=True))
        return [
            Operand(label, dtype_name(each.dtype), tuple(each.shape), stats) for label, each, stats in measured if stats
        ]


def made_by(op: str, module: str | None, place: Place) -> str:
    return f"from {op}" + f" in {module}" * bool(module) + (f" at line {place.user.line}" if place.user else "")


def op_outside_models(job: TorchJob, visits: list[Visit]) -> tuple[FailedOp, list[Call]] | None:
    """With the calls that its operands come from. The mode's own frame still holds them."""
    frame = next((each.frame for each in reversed(visits) if each.site.code is OutsideOps.run.__code__), None)
    if frame is None:
        return None
    variables, tape = variables_of(frame), job.tape

    def maker_of(tensor: Tensor) -> str:
        result, part = tape.result_of(tensor), tape.part_of(tensor)
        return (
            made_by(result.call.name, None, result.call.place)
            if result
            else job.models.of_parameter(tensor) or (part.name if part else "")
        )

    op = FailedOp(op_name(getattr(variables["func"], "__name__", "")), variables["args"], variables["kwargs"], maker_of)
    call = tape.begin("op", op.name, variables["func"], op.args, op.kwargs, place_of(frame))
    return op, [*calls_behind(call.operands), call]


def op_within(job: TorchJob, call: Call, visits: list[Visit]) -> FailedOp | None:
    """By running the model again. Where that fails otherwise or not at all, by the frames of torch's own functions."""
    observer = Observer()
    with (
        Reruns(
            job, [BackwardPass([], [], call.place, None, call, raised=True)], others_are_here=False, fetches=False
        ).in_process(RERUN_SECONDS) as steps,
        _Makers(observer, call) as makers,
    ):
        rerun = steps[0].rerun(observe=observer)
    if rerun.raised and makers.failed is not None:
        failed: FailedOp = makers.failed
        return failed
    visit = next((each for each in visits if each.is_in("torch/nn/functional.py")), None)
    if visit is None:
        return None
    code, variables = visit.site.code, variables_of(visit.frame)
    given = {name: variables.get(name) for name in code.co_varnames[: code.co_argcount]}
    return FailedOp(op_name(code.co_name), (), given, lambda tensor: job.models.of_parameter(tensor) or "")


class _Makers(TorchFunctionMode):
    """Notes what made each tensor of a rerun, and the call that raised, as the user's code made it."""

    def __init__(self, observer: Observer, call: Call) -> None:
        super().__init__()
        self.failed: FailedOp | None = None
        self._observer, self._call = observer, call
        self._makers = WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name, observer = op_name(getattr(func, "__name__", "")), self._observer
        try:
            result = func(*args, **(kwargs or {}))
        except Exception:
            if observer.call is self._call:
                self.failed = FailedOp(name, args, kwargs or {}, self._maker_of)
            raise
        if observer.call is not None and name != "get":
            module = observer.modules[-1][1] or observer.modules[-1][0] if observer.modules else None
            place = place_of(sys._getframe(1), observer.boundary)
            for tensor in tensors_in(result):
                self._makers.setdefault(tensor, (name, module, place))
        return result

    def _maker_of(self, tensor: Tensor) -> str:
        with suppress(KeyError):
            return made_by(*self._makers[tensor])
        given = self._observer.givens.get(internals.storage_id(tensor))
        return given.name if given else ""
