"""What the diagnoses of parameters that should learn, and do not, have in common."""

from dataclasses import dataclass
from typing import Any

from traindbg.conditions.diagnoses.diagnosis import PATIENCE_STEPS, Diagnosis, common_module
from traindbg.conditions.diagnoses.evidence import ParameterState
from traindbg.conditions.diagnoses.step import Step
from traindbg.conditions.diagnoses.step_rows import Key, Row

_UNKNOWN = ParameterState()


@dataclass
class _Stillness:
    since: int
    row: Row
    until: int = 0  # Its model may have been discarded since.
    rate: float = 0.0


class StuckParameters(Diagnosis):
    """Follows the parameters that meet a suspicion and do not move, while it holds without a break."""

    not_applicable = "No optimizer was seen to update a model."

    def start(self) -> None:
        self._suspects: dict[Key, _Stillness] = {}
        self._cleared: dict[Key, object] = {}  # Each with the circumstances in which it moved.
        self._latest: Step | None = None

    def is_suspect(self, step: Step, key: Key, state: ParameterState) -> bool:
        raise NotImplementedError

    def is_certain(self, step: Step, keys: list[Key]) -> bool:
        raise NotImplementedError

    def report_stuck(self, step: Step, keys: list[Key]) -> None:
        raise NotImplementedError

    def observe(self, step: Step) -> None:
        self._latest = step
        weights = step.rows("weight")
        if self.history.parameters and weights:
            self.has_evidence(step)
        for key in weights:
            state = self.history.parameters.get(key) or _UNKNOWN
            circumstances = state.dtype, state.stepped, state.stopped_at
            if self._cleared.get(key) == circumstances:
                continue
            known = self._suspects.get(key)
            if known is not None and known.row.stats != weights[key].stats:
                self._cleared[key] = circumstances
                del self._suspects[key]
            elif self.is_suspect(step, key, state):
                self._suspects.setdefault(key, _Stillness(step.number, weights[key])).until = step.number
            else:
                self._suspects.pop(key, None)
        keys = self._still_for(self.settings["steps"])
        if keys and (self.is_certain(step, keys) or self._still_for(PATIENCE_STEPS)):
            self.report_stuck(step, keys)

    def finish(self, last: Step) -> None:
        if self._latest is not None and (keys := self._still_for(self.settings["steps"])):
            self.report_stuck(self._latest, keys)

    def _still_for(self, steps: float) -> list[Key]:
        return [
            key for key, each in self._suspects.items() if each.until - each.since >= steps and self.is_news(each.since)
        ]

    def report_on(self, keys: list[Key], message: str, advice: str, **details: Any) -> None:
        model = keys[0][0]
        rows = [self._suspects[key].row for key in keys if key[0] == model]
        self.report(
            min(self._suspects[key].since for key in keys),
            message,
            advice,
            model=model,
            module=common_module([row.tensor.module for row in rows]) or rows[0].tensor.module,
            parameters=[name for _, name in keys],
            **details,
        )
