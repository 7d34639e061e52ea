"""The diagnosis `eval_overlap`."""

from typing import ClassVar

from traindbg.conditions.diagnoses.data_evidence import EvaluatedRows
from traindbg.conditions.diagnoses.diagnosis import Diagnosis
from traindbg.conditions.diagnoses.evidence import Evaluation
from traindbg.conditions.diagnoses.step import Step
from traindbg.conditions.kind import Question

_FEWEST_ROWS = 5
_FEWEST_VALUES, _MANY_VALUES = 6, 16  # Different ones in a row, where they are not continuous.
_MAX_KEPT = 64


class EvalOverlap(Diagnosis):
    """Part of the evaluation data was trained on.

    Proves: `share_ge` of an evaluation's rows are exact copies of trained ones, and others are new. Or, at the job's
    end, every evaluation lay within a part of the training set. It is a remark if a loader of the whole training set
    was scored again and again, and nothing else was. Scoring all the data is excused, as are rows that may be equal by
    chance.

    Can miss: Copies that augmentation changes. Graphs.
    """

    kind = "eval_overlap"
    question = Question.TOO_GOOD
    parameters: ClassVar = {"share_ge": 0.05}
    needs = wakes_for = (EvaluatedRows,)
    uses = (Evaluation,)
    not_applicable = "No model was seen to be both trained and evaluated."

    def start(self) -> None:
        self._has_clean_set = False
        self._whole: tuple[int, EvaluatedRows] | None = None  # The training set, scored a second time.
        self._contents: set[int] = set()  # The hashes of evaluations that held trained rows.
        self._inside: tuple[int, EvaluatedRows] | None = None  # A small set that lies wholly within training's.

    def observe(self, step: Step) -> None:
        scored = {fact.model for fact in step.evidence(Evaluation)}
        for fact in step.evidence(EvaluatedRows):
            if not (fact.is_in_eval_mode or fact.is_loaded or fact.model in scored):
                continue
            share = fact.trained / max(fact.value or 0, 1)
            if fact.trained < _FEWEST_ROWS or share < self.settings["share_ge"] * fact.coverage:
                self._has_clean_set = True
                self.has_evidence(step)
            elif _may_be_chance(fact):
                self.cannot_judge("Its rows have so few values that they may be equal by chance.", "not_applicable")
            else:
                self.has_evidence(step)
                self._judge(step.number, fact, share, is_scored=fact.model in scored)

    def _judge(self, step: int, fact: EvaluatedRows, share: float, *, is_scored: bool) -> None:
        """A job may score its training set on purpose, or predict on all its data, or on a replay buffer."""
        is_first, is_repeat = not self._contents, fact.content in self._contents
        if len(self._contents) < _MAX_KEPT:
            self._contents.add(fact.content)
        if fact.is_training_set and is_scored and not is_first and fact.is_in_eval_mode:
            self._whole = self._whole or (step, fact)
        if fact.is_training_set or fact.share_of_training > 0.6:
            return
        is_fixed_set = fact.is_loaded or is_repeat
        error = 3 * (fact.coverage * (1 - fact.coverage) / max(fact.value or 0, 1)) ** 0.5
        if share < 0.85 * fact.coverage - error and (fact.is_loaded or 2 * fact.batches_mixed > fact.batches_hit):
            if is_fixed_set or not fact.is_routine:
                self._report(step, fact, "Split first, and only then oversample, augment or cut windows.")
        elif is_fixed_set and is_scored and self._inside is None:
            self._inside = step, fact

    def finish(self, last: Step) -> None:
        if (seen := self._inside or self._whole) is not None and not self._has_clean_set:
            advice = "No evaluation was seen on held-out data. If this is meant to be one, take it out of training."
            self._report(*seen, advice, "warning" if self._inside else "info")

    def _report(self, step: int, fact: EvaluatedRows, advice: str, severity: str = "warning") -> None:
        self.report(
            step,
            f"{'At least ' * (fact.coverage < 0.99)}{fact.trained:,} of {fact.value:,.0f} evaluation samples "
            "are exact copies of samples that were trained on.",
            advice,
            severity=severity,
            phase="input",
            model=fact.model,
            source=fact.source,
            samples=fact.samples,
        )


def _may_be_chance(fact: EvaluatedRows) -> bool:
    """Where chance makes rows equal, it also does so within the evaluation."""
    if fact.is_continuous:
        return False
    if fact.variety >= _MANY_VALUES and not fact.twins:
        return False
    return fact.variety < _FEWEST_VALUES or fact.twins_by_chance < 5 or fact.twins > fact.twins_by_chance / 4
