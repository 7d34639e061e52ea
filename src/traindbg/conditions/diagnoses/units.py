"""Layers whose units have stopped responding to their input."""

from __future__ import annotations

from dataclasses import dataclass

from traindbg.conditions.diagnoses import facts
from traindbg.conditions.diagnoses.diagnosis import Diagnosis, some
from traindbg.conditions.diagnoses.step import Key, Step


@dataclass
class _Silence:
    since: int
    mask: int


def _parameters_of(step: Step, layers: list[Key]) -> list[str]:
    return [name for (model, name), row in step.rows("weight").items() if (model, row.tensor.module) in layers]


class DeadUnits(Diagnosis):
    kind = "dead_units"

    def start(self) -> None:
        self._silences: dict[Key, _Silence] = {}

    def observe(self, step: Step) -> None:
        least, gradients = self.settings["share_ge"], step.rows("output_grad")
        earlier, self._silences = self._silences, {}
        shares = {}
        for fact in step.facts.get(facts.SILENT_UNITS, ()):
            layer, mask, units = (fact.model, fact.name or ""), int(fact.text or "0", 16), fact.value or 1
            # Values below zero are dead only if a ReLU follows, and then no gradient comes back to them.
            gradient = gradients.get((fact.model, f"{fact.name}:output"))
            if gradient is None or gradient.stats.zeros < least * gradient.stats.size:
                continue
            # In a sparse layer that is healthy, other units are silent in each batch.
            known = earlier.get(layer)
            is_same = known is not None and (known.mask & mask).bit_count() >= least * units
            silence = _Silence(known.since, known.mask & mask) if known and is_same else _Silence(step.number, mask)
            if silence.mask.bit_count() >= least * units:
                self._silences[layer], shares[layer] = silence, (silence.mask.bit_count(), units)
        dead = [layer for layer, each in self._silences.items() if step.number - each.since >= self.settings["steps"]]
        if dead and not self.history.loss_fell_to(0.02):
            model, path = first = dead[0]
            others = [path for _, path in dead[1:]]
            self.report(
                self._silences[first].since,
                f"{shares[first][0]} of the {shares[first][1]:.0f} units of {path or model} never fire, "
                "so they get no gradient and can't recover.",
                "Lower the learning rate, normalise the inputs, check the initial biases, or use LeakyReLU or GELU.",
                phase="forward",
                model=model,
                module=path,
                parameters=_parameters_of(step, dead),
                notes=[f"So it is in {some(others, 'layers')}."] if others else [],
                trend=[f"{path}:output"],
            )


class SaturatedUnits(Diagnosis):
    kind = "saturated_units"

    def start(self) -> None:
        self._since: dict[Key, int] = {}

    def observe(self, step: Step) -> None:
        seen = {
            (fact.model, fact.name or ""): fact
            for fact in step.facts.get(facts.SATURATED, ())
            if (fact.value or 0) >= self.settings["share_ge"]
        }
        self._since = {layer: self._since.get(layer, step.number) for layer in seen}
        stuck = [layer for layer, since in self._since.items() if step.number - since >= self.settings["steps"]]
        # A classifier that has learnt its task is rightly sure of itself.
        if stuck and not self.history.loss_fell_to(0.25):
            fact = seen[stuck[0]]
            self.report(
                self._since[stuck[0]],
                f"{fact.value:.0%} of the values of {fact.name or fact.model} sit at the limits of {fact.text}, "
                "where almost no gradient passes.",
                "Normalise the layer's inputs and shrink its weights. For an output, scale the targets to fit.",
                phase="forward",
                model=fact.model,
                module=fact.name,
                op=fact.text,
                parameters=_parameters_of(step, stuck),
                trend=[f"{fact.name}:output"],
            )
