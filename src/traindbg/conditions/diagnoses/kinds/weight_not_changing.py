"""The diagnosis `weight_not_changing`."""

from typing import ClassVar

from traindbg.conditions.diagnoses.data_evidence import Fit
from traindbg.conditions.diagnoses.diagnosis import NO_PROGRESS, some, verb
from traindbg.conditions.diagnoses.evidence import OptimizerStarted, ParameterState
from traindbg.conditions.diagnoses.state_evidence import RoundedUpdate
from traindbg.conditions.diagnoses.step import Step
from traindbg.conditions.diagnoses.step_rows import Key
from traindbg.conditions.diagnoses.stuck_parameters import StuckParameters

_NEGLIGIBLE_GRADIENT = 1e-4  # Of the model's largest, as that of a bias which a norm layer cancels.


class WeightNotChanging(StuckParameters):
    """A parameter has gradients and is stepped, but does not move.

    Proves: A stepped parameter with a gradient that is not negligible has not moved since it got its dtype. Or, at the
    full learning rate, one of torch's optimizers leaves `share_ge` of the elements of 16-bit weights as they were.
    Where the parameter may yet come into use, it waits 2,000 steps or until the job ends.

    Can miss: A float32 weight that moved and then stopped. One that noise moves while its updates are undone.
    """

    kind = "weight_not_changing"
    parameters: ClassVar = {"steps": 32, "share_ge": 0.8}
    explains = NO_PROGRESS
    needs = (ParameterState,)
    uses = (RoundedUpdate, Fit)
    wakes_for = (RoundedUpdate,)

    def start(self) -> None:
        super().start()
        self._rounded_since: int | None = None
        self._peak_rate = 0.0

    def observe(self, step: Step) -> None:
        if step.has(OptimizerStarted):
            self._peak_rate = 0.0
        for fact in step.evidence(RoundedUpdate)[:1]:
            self._look_for_rounding(step, fact)
        if not step.is_inspected:
            return
        self._largest: dict[str | None, float] = {}
        for (model, _), row in step.rows("weight_grad").items():
            self._largest[model] = max(self._largest.get(model, 0.0), row.rms)
        super().observe(step)

    def _look_for_rounding(self, step: Step, fact: RoundedUpdate) -> None:
        """Updates are meant to be small in a warm-up, at the end of a decay, and once the job has converged."""
        is_at_full_rate = self._peak_rate / 2 <= fact.rate <= self._peak_rate
        self._peak_rate = max(self._peak_rate, fact.rate)
        if not is_at_full_rate or (fact.value or 0) < self.settings["share_ge"] or self.history.has_learnt(fully=True):
            self._rounded_since = None
            return
        self._rounded_since = since = step.number if self._rounded_since is None else self._rounded_since
        if step.number - since >= self.settings["steps"]:
            self.report(
                since,
                f"An update leaves {fact.value:.0%} of the weights' elements as they were: "
                f"at rate {fact.rate:.2g} it is rounded away in {fact.dtype}.",
                "Keep weights in float32, and use autocast.",
                phase="optimizer",
                model=fact.model,
                parameters=fact.parameters,
                source=fact.source,
            )

    def is_suspect(self, step: Step, key: Key, state: ParameterState) -> bool:
        gradient = step.rows("weight_grad").get(key)
        if gradient is None or not gradient.rms > _NEGLIGIBLE_GRADIENT * self._largest[key[0]]:
            return False
        return bool(state.stepped) and not step.is_skipped

    def _rate(self, step: Step, key: Key) -> float:
        return step.scalars.get(self.history.parameters[key].rate or "", [0.0])[0]

    def is_certain(self, step: Step, keys: list[Key]) -> bool:
        """Not while the rate is zero or still rising, as in a warm-up."""
        rates = [(self._suspects[key].rate, self._rate(step, key)) for key in keys]
        for key, (_, rate) in zip(keys, rates, strict=True):
            self._suspects[key].rate = rate
        return any(0 < rate <= earlier for earlier, rate in rates)

    def report_stuck(self, step: Step, keys: list[Key]) -> None:
        names, rate = [name for _, name in keys], self._rate(step, keys[0])
        dtype, row = self.history.parameters[keys[0]].dtype, self._suspects[keys[0]].row
        if dtype in ("bfloat16", "float16") and rate:
            advice = (
                f"An update at rate {rate:.2g} is rounded away in a {dtype} weight of about {row.rms:.2g}. "
                "Keep weights in float32, and use autocast."
            )
        else:
            advice = f"The learning rate is {rate:.2g}. Check it, and whether something restores the weights."
        steps = self._suspects[keys[0]].until - self._suspects[keys[0]].since
        has = verb(names, "has", "have")
        message = f"{some(names)} {has} gradients and {has} not moved in {steps} steps."
        self.report_on(keys, message, advice, phase="optimizer", trend=[names[0]])
