"""Values that grow or shrink by orders of magnitude."""

from __future__ import annotations

import math
from collections import deque
from statistics import median

from traindbg.conditions.diagnoses import facts
from traindbg.conditions.diagnoses.diagnosis import Diagnosis, common_module
from traindbg.conditions.diagnoses.step import Key, Row, Step

_BASELINE_STEPS = 3
_SMALL_GRADIENT = 1e-3  # Of the model's largest.
_MARGIN_FOR_ONE_LAYER = 0.01  # A single starved layer has to be this much further below the limit.


class _Growth:
    """One size, against what it began as."""

    def __init__(self) -> None:
        self.baseline = 0.0
        self.onset = 0  # The last step at which it was ordinary.
        self._seen = 0
        self._first_high = 0.0
        self._recent: deque[float] = deque()

    def has_exploded(self, step: int, size: float, factor: float, steps: float) -> bool:
        self._seen += 1
        # Sizes up to 1 are ordinary, however small the first ones were. An explosion may begin at once.
        if self._seen == 1 or (self._seen <= _BASELINE_STEPS and size < 10 * self.baseline):
            self.baseline = max(self.baseline, size, 1.0)
        if size <= 3 * self.baseline:
            self.onset = step
        if size < 10 * self.baseline:
            self._first_high = 0.0
            self._recent.clear()
            return False
        self._first_high = self._first_high or size
        self._recent.append(size)
        if len(self._recent) > steps:
            self._recent.popleft()
        level = median(self._recent)
        # One jump to a new level is a new term or weight in the loss, unless it is enormous.
        keeps_growing = level >= 3 * self._first_high or level >= 100 * factor * self.baseline
        return len(self._recent) >= steps and level >= factor * self.baseline and keeps_growing


class Exploding(Diagnosis):
    kind, every_step = "exploding", True

    def start(self) -> None:
        self._sizes: dict[str | Key, _Growth] = {}

    def observe(self, step: Step) -> None:
        if facts.OPTIMIZER in step.facts:
            self._sizes.clear()
        if step.loss is None or any(step.scalars.get("skipped", ())):
            return
        factor = self.settings["factor"]
        self._follow(step, "loss", "The loss's size", abs(step.loss), factor)
        norms = step.scalars.get("grad_norm_before_clip") or step.scalars.get("grad_norm")
        # Gradients and logits may grow a good deal in a job that converges.
        if norms:
            self._follow(step, "gradient", "The gradient norm", norms[-1], 10 * factor)
        for key, row in step.rows("output").items() if step.is_inspected else ():
            self._follow(step, key, f"The size of {row.tensor.shown}", row.stats.rms, 10 * factor)

    def _follow(self, step: Step, key: str | Key, subject: str, size: float, factor: float) -> None:
        growth = self._sizes.get(key) or self._sizes.setdefault(key, _Growth())
        if self.finding or not math.isfinite(size):
            return
        if not growth.has_exploded(step.number, size, factor, self.settings["steps"]):
            return
        if key != "loss" and self.history.loss_fell_to(0.5):
            return
        gradients = {name: row for (_, name), row in step.rows("weight_grad").items() if row.stats.rms > 0}
        steepest = sorted(gradients, key=lambda name: -gradients[name].stats.rms * gradients[name].stats.size ** 0.5)[
            :2
        ]
        tensor = step.rows("output")[key].tensor if isinstance(key, tuple) else None
        tensor = tensor or (gradients[steepest[0]].tensor if steepest else None)
        rates = step.scalars.get("learning_rate")
        self.report(
            growth.onset,
            f"{subject} grew from at most {growth.baseline:.3g} to {size:.3g} by step {step.number}.",
            "Lower the learning rate, clip the gradients, and check that the loss has a lower bound.",
            model=tensor and tensor.model,
            module=tensor and tensor.module,
            parameters=steepest,
            trend=[tensor.name] if tensor else [],
            notes=[f"The learning rate is {rates[0]:.3g}."] if rates else [],
        )


class VanishingGradient(Diagnosis):
    kind = "vanishing_gradient"

    def start(self) -> None:
        self._since: dict[str | None, tuple[int, float]] = {}
        self._began_at_zero: set[Key] = set()

    def observe(self, step: Step) -> None:
        weights, limit = step.rows("weight"), self.settings["ratio_lt"]
        self._began_at_zero |= {key for key, row in weights.items() if len(row.shape) > 1 and row.stats.rms == 0}
        # Whatever lies before a layer that starts at zero gets its gradient only as that layer grows.
        waiting = {key[0] for key in self._began_at_zero if key in weights and weights[key].stats.rms < 1e-3}
        for model, layers in _layers_in_order(step).items():
            largest = max(row.stats.rms for _, row in layers)
            starved = []
            for name, row in layers:
                if not row.stats.rms < _SMALL_GRADIENT * largest:
                    break
                starved.append((name, row))
            ratios = [row.stats.rms / largest for _, row in starved if row.stats.rms > 0]
            is_vanishing = bool(ratios) and min(ratios) < limit * (1 if len(ratios) > 1 else _MARGIN_FOR_ONE_LAYER)
            if not is_vanishing or model in waiting or self.history.loss_fell_to(0.25):
                self._since.pop(model, None)
                continue
            since, first_ratio = self._since.setdefault(model, (step.number, min(ratios)))
            if step.number - since >= self.settings["steps"] and min(ratios) < 30 * first_ratio:
                name, row = min(starved, key=lambda layer: layer[1].stats.rms or math.inf)
                self.report(
                    since,
                    f"The gradient of {name} is {min(ratios):.0e} of the model's largest, "
                    f"and the first {len(starved)} of {len(layers)} layers get under {_SMALL_GRADIENT:g} of it.",
                    "Use ReLU or GELU rather than sigmoid or tanh, add residual connections or normalisation, "
                    "and check the scale of the initial weights.",
                    phase="backward",
                    model=model,
                    module=common_module([row.tensor.module for _, row in starved]) or row.tensor.module,
                    parameters=[name for name, _ in starved],
                    trend=[row.tensor.name],
                )


def _layers_in_order(step: Step) -> dict[str | None, list[tuple[str, Row]]]:
    """Each model's matrices with their gradients, as they ran. Biases are left out: a norm layer cancels some."""
    order = {(row.tensor.model, row.tensor.module): number for number, row in enumerate(step.rows("output").values())}
    gradients = step.rows("weight_grad")
    layers: dict[str | None, list[tuple[str, Row]]] = {}
    for model, name in sorted(gradients, key=lambda key: order.get((key[0], gradients[key].tensor.module), len(order))):
        row = gradients[model, name]
        if len(row.shape) > 1 and math.isfinite(row.stats.rms):
            layers.setdefault(model, []).append((name, row))
    return layers
