"""The diagnosis `dead_units`."""

from dataclasses import dataclass
from typing import ClassVar

from traindbg.conditions.diagnoses.diagnosis import STALLED, Diagnosis, some
from traindbg.conditions.diagnoses.evidence import SilentUnits
from traindbg.conditions.diagnoses.step import Step
from traindbg.conditions.diagnoses.step_rows import Key, Row

_LAYERS = ("Linear", "Conv", "LayerNorm", "BatchNorm", "GroupNorm", "Lazy")


@dataclass
class _Silence:
    since: int
    mask: int


class DeadUnits(Diagnosis):
    """Nearly all of a layer's units never fire.

    Proves: `share_ge` of the units of a linear, convolution or norm layer never rise above 0, and no gradient comes
    back to them. They are the same units throughout. The ReLU may be a module or a function.

    Can miss: GELU and SiLU. Layers of your own.
    """

    kind = "dead_units"
    parameters: ClassVar = {"share_ge": 0.9, "steps": 20}
    explains = STALLED
    needs = (SilentUnits,)
    not_applicable = "No linear, convolution or norm layer was seen to get a gradient."
    looks_inside = True

    def start(self) -> None:
        self._silences: dict[Key, _Silence] = {}

    def observe(self, step: Step) -> None:
        least, gradients = self.settings["share_ge"], step.rows("output_grad")
        earlier, self._silences = self._silences, {}
        shares = {}
        flowing = [row.tensor for row in gradients.values() if row.rms > 0]
        if any(self.history.classes.get((each.model, each.module or ""), "").startswith(_LAYERS) for each in flowing):
            self.has_evidence(step)
        reached = {each.model for each in flowing}
        for fact in step.evidence(SilentUnits):
            layer, mask, units = (fact.model, fact.name or ""), int(fact.text or "0", 16), fact.value or 1
            # Values below zero are dead only if a ReLU follows, and then no gradient comes back to them.
            gradient = gradients.get((fact.model, f"{fact.name}:output"))
            if (
                gradient is None
                or fact.model not in reached
                or not _gets_none(gradient, mask.bit_count() / units, least)
            ):
                continue
            # In a sparse layer that is healthy, other units are silent in each batch.
            known = earlier.get(layer)
            is_same = known is not None and (known.mask & mask).bit_count() >= least * units
            silence = _Silence(known.since, known.mask & mask) if known and is_same else _Silence(step.number, mask)
            if silence.mask.bit_count() >= least * units:
                self._silences[layer], shares[layer] = silence, (silence.mask.bit_count(), units)
        dead = [layer for layer, each in self._silences.items() if step.number - each.since >= self.settings["steps"]]
        dead = [layer for layer in dead if self.is_news(self._silences[layer].since)]
        if dead and not self.history.has_learnt(fully=True):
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
                parameters=step.parameters_of(dead),
                notes=[f"So it is in {some(others, 'layers')}."] if others else [],
                trend=[f"{path}:output"],
            )


def _gets_none(gradient: Row, silent: float, least: float) -> bool:
    """Whether the silent units may have got no gradient. A `min` or a `gather` also zeroes much of one, but not all."""
    shares = [each.zeros / each.size for each in gradient.calls if each.size]
    return bool(shares) and min(shares) >= least and max(shares) >= silent - 1e-9
