"""The names of a call's inputs, and what people call a model that has no class of its own."""

import re
import sys
from typing import Any

from torch import Tensor, nn

from traindbg.adapters.torch import internals
from traindbg.adapters.torch.job import TorchJob
from traindbg.adapters.torch.taping.calls import OPERAND_TYPES, Call
from traindbg.adapters.torch.trees import MAX_TENSORS_PER_CALL, named_tensors, swap_leaves
from traindbg.conditions.diagnoses.evidence import CompiledCode
from traindbg.core.words import short_path
from traindbg.runtime.frames import source_of, user_frame
from traindbg.runtime.models import ModuleInfo
from traindbg.runtime.probes.inputs import by_name, positional_names

_CALLED = re.compile(r"([A-Za-z_][\w.]*)\(")
_MAX_NAMED = 256


def parameter_names(module: Any) -> tuple[str, ...]:
    """Those of a module's `forward` that can be given by position."""
    return positional_names(internals.unwrapped(module), "forward")


def named_arguments(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[str, Tensor]]:
    """In the order in which they get their rows. Such as `timestep`, or `batch.mask`."""
    given = by_name(parameter_names(module), args, kwargs)
    found = [pair for name, value in given for pair in named_tensors(value, name)]
    return found[:MAX_TENSORS_PER_CALL]


def named_inputs(module: nn.Module, call: Call) -> list[tuple[str, Tensor]]:
    """Of a call that has just returned, so that its arguments are still alive."""
    return named_arguments(module, *swap_leaves((call.args, call.kwargs), OPERAND_TYPES, lambda each: each.tensor))


class ShownNames:
    """Tells the findings what to show for stored names such as `Net:input.1` and `Sequential#2`."""

    def __init__(self, job: TorchJob) -> None:
        self._job = job
        self._named: set[tuple[str, str]] = set()
        job.torch_events.model_returned.subscribe("the names of inputs", self._returned)

    def _returned(self, member: ModuleInfo, module: nn.Module, call: Call, _: object) -> None:
        model = member.model.name
        if (model, member.path) in self._named or not member.model.weights or len(self._named) >= _MAX_NAMED:
            return
        self._named.add((model, member.path))
        if call.ran_compiled_code:
            self._job.buffer.add_evidence(CompiledCode(model))
        shown = {
            member.name("input", number).shown: f"{member.path or model}({name})"
            for number, (name, _) in enumerate(named_inputs(module, call))
            if name != "input" and not name.startswith("args.")
        }
        if not member.path and type(internals.unwrapped(module)) is nn.Sequential and (name := _variable(module, call)):
            shown[model] = name
        self._job.incidents.shown_as[model] = self._job.incidents.shown_as.get(model, {}) | shown


def _variable(module: nn.Module, call: Call) -> str | None:
    """A global's name, or what the call calls it, or else the line. Reading a frame's locals would keep them alive."""
    frame = user_frame(sys._getframe())
    for name, value in frame.f_globals.copy().items() if frame else ():
        if value is module and not name.startswith("_"):
            return name
    if (source := source_of(call.place.user)) is None:
        return None
    if source.columns and (called := _CALLED.match(source.text[source.line - source.first_line], source.columns[0])):
        return called[1]
    return f"Sequential at {short_path(source.file)}:{source.line}"
