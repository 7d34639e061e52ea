"""The diagnosis `vanishing_gradient`."""

import math
from itertools import takewhile
from typing import ClassVar

from traindbg.conditions.diagnoses.data_evidence import Fit
from traindbg.conditions.diagnoses.diagnosis import NO_PROGRESS, Diagnosis, common_module
from traindbg.conditions.diagnoses.evidence import Heads
from traindbg.conditions.diagnoses.step import Step
from traindbg.conditions.diagnoses.step_rows import Key, Row

_SMALL_GRADIENT = 1e-3  # Of the model's largest.
_MARGIN_FOR_ONE_LAYER = 0.01  # A single starved layer has to be this much further below the limit.
Layers = list[tuple[str, Row]]


class VanishingGradient(Diagnosis):
    """Early layers' gradients are orders of magnitude below later ones'.

    Proves: On the way to one of a model's last layers, the first layers' weight gradients are all under 0.001 of the
    largest, and one is under `ratio_lt`. A single layer must be 100 times lower still. Towers side by side are not
    compared.

    Can miss: Starved layers in the middle. A job that has learnt anyway, or makes progress while those layers move.
    """

    kind = "vanishing_gradient"
    parameters: ClassVar = {"ratio_lt": 0.0001, "steps": 20}
    explains = ("no_gradient", "weight_not_changing", *NO_PROGRESS)
    uses = (Heads, Fit)
    not_applicable = "No model was seen with gradients in two layers."

    def start(self) -> None:
        self._since: dict[str | None, tuple[int, float]] = {}
        self._began_at_zero: set[Key] = set()

    def observe(self, step: Step) -> None:
        weights, limit = step.rows("weight"), self.settings["ratio_lt"]
        self._began_at_zero |= {key for key, row in weights.items() if len(row.shape) > 1 and row.rms == 0}
        # Whatever lies before a layer that starts at zero gets its gradient only as that layer grows.
        waiting = {key[0] for key in self._began_at_zero if key in weights and weights[key].rms < 1e-3}
        for model, layers in _layers_in_order(step).items():
            if len(layers) > 1:
                self.has_evidence(step)
            for tower in self._towers(model, layers):
                starved, ratios = _starved(tower)
                is_vanishing = bool(ratios) and min(ratios) < limit * (1 if len(ratios) > 1 else _MARGIN_FOR_ONE_LAYER)
                if is_vanishing:
                    layers = tower
                    break
            if not is_vanishing or model in waiting or self._does_no_harm(model, starved):
                self._since.pop(model, None)
                continue
            since, first_ratio = self._since.setdefault(model, (step.number, min(ratios)))
            if step.number - since >= self.settings["steps"] and min(ratios) < 30 * first_ratio:
                name, row = min(starved, key=lambda layer: layer[1].rms or math.inf)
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

    def _towers(self, model: str | None, layers: Layers) -> list[Layers]:
        """For each of the model's last layers, those that lead to it. Layers side by side are not early and late."""
        heads = [self.history.heads.get((model, row.tensor.module or ""), -1) for _, row in layers]
        bits = range(max(max(heads).bit_length(), 1))
        towers = ([layer for layer, fed in zip(layers, heads, strict=True) if fed >> bit & 1] for bit in bits)
        return [tower for tower in towers if tower] or [layers]

    def _does_no_harm(self, model: str | None, starved: Layers) -> bool:
        """The job does well, or it makes progress while an optimizer such as Adam moves these layers all the same."""
        steps = self.history.earlier_steps
        before, after = (steps[at].rows("weight") if steps else {} for at in (0, -1))
        pairs = [(before.get((model, name)), after.get((model, name))) for name, _ in starved]
        have_moved = all(
            old and new and abs(new.stats.max - old.stats.max) + abs(new.stats.min - old.stats.min) > 1e-3 * old.rms
            for old, new in pairs
        )
        unexplained = self.history.unexplained
        progresses = self.history.curve.has_fallen(3) if unexplained is None else unexplained < 0.8
        return self.history.has_learnt() or (have_moved and progresses)


def _starved(layers: Layers) -> tuple[Layers, list[float]]:
    """The first layers, as far as their gradients are small, and those that are not zero over the largest."""
    largest = max(row.rms for _, row in layers)
    starved = list(takewhile(lambda layer: layer[1].rms < _SMALL_GRADIENT * largest, layers))
    return starved, [row.rms / largest for _, row in starved if row.rms > 0]


def _layers_in_order(step: Step) -> dict[str | None, Layers]:
    """Each model's matrices with their gradients, as they ran. Biases are left out: a norm layer cancels some."""
    order = {(row.tensor.model, row.tensor.module): number for number, row in enumerate(step.rows("output").values())}
    gradients = step.rows("weight_grad")
    layers: dict[str | None, Layers] = {}
    for model, name in sorted(gradients, key=lambda key: order.get((key[0], gradients[key].tensor.module), len(order))):
        row = gradients[model, name]
        if len(row.shape) > 1 and math.isfinite(row.rms):
            layers.setdefault(model, []).append((name, row))
    return layers
