"""Looks at who holds each parameter, and whether a layer's units differ."""

import weakref
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from traindbg.adapters.torch import internals
from traindbg.adapters.torch.job import Update
from traindbg.adapters.torch.probes.probe import Probe
from traindbg.conditions.diagnoses.evidence import IdenticalUnits, ParameterState, Unregistered
from traindbg.core.records import TensorName
from traindbg.runtime.frames import source_of
from traindbg.runtime.models import ModuleInfo, Named
from traindbg.runtime.probes.facts import ROUNDING
from traindbg.runtime.probes.parameters import ParameterChanges


class ParameterStates(Probe):
    """Records each change in whether a parameter is held, stepped and given gradients, and who keeps its layer."""

    gives = (ParameterState, Unregistered)

    def start(self) -> None:
        self._changes = ParameterChanges(self.job, "torch", _groups_of)
        self.on_inspected(self.events.gradients_ready, self._record_changes)
        self.on(self.events.module_found, self._record_holder)
        self._updated: weakref.WeakKeyDictionary[Optimizer, list[TensorName]] = weakref.WeakKeyDictionary()
        self.on(self.torch_events.update_applied, self._note_stops)

    def _note_stops(self, update: Update) -> None:
        """Counting those with a gradient costs next to nothing, and gives the very step at which some stop."""
        before = self._updated.get(update.optimizer, [])
        if len(before) != len(update.updated):
            now = self._updated[update.optimizer] = [weight.name for weight, _ in update.updated]
            self._changes.stopped |= dict.fromkeys(before, self.job.clock.step)
            for name in now:
                self._changes.stopped.pop(name, None)

    def _record_holder(self, member: ModuleInfo) -> None:
        if not member.path and (holder := self.job.models.holders.get(member.model)) is not None:
            self.record(
                Unregistered(member.model.name, holder.path, holder=holder.model, source=source_of(holder.site))
            )

    def _record_changes(self, _: object) -> None:
        with internals.isolated():
            self.record(*self._changes.since_last(lambda tensor, _: tensor.grad is not None))


def _groups_of(optimizer: Optimizer) -> list[list[nn.Parameter]]:
    return [group["params"] for group in optimizer.param_groups]


class EqualRows(Probe):
    """Compares the rows of each layer's weight, until they have been seen to differ."""

    gives = (IdenticalUnits,)

    def start(self) -> None:
        self._distinct: set[TensorName] = set()
        self.on_inspected(self.events.gradients_ready, self._compare)

    def _compare(self, named: list[Named]) -> None:
        for weight, tensor in named:
            if weight.name in self._distinct or tensor.grad is None:
                continue
            module = weight.module() if weight.module else None
            is_layer = isinstance(module, (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.RNNBase))
            if not is_layer or type(tensor) is not nn.Parameter or tensor.dim() < 2 or len(tensor) < 2:
                self._distinct.add(weight.name)
                continue
            with internals.isolated():
                rows = tensor.detach()
                values = torch.stack([(rows.amax(0) - rows.amin(0)).amax(), rows[0].abs().amax()])
            self.read_later(values, partial(self._interpret, weight.name, len(tensor)))

    def _interpret(self, name: TensorName, units: int, values: Any) -> IdenticalUnits | None:
        if values[0] <= ROUNDING * values[1]:
            return IdenticalUnits(name.model, name.name, units)
        self._distinct.add(name)
        return None
