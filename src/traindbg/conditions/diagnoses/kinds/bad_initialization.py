"""The diagnosis `bad_initialization`."""

import math
from typing import ClassVar

from traindbg.conditions.diagnoses.diagnosis import UNSTABLE, Diagnosis, some, verb
from traindbg.conditions.diagnoses.evidence import IdenticalUnits, ParameterState
from traindbg.conditions.diagnoses.step import Step
from traindbg.conditions.diagnoses.step_rows import Key, Row

# The mean of |x| over its root mean square, for a normal, a uniform and a constant draw.
_DRAWN_SHAPES = (math.sqrt(2 / math.pi), math.sqrt(3) / 2, 1.0)
_LARGE_OUTPUT = 4.0


class BadInitialization(Diagnosis):
    """A layer's units start identical and stay so, or its weights are far too large.

    Proves: All rows of a layer's weight are equal, and stay so under updates. Or a freshly drawn layer multiplies its
    input by more than `gain_gt`, and the model's output is large too.

    Can miss: Large weights that were loaded, or that normalisation tames.
    """

    kind = "bad_initialization"
    parameters: ClassVar = {"gain_gt": 4, "steps": 16}
    explains = UNSTABLE
    needs = (IdenticalUnits, ParameterState)

    def start(self) -> None:
        self._identical_since: dict[Key, int] = {}
        self._seen: set[Key] = set()

    def observe(self, step: Step) -> None:
        self._look_for_large_weights(step)
        identical = {(fact.model, fact.name or ""): fact for fact in step.evidence(IdenticalUnits)}
        # Zero matrices, as LoRA's, are identical only until their first update with a gradient.
        gradients = step.rows("weight_grad") if step.rate and step.norm != 0 and not step.is_skipped else {}
        if gradients:
            self.has_evidence(step)
        self._identical_since = {
            key: self._identical_since.get(key, step.number) for key in identical if key in gradients
        }
        keys = [key for key, since in self._identical_since.items() if step.number - since >= self.settings["steps"]]
        if keys:
            names = [name for _, name in keys]
            self.report(
                self._identical_since[keys[0]],
                f"All {identical[keys[0]].value:.0f} units of {names[0]} began identical, and still are.",
                "Initialise weights at random: units that start equal get equal gradients for good.",
                model=keys[0][0],
                module=gradients[keys[0]].tensor.module,
                parameters=names,
                notes=[f"So it is with {some(names[1:])}."] if names[1:] else [],
            )

    def _look_for_large_weights(self, step: Step) -> None:
        weights = step.rows("weight")
        fresh = {key: weights[key] for key in weights if key not in self._seen}
        self._seen.update(fresh)
        outputs, gains = step.rows("output"), {}
        for key, row in fresh.items():
            output = outputs.get((key[0], f"{row.tensor.module}:output"))
            layer = self.history.classes.get((key[0], row.tensor.module or ""), "")
            if len(row.shape) > 1 and layer.startswith(("Linear", "Conv")) and output and self.history.is_trained(key):
                gain = row.rms * math.sqrt(math.prod(row.shape[1:]))
                if gain > self.settings["gain_gt"] and output.rms > _LARGE_OUTPUT and _is_freshly_drawn(row):
                    gains[key] = gain
        if not gains:
            return
        key = max(gains, key=gains.__getitem__)
        # Where normalisation keeps the last layer's output small, large weights do no harm.
        last = [row for row in outputs.values() if row.tensor.model == key[0] and len(row.shape) > 1]
        if not any(row.rms > _LARGE_OUTPUT for row in last[-3:]):
            return
        names, row = [name for _, name in gains], fresh[key]
        self.report(
            step.number,
            f"{some(names)} {verb(names, 'starts', 'start')} far too large: "
            f"{key[1]} multiplies its input by {gains[key]:.0f}.",
            f"Keep torch's default, or draw with a standard deviation near {row.rms / gains[key]:.2g}, "
            "one over the root of the number of inputs.",
            model=key[0],
            module=row.tensor.module,
            parameters=names,
        )


def _is_freshly_drawn(row: Row) -> bool:
    """Trained weights may rightly be large, and have heavier tails than any initialiser gives."""
    stats = row.stats
    slack = 0.005 + 1 / math.sqrt(stats.size)
    is_light = max(-stats.min, stats.max) < (math.sqrt(2 * math.log(stats.size)) + 1.5) * stats.rms
    return is_light and any(abs(stats.abs_mean / stats.rms - shape) < slack for shape in _DRAWN_SHAPES)
