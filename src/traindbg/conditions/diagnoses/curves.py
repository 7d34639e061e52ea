"""Shapes of the loss curve that are worth knowing of, and need not be faults."""

from __future__ import annotations

import math
from collections import deque
from statistics import fmean, median, pstdev

from traindbg.conditions.diagnoses import facts
from traindbg.conditions.diagnoses.diagnosis import Diagnosis
from traindbg.conditions.diagnoses.step import Step

_SPIKE_WINDOW = 20
_FEWEST_WORSE_EVALUATIONS = 3


class LossSpike(Diagnosis):
    kind, severity, every_step = "loss_spike", "info", True

    def start(self) -> None:
        self._recent: deque[float] = deque(maxlen=_SPIKE_WINDOW)

    def observe(self, step: Step) -> None:
        if facts.OPTIMIZER in step.facts:
            self._recent.clear()
        loss, recent = step.loss, self._recent
        if loss is None:
            return
        stands_out = len(recent) == _SPIKE_WINDOW and loss > 3 * max(recent) and min(recent) > 0
        if stands_out and loss > self.settings["factor"] * median(recent):
            samples = [facts.details_of(fact)["indices"] for fact in step.facts.get(facts.SAMPLES, ())]
            self.report(
                step.number,
                f"The loss jumped from about {median(recent):.3g} to {loss:.3g}.",
                "Look at this batch's samples. If spikes go on, clip the gradients or lower the learning rate.",
                samples=sorted({index for indices in samples for index in indices}),
            )
        recent.append(loss)


class Plateau(Diagnosis):
    kind, severity, every_step = "plateau", "info", True

    def start(self) -> None:
        self._window: list[float] = []
        self._previous: float | None = None

    def observe(self, step: Step) -> None:
        if facts.OPTIMIZER in step.facts:
            self.start()
        # The losses of a job with several optimizers are often not meant to fall.
        if step.loss is None or "grad_norm#2" in step.scalars:
            return
        self._window.append(step.loss)
        if len(self._window) >= self.settings["steps"]:
            mean, noise = fmean(self._window), pstdev(self._window) / math.sqrt(len(self._window))
            is_flat = self._previous is not None and abs(self._previous - mean) < max(0.005 * abs(mean), noise)
            if is_flat and not self.history.loss_fell_to(0.1):
                self.report(
                    max(step.number + 1 - 2 * len(self._window), 0),
                    f"The loss has stayed at about {mean:.3g} for {2 * len(self._window):,} steps.",
                    "If that is too high, change the learning rate, and check that the targets match the inputs.",
                )
            self._window, self._previous = [], mean


class Overfitting(Diagnosis):
    kind, severity, reads = "overfitting", "info", (facts.EVALUATION, facts.OPTIMIZER)

    def start(self) -> None:
        self._best: tuple[float, int, float] | None = None  # Evaluation loss, step, training loss.
        self._worse = 0

    def observe(self, step: Step) -> None:
        if facts.OPTIMIZER in step.facts:  # What was evaluated in this step was still the previous model.
            self.start()
            return
        losses = [fact.value for fact in step.facts.get(facts.EVALUATION, ()) if fact.value is not None]
        if not losses or not self.history.recent_losses:
            return
        loss, training = fmean(losses), median(self.history.recent_losses)
        if self._best is None or loss < self._best[0]:
            self._best = (loss, step.number, training)
        best, since, training_then = self._best
        self._worse = self._worse + 1 if loss > best + self.settings["rise"] * abs(best) else 0
        if self._worse >= _FEWEST_WORSE_EVALUATIONS and training < training_then:
            self.report(
                since,
                f"The evaluation loss rose from {best:.3g} to {loss:.3g}, "
                f"while the training loss fell from {training_then:.3g} to {training:.3g}.",
                f"Keep the checkpoint from step {since}, or add data, augmentation or weight decay.",
            )
