"""What is wrong from the first step: the initial weights, and the scale of the inputs."""

from __future__ import annotations

import math

from traindbg.conditions.diagnoses import facts
from traindbg.conditions.diagnoses.diagnosis import Diagnosis, some, verb
from traindbg.conditions.diagnoses.step import Key, Row, Step

# The mean of |x| over its root mean square, for a normal, a uniform and a constant draw.
_DRAWN_SHAPES = (math.sqrt(2 / math.pi), math.sqrt(3) / 2, 1.0)
_LARGE_OUTPUT = 4.0
_TINY_INPUT = 5e-3
_OUTLYING_FEATURE = 30.0  # Times the median feature.


class BadInitialization(Diagnosis):
    kind = "bad_initialization"

    def start(self) -> None:
        self._identical_since: dict[Key, int] = {}
        self._seen: set[Key] = set()

    def observe(self, step: Step) -> None:
        self._look_for_large_weights(step)
        identical = {(fact.model, fact.name or ""): fact for fact in step.facts.get(facts.IDENTICAL_UNITS, ())}
        # Zero matrices, as LoRA's, are identical only until their first update.
        is_learning = any(values[0] for name, values in step.scalars.items() if name.startswith("learning_rate"))
        gradients = step.rows("weight_grad") if is_learning and not any(step.scalars.get("skipped", ())) else {}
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
        fresh = {key: row for key, row in step.rows("weight").items() if key not in self._seen}
        self._seen.update(fresh)
        outputs, gains = step.rows("output"), {}
        for key, row in fresh.items():
            output = outputs.get((key[0], f"{row.tensor.module}:output"))
            layer = self.history.classes.get((key[0], row.tensor.module or ""), "")
            if len(row.shape) > 1 and layer.startswith(("Linear", "Conv")) and output and self.history.is_trained(key):
                gain = row.stats.rms * math.sqrt(math.prod(row.shape[1:]))
                if gain > self.settings["gain_gt"] and output.stats.rms > _LARGE_OUTPUT and _is_freshly_drawn(row):
                    gains[key] = gain
        if not gains:
            return
        key = max(gains, key=gains.__getitem__)
        # Where normalisation keeps the last layer's output small, large weights do no harm.
        last = [row for row in outputs.values() if row.tensor.model == key[0] and len(row.shape) > 1]
        if not any(row.stats.rms > _LARGE_OUTPUT for row in last[-3:]):
            return
        names, row = [name for _, name in gains], fresh[key]
        self.report(
            step.number,
            f"{some(names)} {verb(names, 'starts', 'start')} far too large: "
            f"{key[1]} multiplies its input by {gains[key]:.0f}.",
            f"Keep torch's default, or draw with a standard deviation near {row.stats.rms / gains[key]:.2g}, "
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


class InputScale(Diagnosis):
    kind = "input_scale"

    def start(self) -> None:
        self._since: dict[Key, int] = {}

    def observe(self, step: Step) -> None:
        for fact in step.facts.get(facts.INPUT_SCALE, ()):
            layer, details = (fact.model, fact.name or ""), facts.details_of(fact)
            problem = self._problem(step, layer, fact.value or 0.0, details)
            if problem is None:
                self._since.pop(layer, None)
            elif step.number - self._since.setdefault(layer, step.number) >= self.settings["steps"]:
                self.report(
                    self._since[layer],
                    f"{problem}, and nothing normalises {'it' if problem.startswith('Feature') else 'them'}.",
                    "Standardise each feature by the training set's mean and deviation. Divide 8-bit pixels by 255.",
                    phase="input",
                    model=fact.model,
                    module=fact.name,
                    source=details.get("source"),
                )

    def _problem(self, step: Step, layer: Key, rms: float, details: dict[str, float]) -> str | None:
        limit, name = self.settings["rms_gt"], layer[1] or layer[0]
        if details["feature_rms"] > max(limit, _OUTLYING_FEATURE * details["median_rms"]) and details["median_rms"]:
            return (
                f"Feature {details['feature']} of the input to {name} is about {details['feature_rms']:.3g}, "
                f"where most are about {details['median_rms']:.2g}"
            )
        modules = [(row.tensor.model, row.tensor.module) for row in step.rows("output").values()]
        following = modules[modules.index(layer) + 1 :][:1] if layer in modules else []
        if any(self.history.is_norm(*module) for module in following):
            return None
        if rms > limit or 0 < details["largest"] < _TINY_INPUT:
            return f"The inputs to {name} {'reach' if rms > limit else 'only reach'} {details['largest']:.3g}"
        return None
