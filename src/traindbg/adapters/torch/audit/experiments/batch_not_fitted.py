"""The experiment `batch_not_fitted`: trains a copy of the weights on one batch."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from traindbg.adapters.torch.audit.experiment import Experiment, NotApplicable, Verdict
from traindbg.adapters.torch.audit.trial import Spot
from traindbg.adapters.torch.replay.observer import Observer
from traindbg.conditions import audit_kinds
from traindbg.core.words import counted, number
from traindbg.runtime.forking import CannotReplay

_FEWEST_STEPS, _MOST_STEPS = 10, 200
_SECONDS = 3.0  # For the steps beyond the fewest.
_FIRST_RATE, _HIGHEST_RATE = 0.005, 0.1  # As a share of each weight's size.
_SAMPLED = 4096
_SMALLEST_SIZE = 0.02  # For a weight that starts at zero.


class BatchNotFitted(Experiment):
    kind = audit_kinds.BatchNotFitted.kind
    order = 8

    def run(self) -> Verdict:
        subject = self.subject
        parameters, whole = subject.parameters, subject.step.whole
        if not parameters or subject.survey.loss is None or not subject.survey.loss > 0:
            raise NotApplicable("The step has no positive loss of a model's weights.")
        copies = {id(each): whole.get(id(each), each).detach().clone() for each in parameters}
        step, began = replace(subject.step, whole={**whole, **copies}), time.monotonic()
        rate, losses = _FIRST_RATE, list[float]()
        while len(losses) < _FEWEST_STEPS or (len(losses) < _MOST_STEPS and time.monotonic() - began < _SECONDS):
            descent = _Descent(rate, {each.data_ptr() for each in copies.values()}, losses[-1] if losses else None)
            rerun = step.rerun(observe=descent, gradients_of=parameters, run_hooks=True)
            if rerun.obstacle or descent.loss is None:
                raise CannotReplay(rerun.obstacle or "the rerun came to no loss")
            rate = descent.rate
            losses.append(descent.loss)
            fall = f"from {number(losses[0])} to {number(min(losses))} in {counted(len(losses) - 1, 'step')}"
            if descent.loss < losses[0] / 2:
                return Verdict(reason=f"On one batch, the loss fell {fall}.")
            if time.monotonic() + 2 * (time.monotonic() - began) / len(losses) > step.deadline:
                break
        if len(losses) < _MOST_STEPS:
            raise CannotReplay(f"it would take too long: on one batch, the loss went {fall}")
        message = f"Training on one batch alone does not halve its loss, which went {fall}."
        notes = ["That is to be expected of a model that is small for its batch, or of a loss that can't come near 0."]
        advice = "If this model should be able to learn one batch by heart, check its targets and the loss."
        spot = Spot(next(iter(subject.survey.outputs)).model, None, "", 0)
        return Verdict(
            [self.finding(message, advice, spot, step.backward.place, may_be_meant=True, op=None, notes=notes)]
        )


class _Descent(Observer):
    """One step against the gradient's sign, which needs no optimizer's memory. The rate follows the loss."""

    def __init__(self, rate: float, copies: set[int], last_loss: float | None) -> None:
        super().__init__()
        self.rate, self._copies, self._last_loss = rate, copies, last_loss
        self.loss: float | None = None

    def loss_ready(self, roots: Sequence[Tensor]) -> None:
        if self.loss is None:
            self.loss = sum(float(root.detach().sum()) for root in roots)
            if self._last_loss is not None:
                self.rate = min(self.rate * (1.4 if self.loss < self._last_loss else 0.5), _HIGHEST_RATE)

    def gradient_ready(self, leaf: Tensor, gradient: Tensor) -> None:
        if leaf.data_ptr() in self._copies:
            weights = leaf.detach().flatten()[:: leaf.numel() // _SAMPLED + 1].float()
            size = max(float(weights.square().mean().sqrt()), _SMALLEST_SIZE)
            leaf.data.add_(gradient.to_dense().sign_(), alpha=-self.rate * size)
