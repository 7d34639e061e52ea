"""The diagnosis `wrong_mode`."""

from typing import ClassVar

from traindbg.conditions.diagnoses.diagnosis import Diagnosis
from traindbg.conditions.diagnoses.evidence import Evaluation, ParameterState, TrainingMode
from traindbg.conditions.diagnoses.step import Step

_ROUTINE_GAP = 100  # In steps. Scoring that comes this soon after a routine is still part of it.


class WrongMode(Diagnosis):
    """Dropout or batch norm is in the wrong one of train and eval mode.

    Proves: A model with dropout or batch norm is trained wholly in eval mode. Or its output in train mode, under
    `no_grad`, is scored on occasional steps. Frozen backbones, frozen batch norm and Monte Carlo dropout are excused. A
    pass that a trainer makes by itself is a remark. An audit also finds dropout that is still on in eval mode, unless
    it is asked for with `training=True`.

    Can miss: Outside an audit, `F.dropout` without `training=`. Dropout that is written by hand. Scoring done in NumPy.
    An evaluation without `no_grad`.
    """

    kind = "wrong_mode"
    parameters: ClassVar = {"steps": 10}
    needs = (TrainingMode, Evaluation, ParameterState)
    wakes_for = (Evaluation,)
    not_applicable = "No model was seen with dropout or batch norm."

    def start(self) -> None:
        self._eval_since: dict[str | None, int] = {}
        self._was_in_train: set[str | None] = set()
        self._scored: dict[str | None, list[tuple[int, Evaluation]]] = {}
        self._routine_until: dict[str | None, int] = {}

    def observe(self, step: Step) -> None:
        if step.has(TrainingMode):
            self.has_evidence(step)
        self._look_at_training(step)
        self._look_at_evaluations(step)

    def finish(self, last: Step) -> None:
        self._look_at_evaluations(last, ended=True)

    def _states(self, model: str | None) -> list[ParameterState]:
        return [state for key, state in self.history.parameters.items() if key[0] == model]

    def _look_at_training(self, step: Step) -> None:
        modes: dict[str | None, list[TrainingMode]] = {}
        for fact in step.evidence(TrainingMode):
            modes.setdefault(fact.model, []).append(fact)
        for model, seen in modes.items():
            states = self._states(model)
            if any(fact.mode != "eval" for fact in seen):
                self._was_in_train.add(model)
                self._eval_since.pop(model, None)
                continue
            # A model that is partly frozen, and in eval mode from the start, is being adapted on purpose.
            learning = [bool(state.stepped) for state in states]
            if not (any(learning) and (model in self._was_in_train or all(learning))):
                continue
            since = self._eval_since.setdefault(model, step.number)
            if step.number - since >= self.settings["steps"]:
                details = seen[0]
                self.report(
                    since,
                    f"{model} is being trained in eval mode, so {details.layers}.",
                    "Call `model.train()` after each evaluation, and after loading a pretrained model.",
                    phase="forward",
                    model=model,
                    module=seen[0].name,
                    source=details.source,
                )

    def _look_at_evaluations(self, step: Step, *, ended: bool = False) -> None:
        for fact in step.evidence(Evaluation):
            scored = self._scored.setdefault(fact.model, [])
            if fact.mode != "train" or (scored and scored[-1][0] == step.number):
                continue
            if step.number < self._routine_until.get(fact.model, 0):
                self._routine_until[fact.model] = step.number + _ROUTINE_GAP
            else:
                scored.append((step.number, fact))
        for model, scored in self._scored.items():
            if not scored:
                continue
            # What is scored on most steps is a part of training, such as a target or a pseudo-label.
            first, span = scored[0][0], step.number - scored[0][0] + 1
            is_occasional = len(scored) == 1 or 3 * len(scored) <= span
            is_trained = any(state.stepped for state in self._states(model))
            if is_occasional and is_trained and (ended or span >= self.settings["steps"]):
                self._report_evaluation(first, scored[0][1])
                scored.clear()
            elif not is_occasional and len(scored) >= self.settings["steps"]:
                self._routine_until[model] = step.number + _ROUTINE_GAP
                scored.clear()

    def _report_evaluation(self, step: int, seen: Evaluation) -> None:
        place = {"phase": "forward", "model": seen.model, "module": seen.name, "source": seen.source}
        if (inside := seen.trainer_source) is None:
            message = f"{seen.model} is evaluated in train mode, so {seen.layers}."
            self.report(
                step, message, "Call `model.eval()` before evaluating: `no_grad` does not change the mode.", **place
            )
            return
        setting = next((part for part in reversed((seen.name or "").split(".")) if "drop" in part.lower()), None)
        self.report(
            step,
            f"The trainer's pass `{inside.function}` runs {seen.model} without gradients in train mode, "
            f"so {seen.layers}.",
            f"If that pass should be free of noise, set `{setting}` to 0." if setting else "",
            severity="info",
            library_source=inside,
            **place,
        )
