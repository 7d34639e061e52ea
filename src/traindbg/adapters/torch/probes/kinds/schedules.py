"""Counts how often each learning-rate scheduler is stepped, beside what it was sized for."""

import math
import sys
import weakref
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from types import FrameType
from typing import Any

from torch import Tensor

from traindbg.adapters.torch.job import Update
from traindbg.adapters.torch.probes.probe import Probe
from traindbg.adapters.torch.taping.calls import BackwardPass
from traindbg.conditions.diagnoses.state_evidence import PlateauCut, Schedule
from traindbg.runtime.frames import Site, place_of, source_of

_MAX_SCHEDULERS, _MAX_METRICS = 64, 128
_LEAST_STEPS_APART = 16  # Between two facts about one that is in use.


def size_of(state: dict[str, Any]) -> tuple[float | None, str, str]:
    """From a scheduler's attributes or its `state_dict`: its size, the argument that gave it, and its shape."""
    functions = state.get("lr_lambdas")
    if type(functions) is list and functions and type(functions[0]) is partial:  # As Transformers and diffusers make.
        state = functions[0].keywords
    if "start_factor" in state and "end_factor" not in state:  # The job's own, which may or may not decay.
        return None, "", ""
    shape = "warm_up" if "start_factor" in state and state["start_factor"] < state["end_factor"] else "decay"
    for setting in ("T_max", "total_steps", "total_iters", "num_training_steps"):
        if type(size := state.get(setting)) in (int, float) and "factor" not in state:
            return size, setting, shape
    given = state.get("milestones") if "gamma" in state else None
    # To go through an iterator would use it up.
    if isinstance(given, Counter | list | tuple | set) and (
        milestones := [each for each in given if type(each) is int]
    ):
        return max(milestones), "milestones", "milestones"
    return None, "", ""


def optimizer_of(scheduler: object) -> object:
    """Accelerate wraps the optimizer that steps."""
    optimizer = vars(scheduler).get("optimizer")
    return getattr(optimizer, "__dict__", {}).get("optimizer", optimizer)


@dataclass
class _Known:
    scheduler: weakref.ref[Any]
    optimizer: int  # Its `id`.
    fact: Schedule
    site: Site | None
    passes_before: int
    is_part: bool = False  # Another scheduler steps it, for a part of the job.
    recorded_at: int = -_LEAST_STEPS_APART


class Schedules(Probe):
    """Costs nothing until the job makes a scheduler."""

    gives = (Schedule,)

    def start(self) -> None:
        self._known: dict[int, _Known] = {}  # By the scheduler's `id`.
        self._passes = 0
        self.on(self.torch_events.scheduler_made, self._made)

    def _made(self, scheduler: object) -> None:
        self._record_due()
        state = vars(scheduler)
        for part in state.get("_schedulers", ()):
            if id(part) in self._known:
                self._known[id(part)].is_part = True
        if len(self._known) >= _MAX_SCHEDULERS:
            return
        size, setting, shape = size_of(state)
        fact = Schedule(None, type(scheduler).__name__, 0.0, size=size, setting=setting, shape=shape)
        site = place_of(sys._getframe()).site
        self._known[id(scheduler)] = _Known(
            weakref.ref(scheduler), id(optimizer_of(scheduler)), fact, site, self._passes
        )
        self.on(self.torch_events.scheduler_stepped, self._stepped)
        self.on(self.torch_events.update_applied, self._updated)
        self.on(self.torch_events.backward_begins, self._backward_begins)
        self.on(self.events.job_ended, self._ended)
        self.on(self.events.trial_may_end, self._ended)

    def _stepped(self, args: tuple[Any, ...], _: object, caller: FrameType) -> None:
        if (known := self._known.get(id(args[0]))) is not None and known.scheduler() is args[0]:
            known.fact.calls += 1
            if type(position := vars(args[0]).get("last_epoch")) in (int, float):
                known.fact.value = position
            if known.fact.calls == 1:
                known.site = place_of(caller).site

    def _backward_begins(self, backward: BackwardPass, _: object) -> None:
        self._passes += backward.accumulates

    def _updated(self, update: Update) -> None:
        for known in self._known.values():
            if known.optimizer == id(update.optimizer):
                known.fact.updates += 1
                known.fact.passes = self._passes - known.passes_before
        if self.job.clock.is_inspected:
            self._record_due()

    def _ended(self, error: BaseException | None = None) -> None:
        self._record_due(is_final=error is None)

    def _record_due(self, *, is_final: bool = False) -> None:
        step = self.job.clock.step
        for key, known in list(self._known.items()):
            is_over = is_final or known.scheduler() is None
            if is_over:
                del self._known[key]
            if known.fact.updates and (is_over or step - known.recorded_at >= _LEAST_STEPS_APART):
                known.recorded_at = step
                self.record(replace(known.fact, is_final=is_over and not known.is_part, source=source_of(known.site)))


class PlateauCuts(Probe):
    """Keeps the metrics that each `ReduceLROnPlateau` is given, until it first cuts the rate."""

    gives = (PlateauCut,)

    def start(self) -> None:
        self._metrics: weakref.WeakKeyDictionary[Any, list[float] | None] = weakref.WeakKeyDictionary()
        self.on(self.torch_events.metric_given, self._given)

    def _given(self, args: tuple[Any, ...], _: object, caller: FrameType) -> None:
        scheduler, state = args[0], vars(args[0])
        if (metrics := self._metrics.setdefault(scheduler, [])) is None:
            return
        # The scheduler has just read it, so this waits for no device.
        metrics.append(float(args[1].detach() if isinstance(args[1], Tensor) else args[1]))
        has_cut = state.get("num_bad_epochs") == 0 and state.get("best") != metrics[-1]
        if has_cut or len(metrics) >= _MAX_METRICS or state.get("last_epoch") != len(metrics):
            self._metrics[scheduler] = None
            if has_cut and state.get("last_epoch") == len(metrics) and all(map(math.isfinite, metrics)):
                self.record(PlateauCut(mode=state["mode"], metrics=metrics, source=source_of(place_of(caller).site)))
