"""The gate for jobs that update their weights without an optimizer.

Such a job may check its gradients and skip the update, so a non-finite gradient is only a suspicion until an op is
about to write it into a weight.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor

from traindbg.adapters.torch import internals
from traindbg.adapters.torch.faults.detector import GRADIENTS_WERE_FINITE, NonFiniteDetector
from traindbg.adapters.torch.faults.investigation import has_bad_loss
from traindbg.adapters.torch.faults.updates import blame_update
from traindbg.adapters.torch.job import TorchJob
from traindbg.adapters.torch.kernels.table import measure
from traindbg.adapters.torch.replay.trail import count_non_finite
from traindbg.adapters.torch.taping.calls import BackwardPass, Held, calls_of
from traindbg.adapters.torch.trees import tensors_in
from traindbg.runtime.clock import NO_OPTIMIZER
from traindbg.runtime.frames import Place, place_of, variable_name
from traindbg.runtime.framework import Cause
from traindbg.runtime.job_events import GATE
from traindbg.runtime.models import Named, NonFiniteTensor, Weight, weights_of

_MAX_WRITES = 16_384


class Writes:
    """Follows the in-place ops outside models: they may edit gradients, spoil weights, or be the job's own update."""

    def __init__(self, job: TorchJob, detector: NonFiniteDetector, by_hand: HandUpdates) -> None:
        self._job, self._detector, self._by_hand = job, detector, by_hand
        self._writes = detector.writes
        job.events.weights_worsened.subscribe(GATE, self._weights_worsened)
        job.torch_events.before_write.subscribe(GATE, self.before_write)

    def _weights_worsened(self, worse: Sequence[NonFiniteTensor]) -> None:
        clock = self._job.clock
        if clock.driver != "optimizers":
            self._by_hand.check_weights(worse)
        elif worse := [each for each in worse if each.stats.nan]:
            op, place, _ = self._writes.get(internals.storage_id(worse[0].tensor), (None, Place(), 0))
            self._detector.non_finite_by_hand = blame_update(op, worse, place), max(self._detector.step - 1, 0)

    def before_write(self, op: str, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType) -> None:
        clock, frozen = self._job.clock, self._job.weights.frozen
        if frozen and not frozen.isdisjoint(map(internals.storage_id, tensors_in(args[0]))):
            self._job.weights.read_frozen_again()
        if clock.driver == "optimizers" and self._detector.passes:
            self._before_update(op, args, caller)  # It may change the driver.
        elif clock.driver == "optimizers" and isinstance(args[0], Tensor):
            if len(self._writes) > _MAX_WRITES:
                self._writes.clear()
            self._writes[internals.storage_id(args[0])] = op, place_of(caller), clock.step
        if clock.driver == "backward":
            self._by_hand.before_write(op, args, kwargs, caller)

    def _before_update(self, op: str, args: tuple[Any, ...], caller: FrameType) -> None:
        """Between a backward pass and the update: gradients are being edited, or the optimizer is not used at all."""
        clock, detector = self._job.clock, self._detector
        if clock.is_mid_update:
            return
        targets = {internals.storage_id(target) for target in tensors_in(args[0])}
        if detector.edit is None or not clock.has_stepped:
            tensors = [tensor for model in self._job.models for _, tensor in weights_of(model)]
            gradients = {internals.storage_id(tensor.grad) for tensor in tensors if tensor.grad is not None}
            if targets & gradients:
                detector.edit = detector.edit or (op, place_of(caller))
                return
            descends = op == "sub" or any(internals.storage_id(each) in gradients for each in tensors_in(args[1:]))
            if descends and not clock.has_stepped and any(internals.storage_id(each) in targets for each in tensors):
                clock.updated_by_hand()
                self._by_hand.backward_ended(detector.passes[-1], None)


_MAX_UNOWNED = 1024


class _Suspicion(NamedTuple):
    """Non-finite gradients that have not been written into the weights, which lie in `storages`."""

    cause: Cause
    step: int
    storages: set[int]
    loss_was_bad: bool


class HandUpdates:
    """Ends a step with each backward pass, and holds non-finite gradients against the next write to a weight."""

    def __init__(self, job: TorchJob, detector: NonFiniteDetector) -> None:
        self._job, self._detector = job, detector
        job.torch_events.backward_ended.subscribe(GATE, self.backward_ended, order=2)
        job.events.job_ended.subscribe(GATE, self._finish)
        self._suspicion: _Suspicion | None = None
        self._unowned: dict[str, Weight] = {}
        self._trained: list[Named] = []  # As of the last backward pass.
        self._write: tuple[str | None, Place] = (None, Place())  # The first in-place op on a weight since.

    def backward_ended(self, backward: BackwardPass, returned: list[tuple[Any, Tensor | None]] | None) -> None:
        """`returned` pairs the inputs of `torch.autograd.grad` with their gradients."""
        job, detector = self._job, self._detector
        if job.clock.driver != "backward":
            return
        named = self._weights_behind(backward)
        given = None if returned is None else {id(tensor): gradient for tensor, gradient in returned}
        gradients = [tensor.grad if given is None else given.get(id(tensor)) for _, tensor in named]
        fetch = bool(job.events.before_update.listeners)
        worse, non_finite, norm = job.weights.examine(named, gradients, fetch=fetch)
        self.check_weights(worse)
        job.buffer.add_scalar("grad_norm", norm)
        job.events.gradients_ready.emit(named)
        self._trained, self._write = named, (None, backward.place)
        if not non_finite:
            detector.faults.is_non_finite = False
            self._dismiss()
            detector.settle(GRADIENTS_WERE_FINITE)
        elif self._suspicion is None and not detector.faults.is_non_finite:
            storages = {internals.storage_id(tensor) for _, tensor in named}
            cause = detector.investigate(non_finite, backward.place, job_is_over=False)
            self._suspicion = _Suspicion(cause, job.clock.step, storages, has_bad_loss(backward))
        job.events.before_update.emit(NO_OPTIMIZER)
        job.clock.end_step()

    def before_write(self, op: str, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType) -> None:
        """An op outside any model is about to change its first argument."""
        if self._suspicion is None and self._write[0] is not None:
            return
        targets = {internals.storage_id(target) for target in tensors_in(args[0])}
        if self._write[0] is None and any(internals.storage_id(tensor) in targets for _, tensor in self._trained):
            self._write = (op, place_of(caller))
            self._job.events.weights_updated.emit(self._trained)
        suspicion = self._suspicion
        if suspicion is None or not targets & suspicion.storages:
            return
        if any(count_non_finite(measure(tensor)) for tensor in tensors_in((args[1:], kwargs))):
            self._suspicion = None
            self._detector.faults.report(suspicion.cause, suspicion.step)

    def _finish(self, _: object) -> None:
        if self._job.clock.driver == "backward" and not self._job.incidents.halted:
            self.check_weights(self._job.weights.check(self._trained), ended=True)
            self._dismiss()

    def unowned(self) -> dict[str, Tensor]:
        return {weight.name.name: tensor for weight, tensor in self._trained if weight.module is None}

    def check_weights(self, worse: Sequence[NonFiniteTensor], *, ended: bool = False) -> None:
        """For updates that were not caught in the act. The job may have put -Inf into a weight on purpose."""
        faults, suspicion = self._detector.faults, self._suspicion
        worse = [each for each in worse if each.stats.nan or each.stats.pos_inf or suspicion]
        if worse and not faults.is_non_finite and self._job.clock.driver == "backward":
            self._suspicion = None
            cause = suspicion.cause if suspicion else blame_update(self._write[0], worse, self._write[1])
            step = suspicion.step if suspicion else max(self._job.clock.step - 1, 0)
            faults.report(cause, step, weights_are_clean=False, ended=ended)

    def _dismiss(self) -> None:
        suspicion, self._suspicion = self._suspicion, None
        if suspicion is not None and suspicion.loss_was_bad:
            consequence = "The job did not apply its gradients, so the weights are unharmed."
            self._detector.faults.warn(suspicion.cause, suspicion.step, consequence)

    def _weights_behind(self, backward: BackwardPass) -> list[Named]:
        """Those of the known models, and any plain tensors that the loss was computed from."""
        models = self._job.models
        named = {id(tensor): (weight, tensor) for model in models for weight, tensor in weights_of(model)}
        known = {id(tensor): weight for weight, tensor in self._trained}
        for call in calls_of(backward):
            for operand in call.operands if call.kind != "model" else ():
                tensor = operand.tensor if isinstance(operand, Held) and operand.requires_grad else None
                if tensor is not None and tensor.is_leaf and id(tensor) not in named:
                    named[id(tensor)] = (known.get(id(tensor)) or self._unowned_weight(tensor, len(named)), tensor)
        return list(named.values())

    def _unowned_weight(self, tensor: Tensor, position: int) -> Weight:
        """Known by name, since a functional update makes a new tensor in every step."""
        name = variable_name(tensor, sys._getframe()) or f"tensor[{position}]"
        if len(self._unowned) > _MAX_UNOWNED:
            self._unowned.clear()
        return self._unowned.setdefault(name, Weight.named(None, None, name))
