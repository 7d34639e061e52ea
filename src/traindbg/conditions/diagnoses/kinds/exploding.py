"""The diagnosis `exploding`."""

import math
from collections import deque
from itertools import accumulate
from statistics import median
from typing import ClassVar

from traindbg.conditions.diagnoses.diagnosis import STALLED, Diagnosis
from traindbg.conditions.diagnoses.evidence import OptimizerStarted
from traindbg.conditions.diagnoses.growth import Explosion, Growth
from traindbg.conditions.diagnoses.step import Step
from traindbg.conditions.diagnoses.step_rows import Key
from traindbg.conditions.kind import Question
from traindbg.core.records import TensorName

_TRAIL_STEPS, _TRAIL_INSPECTIONS = 2000, 32
_LARGE_OUTPUT = 10.0
_LEAST_STEEPENING = 10  # Of the gradient norm, for a loss that has not grown enormously.


class Exploding(Diagnosis):
    """The loss or the gradients grow by orders of magnitude.

    Proves: Within 2,000 steps the loss moves `factor` times its earlier range, faster than steadily and 10 times
    further than ever before, and the gradients steepen. The gradient norm or an output needs 10 times more, and a loss
    that has not fallen. Each call of a closure counts.

    Can miss: Slower growth, which shows as `diverged`. One jump to a new level. Growth while every output stays under
    10, as when rewards begin to come. A GAN needs 100 times more.
    """

    kind = "exploding"
    question = Question.WENT_NAN
    parameters: ClassVar = {"factor": 100, "steps": 5}
    explains = ("diverged", "loss_spike", "saturated_units", *STALLED)
    every_step = True
    not_applicable = "No backward pass of a single loss was seen."

    def start(self) -> None:
        factor, steps = self.settings["factor"], int(self.settings["steps"])
        self._loss = Growth(factor, steps, trail=_TRAIL_STEPS, has_zero=False)
        # Gradients and logits may grow a good deal in a job that converges.
        self._gradient = Growth(10 * factor, steps, trail=_TRAIL_STEPS, has_zero=True)
        self._outputs: dict[Key, Growth] = {}
        self._norms: deque[tuple[int, float]] = deque(maxlen=_TRAIL_STEPS)
        self._again_at: int | None = None

    def observe(self, step: Step) -> None:
        if step.has(OptimizerStarted) or (self._again_at is not None and step.number >= self._again_at):
            self.start()
        if step.loss is None or step.is_skipped:
            return
        self.has_evidence(step, 0 if step.has_closure else None)
        losses, norms = [step.loss], step.scalars.get("grad_norm_before_clip") or step.scalars.get("grad_norm", [])
        if step.has_closure:  # Each call counts, but for a point from which a line search backed off.
            losses = list(accumulate(filter(math.isfinite, reversed(step.scalars["loss"])), min))[::-1]
        if norms and 0 < (norm := norms[-1]) < math.inf:
            self._norms.append((step.number, norm))
            if (
                (explosion := self._gradient.add(step.number, norm))
                and self._does_harm(explosion)
                and not self._may_be_the_targets(step, explosion)
            ):
                self._report(step, "The gradient norm grew", explosion)
        for loss in losses:
            if (
                (explosion := self._loss.add(step.number, loss))
                and self._is_runaway(explosion)
                and not self._may_be_the_targets(step, explosion)
            ):
                self._report(step, "The loss went", explosion)
        for key, row in step.rows("output").items() if step.is_inspected else ():
            growth = self._outputs.get(key) or self._outputs.setdefault(key, self._output_growth())
            explosion = growth.add(step.number, row.rms) if math.isfinite(row.rms) else None
            if explosion and self._does_harm(explosion):
                self._report(step, f"The size of {row.tensor.shown} grew", explosion, row.tensor)

    def _output_growth(self) -> Growth:
        """Outputs up to 1 are ordinary, however small the first ones were."""
        factor, steps = 10 * self.settings["factor"], int(self.settings["steps"])
        return Growth(factor, steps, trail=_TRAIL_INSPECTIONS + steps, has_zero=True, floor=1.0)

    def _does_harm(self, explosion: Explosion) -> bool:
        if self.history.has_rival_losses:
            return explosion.is_enormous
        return not self.history.curve.has_fallen(3)

    def _is_runaway(self, explosion: Explosion) -> bool:
        """A loss that began very steady may well move far, but then its gradients stay of their order."""
        steepening, curve = self._steepening(explosion), self.history.curve
        if self.history.has_rival_losses:
            return explosion.is_enormous and steepening >= 100 * _LEAST_STEEPENING
        has_descended = curve.best is not None and curve.descent > 10 * curve.best.noise
        is_far = has_descended and abs(explosion.now - explosion.was) >= self.settings["factor"] * curve.descent
        return explosion.is_enormous or is_far or steepening >= _LEAST_STEEPENING

    def _may_be_the_targets(self, step: Step, explosion: Explosion) -> bool:
        """A loss also soars when rewards begin to come. Then the model's own values stay ordinary."""
        curve, latest = self.history.curve, self._latest_with_rows(step)
        outputs = [size for row in latest.rows("output").values() if len(row.shape) > 0 and (size := row.rms) >= 0]
        if not outputs or max(outputs) >= _LARGE_OUTPUT or self._steepening(explosion) >= _LEAST_STEEPENING**5:
            return False
        usual = max(curve.descent, 10 * curve.best.noise) if curve.best else 0.0
        return step.loss is not None and step.loss - curve.start > 10 * usual

    def _latest_with_rows(self, step: Step) -> Step:
        return step if step.has_rows else next(reversed(self.history.earlier_steps), step)

    def _steepening(self, explosion: Explosion) -> float:
        before = [norm for step, norm in self._norms if step <= explosion.onset][-5:]
        return self._norms[-1][1] / median(before) if before else math.inf

    def _report(self, step: Step, subject: str, explosion: Explosion, tensor: TensorName | None = None) -> None:
        self._again_at = step.number + 1  # From its new level, so that it can be seen to explode once more.
        rows = self._latest_with_rows(step).rows("weight_grad")
        gradients = {name: row for (_, name), row in rows.items() if row.rms > 0}
        steepest = sorted(gradients, key=lambda name: -gradients[name].rms * gradients[name].stats.size ** 0.5)
        tensor = tensor or (gradients[steepest[0]].tensor if steepest else None)
        self.report(
            explosion.onset,
            f"{subject} from {explosion.was:.3g} to {explosion.now:.3g} by step {step.number}.",
            "Lower the learning rate, clip the gradients, and check that the loss has a lower bound.",
            model=tensor and tensor.model,
            module=tensor and tensor.module,
            parameters=steepest[:2],
            trend=[tensor.name] if tensor else [],
            notes=[] if step.rate is None else [f"The learning rate is {step.rate:.3g}."],
        )
