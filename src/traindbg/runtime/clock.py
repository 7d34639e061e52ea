"""Decides where one step ends and the next begins, and which steps are recorded and inspected."""

import weakref
from typing import Any, Literal, NamedTuple

from traindbg.conditions.diagnoses.evidence import OptimizerStarted, TrialBegan, TrialMayBegin
from traindbg.core.records import TensorName
from traindbg.runtime.job_events import JobEvents
from traindbg.runtime.recorder import Recorder
from traindbg.runtime.step_buffer import StepBuffer

IDLE_STEPS = 8  # An optimizer that has not stepped for this many steps is no longer waited for.
NO_OPTIMIZER = "the job updates its weights without an optimizer"

Optimizer = Any  # Of the job's framework.


def inspection_gap(step: int) -> int:
    return 1 if step < 8 else 4 if step < 64 else 16 if step < 256 else 64


class Sampling(NamedTuple):
    """The steps that have statistics on a budget. A period is a power of two, so any two runs share steps."""

    period: int = 0  # With 0, those that are due for an inspection.
    dense_until: int = 8

    def includes(self, step: int) -> bool:
        """The powers of two are always among them, so that a fault that begins late in a short job is still seen."""
        return step < self.dense_until or step % (self.period or inspection_gap(step)) == 0 or step.bit_count() == 1


def rate_name(suffix: str, group: int) -> str:
    """The scalar that holds the learning rate of an optimizer's parameter group."""
    return f"learning_rate{suffix}" + (f".{group}" if group else "")


class Clock:
    """Counts steps by optimizers; with none, by backward passes; with neither, by model calls."""

    def __init__(self, buffer: StepBuffer, recorder: Recorder, events: JobEvents, record_every: int) -> None:
        self.step = 0
        self.trial = self.first_step = 0  # Of the present trial. Most jobs have just one.
        self.driver: Literal["calls", "backward", "optimizers"] = "calls"
        self.has_stepped = False  # Whether any optimizer has.
        self.is_inspected = True  # Whether the probes look closely at this step.
        self.inspections = self.recordings = 0  # The counts of such steps.
        self.trial_inspections = 0
        self.sampling: Sampling | None = None  # With no budget, None.
        self.ignores_sampling = False  # For a watch that has to see every step.
        self._next_inspection = 1
        self._buffer, self._recorder, self._events, self._record_every = buffer, recorder, events, record_every
        self._last_used: weakref.WeakKeyDictionary[Optimizer, int | None] = weakref.WeakKeyDictionary()
        self._suffixes: weakref.WeakKeyDictionary[Optimizer, str] = weakref.WeakKeyDictionary()
        self._made_in: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._stepped: set[int] = set()
        self._weighed: set[TensorName] = set()

    @property
    def trial_step(self) -> int:
        """The step, counted from the trial's first."""
        return self.step - self.first_step

    @property
    def is_mid_update(self) -> bool:
        """Whether one of the step's optimizers has stepped, and another is awaited."""
        return bool(self._stepped)

    @property
    def optimizers(self) -> list[Optimizer]:
        return list(self._last_used)

    def suffix_of(self, optimizer: Optimizer) -> str:
        """For the names of a stepping optimizer's scalars: nothing for the first, then `#2`."""
        if optimizer not in self._suffixes:
            taken = set(self._suffixes.values())
            suffixes = ("" if number == 1 else f"#{number}" for number in range(1, len(taken) + 2))
            self._suffixes[optimizer] = next(suffix for suffix in suffixes if suffix not in taken)
            self._buffer.add_evidence(OptimizerStarted(text=type(optimizer).__name__))
        return self._suffixes[optimizer]

    def optimizers_with_suffixes(self) -> list[tuple[Optimizer, str | None]]:
        """A suffix is None until its optimizer has stepped. Those that have stepped are listed last."""
        return [*((each, None) for each in self._last_used if each not in self._suffixes), *self._suffixes.items()]

    def has_used(self, optimizer: Optimizer) -> bool:
        return self._last_used.get(optimizer) is not None

    def is_sampled(self, step: int) -> bool:
        return step % self._record_every == 0 and (
            not self.sampling or self.sampling.includes(step // self._record_every)
        )

    def optimizer_exists(self, optimizer: Optimizer) -> None:
        self._last_used.setdefault(optimizer, None)
        self._start_training("optimizers")
        self._made_in.setdefault(optimizer, self.step)

    def forget_optimizer(self, optimizer: Optimizer) -> None:
        """For one that only wraps another."""
        self._last_used.pop(optimizer, None)

    def optimizer_begins(self, optimizer: Optimizer) -> None:
        self._start_training("optimizers")
        if id(optimizer) in self._stepped:
            # The optimizers that were waited for did not come, so the step ended with the last one that did.
            self._buffer.end_step_at_mark(self.step)
            self._next_step()

    def optimizer_ended(self, optimizer: Optimizer) -> None:
        self._stepped.add(id(optimizer))
        self._last_used[optimizer] = self.step
        self.has_stepped = True
        for other, last_used in self._last_used.items() if len(self._last_used) > 1 else ():
            in_use = self.step == self.first_step if last_used is None else self.step - last_used <= IDLE_STEPS
            if in_use and id(other) not in self._stepped and not self._replaces(optimizer, other):
                self._events.step_may_end.emit()
                self._buffer.mark()
                return
        self.end_step()

    def backward_begins(self) -> None:
        if self.driver == "calls":
            self._start_training("backward")

    def updated_by_hand(self) -> None:
        """The job has an optimizer, but changes the weights without it."""
        self.driver = "backward"

    def trial_may_begin(self) -> None:
        """Settles what is known so far, and inspects this step, as a job's first is."""
        if self._stepped:
            self._buffer.end_step_at_mark(self.step)
            self._next_step()
        self._events.trial_may_end.emit()
        self._buffer.flush(self.step, ends_step=False)
        self._buffer.add_evidence(TrialMayBegin())
        if not self.is_inspected and self.is_sampled(self.step):
            self.is_inspected, self.inspections = True, self.inspections + 1
            self._events.inspection_changed.emit()
        self._events.trial_may_begin.emit()

    def begin_trial(self) -> None:
        """The earlier optimizers are no longer waited for, and give up their scalars' names."""
        self.trial, self.first_step, self.trial_inspections = self.trial + 1, self.step, 0
        self._next_inspection = self.step + 1
        for optimizer in list(self._suffixes):
            self.forget_optimizer(optimizer)
        self._suffixes.clear()
        self._buffer.add_evidence(TrialBegan(value=self.trial))
        self._events.trial_began.emit(self.step)

    def end_step(self) -> None:
        self._events.step_may_end.emit()
        self._buffer.flush(self.step, ends_step=True)
        self._next_step()
        self._events.step_ended.emit()

    def model_returned(self, *, counts: bool) -> None:
        if self.driver == "calls" and counts:
            self._events.before_update.emit(NO_OPTIMIZER)
            # The step's other state stays: a backward pass may yet show that this call was the start of training.
            self._weighed.update(name for name in self._buffer.calls if name.role == "weight")
            self._buffer.is_recording = self.step % self._record_every == 0
            self._buffer.flush(self.step, ends_step=True)
            self._buffer.is_recording = True
            self.step += 1
        else:
            self._buffer.flush_if_overdue(self.step)

    def finish(self) -> None:
        if self._stepped:
            self._buffer.end_step_at_mark(self.step)
            self.step += 1
        self._buffer.is_recording = True  # What there is of a step that was cut short is worth having.
        self._buffer.flush(self.step, ends_step=False, wait=True)

    def _replaces(self, optimizer: Optimizer, other: Optimizer) -> bool:
        """In a job that makes one for each step, the count must not hang on when the last is collected."""
        made_in = self._made_in.get(other, 0)
        return 0 < made_in < self._made_in.get(optimizer, 0) and self._last_used[other] == made_in

    def _next_step(self) -> None:
        self._stepped.clear()
        self.step = step = self.step + 1
        is_sampled = self.is_sampled(step)
        self._buffer.is_recording = is_sampled or (self.ignores_sampling and step % self._record_every == 0)
        self.recordings += self._buffer.is_recording
        # An inspection that falls on a step without rows waits for the next that has them.
        was_inspected, self.is_inspected = self.is_inspected, is_sampled and step >= self._next_inspection
        if self.is_inspected:
            self.inspections += 1
            self.trial_inspections += 1
            self._next_inspection = step - self.trial_step % (gap := inspection_gap(self.trial_step)) + gap
        self._events.step_began.emit()
        if was_inspected or self.is_inspected:
            self._events.inspection_changed.emit()

    def _start_training(self, driver: Literal["backward", "optimizers"]) -> None:
        if self.driver == "calls" and self.step:
            self._buffer.flush(self.step, ends_step=False, wait=True)
            self._recorder.fold_into_step_zero()
            self._events.folded.emit()
            # A first backward pass shows that the latest calls were step 0's forward pass, whose weights have rows.
            self._buffer.restart_calls(dict.fromkeys(self._weighed if driver == "backward" else (), 1))
            self.step = 0
        self.driver = driver
