"""The diagnosis `no_gradient`."""

from typing import ClassVar

from traindbg.conditions.diagnoses.diagnosis import NO_PROGRESS, QUIET_STEPS, common_module, some, verb
from traindbg.conditions.diagnoses.evidence import ParameterState
from traindbg.conditions.diagnoses.step import Step
from traindbg.conditions.diagnoses.step_rows import Key
from traindbg.conditions.diagnoses.stuck_parameters import StuckParameters


class NoGradient(StuckParameters):
    """A trainable parameter takes part, and gets no gradient.

    Proves: A stepping optimizer holds a parameter that has never had a gradient, or only zeros. Or it had some, and has
    had none for 500 steps or to the job's end while its layer runs and later ones learn. An expert whose twin was
    chosen is excused. A library model's spare part, such as BERT's pooler, is a remark. Where the parameter may yet
    come into use, it waits 2,000 steps or until the job ends.

    Can miss: A gradient that stops under `zero_grad(set_to_none=False)`.
    """

    kind = "no_gradient"
    parameters: ClassVar = {"steps": 20}
    explains = NO_PROGRESS
    needs = (ParameterState,)

    def start(self) -> None:
        super().start()
        self._had_gradient: set[Key] = set()
        self._loss: float | None = None
        self._is_loss_dead = False
        self._stopped: list[Key] = []  # They had gradients, and the graph is now cut behind them.
        self._came_back: set[Key] = set()
        self._told: list[Key] = []

    def observe(self, step: Step) -> None:
        # Where the loss never changes and nothing has a gradient, the cause lies in the loss and in no parameter.
        self._is_loss_dead = step.norm == 0 and self._loss in (None, step.loss)
        self._loss = step.loss
        super().observe(step)
        states = self.history.parameters
        back = [key for key in self._stopped if states[key].stopped_at is None]
        self._came_back.update(back)
        if any(key in self._told for key in back):
            self._told = []
            self.report_end(f"The gradients had come back by step {step.number}.")
        stopped = [key for key, state in states.items() if state.stopped_at is not None and state.stepped]
        weights, cut = step.rows("weight"), _cut_off(step) if stopped else set()
        reached = {(row.tensor.model, row.tensor.module) for row in step.rows("output_grad").values()} if cut else ()
        self._stopped = [
            key
            for key in stopped
            if key in weights and key not in self._came_back
            if (module := (key[0], weights[key].tensor.module)) in cut and module not in reached
        ]
        self._report_stopped(step, QUIET_STEPS)

    def finish(self, last: Step) -> None:
        super().finish(last)
        if self._latest is not None:
            self._report_stopped(self._latest, 3 * self.settings["steps"])

    def _report_stopped(self, step: Step, patience: float) -> None:
        onsets = {key: self.history.parameters[key].stopped_at or 0 for key in self._stopped}
        if keys := [key for key, onset in onsets.items() if step.number - onset >= patience and self.is_news(onset)]:
            names, weights, self._told = [name for _, name in keys], step.rows("weight"), keys
            modules = [weights[key].tensor.module for key in keys if key[0] == keys[0][0]]
            self.report(
                onsets[keys[0]],
                f"{some(names)} had gradients, and {verb(names, 'gets', 'get')} none from step {onsets[keys[0]]} on, "
                "though later layers do.",
                "Look for a `detach`, `detach_` or `no_grad` that begins then. If it is meant, set "
                "`requires_grad=False`.",
                phase="backward",
                model=keys[0][0],
                module=common_module(modules) or modules[0],
                parameters=names,
            )

    def is_suspect(self, step: Step, key: Key, state: ParameterState) -> bool:
        gradient = step.rows("weight_grad").get(key)
        if gradient is not None and not (state.gradient or gradient.rms != 0):
            gradient = None  # MindSpore gives zeros where the loss does not reach.
        if gradient is not None and (gradient.rms != 0 or len(gradient.shape) < 2):
            self._had_gradient.add(key)
            # A bias may have an exact zero by symmetry, so only its absence counts.
            return False
        if self._is_loss_dead:
            return False
        # An optimizer that never steps is another fault.
        return bool(state.rate and state.stepped) and (gradient is not None or not state.gradient)

    def is_certain(self, step: Step, keys: list[Key]) -> bool:
        """Yes if a module ran, and a later one got gradients: the graph is cut between them."""
        cut = _cut_off(step)
        return any((key[0], self._suspects[key].row.tensor.module) in cut for key in keys)

    def report_stuck(self, step: Step, keys: list[Key]) -> None:
        ran = {(row.tensor.model, row.tensor.module) for row in step.rows("output").values()}
        called = [key for key in keys if (key[0], self._suspects[key].row.tensor.module) in ran]
        is_cut = self.is_certain(step, keys)
        # An expert that was never chosen has a twin in the same `ModuleList` or `ModuleDict` that was.
        chosen = {self._role_in_list(key) for key in self._had_gradient}
        keys = [key for key in keys if self._role_in_list(key) not in chosen or (is_cut and key in called)]
        if not keys:
            return
        names, gradients = [name for _, name in keys], step.rows("weight_grad")
        if keys[0] in gradients and self.history.parameters[keys[0]].gradient:
            what, advice = (
                "a gradient other than zero",
                "An op such as `round`, `sign` or `argmax` has no slope to pass on.",
            )
        elif keys[0] in called:
            what = "a gradient"
            advice = (
                "Look on its way to the loss for `detach`, `.data`, `.item()`, `no_grad` or a dropped result, "
                "and for a `zero_grad` between `backward` and `step`."
            )
        else:
            what, advice = "a gradient", "Nothing calls it. Use it in `forward`, or remove it."
        # A library's model often has parts that a task leaves unused, as BERT's pooler.
        is_spare = not is_cut and all(self.history.parameters[key].library for key in keys)
        message = f"{some(names)} {verb(names, 'is', 'are')} trainable, and never {verb(names, 'gets', 'get')} {what}."
        self.report_on(keys, message, advice, phase="backward", severity="info" if is_spare else "warning")

    def _role_in_list(self, key: Key) -> Key:
        """The name, with `*` for the position in the innermost list of modules."""
        parts = key[1].split(".")
        for end in range(len(parts) - 2, -1, -1):
            if self.history.classes.get((key[0], ".".join(parts[:end]))) in ("ModuleList", "ModuleDict"):
                return key[0], ".".join([*parts[:end], "*", *parts[end + 1 :]])
        return key


def _cut_off(step: Step) -> set[tuple[str | None, str | None]]:
    """The modules that ran before the first that got a gradient."""
    order = [(row.tensor.model, row.tensor.module) for row in step.rows("output").values()]
    learning = {(row.tensor.model, row.tensor.module) for row in step.rows("weight_grad").values() if row.rms}
    return set(order[: next((number for number, module in enumerate(order) if module in learning), 0)])
