"""The gate: judges gradients before an optimizer applies them, and weights after."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor
from torch.amp import GradScaler
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from traindbg import torch_internals as internals
from traindbg.capture.clock import rate_name
from traindbg.capture.context import GATE, Context
from traindbg.capture.judge import Judge
from traindbg.capture.models import Weight, instances_of
from traindbg.capture.probes.probes import Probes
from traindbg.capture.scaling import SkipStreak
from traindbg.capture.weights import Named, Spoilt
from traindbg.patching import patch
from traindbg.records import Gap
from traindbg.replay.frames import Place, place_of, variable_name

_NOWHERE = Place()  # Finding the user's line is left to the steps that need it.
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class _Update(NamedTuple):
    step: int
    place: Place


@dataclass
class _Known:
    """What is kept about one optimizer."""

    suffix: str  # Of its scalars' names: nothing for the first optimizer, then `#2`.
    streak: SkipStreak = field(default_factory=SkipStreak)
    unchecked: _Update | None = None  # Its latest update, where the weights are on a device.
    strays: dict[int, Named] = field(default_factory=dict)  # Its parameters that no model holds.


@dataclass(slots=True)
class _Stepping:
    optimizer: Optimizer
    frame: FrameType
    mode_depth: int | None
    updated: list[Named] = field(default_factory=list)  # Those with gradients.
    evaluations: int = 0
    late_hook: RemovableHandle | None = None
    withheld: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # Parameters, and their gradients.

    @property
    def place(self) -> Place:
        return place_of(self.frame)

    def withhold_gradients(self) -> None:
        self.updated = []
        for parameter in (each for group in self.optimizer.param_groups for each in group["params"]):
            if parameter.grad is not None:
                self.withheld.append((parameter, parameter.grad))
                parameter.grad = None

    def tidy_up(self) -> None:
        if self.late_hook is not None:
            self.late_hook.remove()
        for parameter, gradient in self.withheld:  # The job may read them, and DDP's are views of its buckets.
            gradient.detach().zero_()
            parameter.grad = gradient


class Optimizers:
    def __init__(self, context: Context, judge: Judge, probes: Probes) -> None:
        self._context, self._judge, self._probes, self._scope = context, judge, probes, context.scope
        self._known: weakref.WeakKeyDictionary[Optimizer, _Known] = weakref.WeakKeyDictionary()
        self._stepping: _Stepping | None = None
        self._steps_begun = 0
        self._dropped_step = -1
        self._was_compiled_away = False
        self._scaler: GradScaler | None = None  # The one whose `step` is running.
        self._gate = context.scope.guarded(GATE, self._judge_gradients)

    def install(self, cleanup: ExitStack) -> None:
        scope = self._scope
        for optimizer in instances_of(Optimizer):
            self._context.clock.optimizer_exists(optimizer)
        before, after = scope.guarded(GATE, self._before_step), scope.guarded(GATE, self._after_step)

        def pre_hook(optimizer: Optimizer, args: Any, kwargs: Any) -> Arguments | None:
            if is_dynamo_compiling():
                # torch's optimizers break the graph here themselves. Doing so a moment earlier lets the hooks run.
                if scope.may_break_graph:
                    internals.break_graph()
                self._was_compiled_away = True
                return None
            if not scope.claim():
                return None
            return before(optimizer, args, kwargs, sys._getframe(1))

        def post_hook(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
            if is_dynamo_compiling() or self._stepping is None or self._stepping.frame is not sys._getframe(1):
                return
            stepping, self._stepping = self._stepping, None
            after(stepping)
            scope.resume_mode(stepping.mode_depth)

        cleanup.callback(
            register_optimizer_step_pre_hook(internals.never_compiled(pre_hook, nor_its_callees=True)).remove
        )
        cleanup.callback(
            register_optimizer_step_post_hook(internals.never_compiled(post_hook, nor_its_callees=True)).remove
        )
        cleanup.callback(self._abandon_step)
        patch(cleanup, Optimizer, "__init__", self._wrap_init)
        patch(cleanup, GradScaler, "step", self._wrap_scaler_step)

    def strays(self) -> dict[str, Tensor]:
        return {weight.name.name: tensor for known in self._known.values() for weight, tensor in known.strays.values()}

    def why_update_stays(self) -> str | None:
        """For a job that is paused before an update: what keeps `drop_update` from working."""
        if self._stepping is None:
            return "the job updates its weights without an optimizer"
        if self._stepping.evaluations > 1:
            return "the optimizer has run its closure before in this step, and has moved the weights"
        return None

    def drop_update(self) -> None:
        """An optimizer leaves a parameter without a gradient alone, and its state too. So does each in this step."""
        assert self._stepping is not None
        self._dropped_step = self._context.clock.step
        self._stepping.withhold_gradients()

    def _wrap_init(self, original: Callable[..., Any]) -> Callable[..., Any]:
        note = self._scope.guarded(GATE, self._context.clock.optimizer_exists)

        def __init__(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            if self._scope.claim(settles=False):
                note(optimizer)

        return __init__

    def _wrap_scaler_step(self, original: Callable[..., Any]) -> Callable[..., Any]:
        scope = self._scope
        skipped = scope.guarded(GATE, self._skipped_by_scaler)

        def step(scaler: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or not scaler.is_enabled() or not scope.is_ours():
                return original(scaler, optimizer, *args, **kwargs)
            depth, begun, self._scaler = scope.leave_mode(), self._steps_begun, scaler
            self._probes.unscaled(optimizer)
            try:
                result = original(scaler, optimizer, *args, **kwargs)
                if self._steps_begun == begun and isinstance(optimizer, Optimizer):
                    skipped(optimizer, sys._getframe(1))
                return result
            finally:
                self._scaler = None
                scope.resume_mode(depth)

        return internals.never_compiled(step, nor_its_callees=False)

    def _skipped_by_scaler(self, optimizer: Optimizer, caller: FrameType) -> None:
        self._context.clock.optimizer_begins(optimizer)
        self._judge_gradients(_Stepping(optimizer, caller, None), skipped=True)
        self._context.clock.optimizer_ended(optimizer)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any, frame: FrameType) -> Arguments | None:
        if self._stepping is not None and _is_called_by(frame, self._stepping.frame):
            return None  # A wrapper's inner optimizer, or `super().step()`.
        self._judge.verdicts.refuse_if_halted()
        depth = self._abandon_step()
        depth = self._scope.leave_mode() if depth is None else depth
        self._stepping = stepping = _Stepping(optimizer, frame, depth)
        self._steps_begun += 1
        self._context.clock.optimizer_begins(optimizer)
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": self._watched(stepping, kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._watched(stepping, args[1]), *args[2:]), kwargs
        if internals.has_own_pre_hooks(optimizer):  # They run after this one, and may mend the gradients.
            stepping.late_hook = optimizer.register_step_pre_hook(lambda *_: self._gate(stepping))
        else:
            self._judge_gradients(stepping)
        return None

    def _abandon_step(self) -> int | None:
        """Tidies up after a step that raised. Returns where the mode lay before it."""
        stepping, self._stepping = self._stepping, None
        if stepping is not None:
            stepping.tidy_up()
        return stepping.mode_depth if stepping else None

    def _watched(self, stepping: _Stepping, closure: Callable[..., Any]) -> Callable[..., Any]:
        scope = self._scope

        def watched(*args: Any, **kwargs: Any) -> Any:
            scope.resume_mode(stepping.mode_depth)
            try:
                loss = closure(*args, **kwargs)
            finally:
                scope.leave_mode()
            self._gate(stepping)
            return loss

        return internals.never_compiled(watched, nor_its_callees=False)

    def _judge_gradients(self, stepping: _Stepping, *, skipped: bool = False) -> None:
        optimizer, context, sheet = stepping.optimizer, self._context, self._context.sheet
        if context.clock.step == self._dropped_step and not skipped:
            stepping.withhold_gradients()
            return
        known = self._know(optimizer)
        named = self._named_parameters(optimizer, known)
        stepping.evaluations += 1
        gradients = [tensor.grad for _, tensor in named]
        stepping.updated = [pair for pair, gradient in zip(named, gradients, strict=True) if gradient is not None]
        worse, spoilt, norm = context.weights.examine(named, gradients, fetch=bool(context.clock.on_before_update))
        self._judge_last_update(worse)
        # A fused optimizer is handed gradients that are still scaled, and skips by itself.
        if (carried := getattr(optimizer, "grad_scale", None)) is not None and (
            scale := sheet.number(carried)
        ) is not None:
            sheet.unscale(norm.start, scale)
        if (found_inf := getattr(optimizer, "found_inf", None)) is not None:
            skipped = (bool(spoilt) or not context.weights.are_late(named)) and bool(found_inf)
        if stepping.evaluations == 1:
            self._record_rates(optimizer, known)
            self._probes.before_update(named)
        scale = None
        if self._scaler is not None and (current := internals.loss_scale(self._scaler)) is not None:
            scale = sheet.number(current)
            sheet.scalars += [
                ("loss_scale", 1.0 if scale is None else scale),
                (f"skipped{known.suffix}", float(skipped)),
            ]
        if skipped:
            known.streak.skipped(self._judge, context.clock.step, scale, spoilt, stepping.place)
            return
        known.streak.reset()
        sheet.scalars.append((f"grad_norm{known.suffix}", norm))
        # A line search may try a point, find it bad and back off.
        is_trial = stepping.evaluations > 1 and optimizer.defaults.get("line_search_fn") is not None
        place = stepping.place if spoilt else _NOWHERE
        self._judge.before_update(spoilt, place, is_trial=is_trial, reevaluated=stepping.evaluations > 1)
        context.clock.before_update()

    def _record_rates(self, optimizer: Optimizer, known: _Known) -> None:
        sheet = self._context.sheet
        for number, group in enumerate(optimizer.param_groups):
            rate = group.get("lr")
            rate = sheet.number(rate) if isinstance(rate, Tensor) else rate
            if rate is not None:
                sheet.scalars.append((rate_name(known.suffix, number), rate))

    def _after_step(self, stepping: _Stepping) -> None:
        context, optimizer = self._context, stepping.optimizer
        stepping.tidy_up()
        updated = stepping.updated
        if self._probes.inspecting:
            self._probes.after_update(updated)
        if context.weights.are_late(updated):
            self._know(optimizer).unchecked = _Update(context.clock.step, stepping.place)
        else:
            worse = context.weights.check(updated)
            self._judge.after_update(optimizer, worse, stepping.place if worse else _NOWHERE, context.clock.step)
        context.clock.optimizer_ended(optimizer)

    def _judge_last_update(self, worse: list[Spoilt], *, ended: bool = False) -> None:
        """On a device, an update's result is seen only with the next gradients."""
        for optimizer, known in list(self._known.items()) if worse else ():
            held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
            own = [each for each in worse if id(each.tensor) in held and (each.stats.nan or each.stats.pos_inf)]
            if own and known.unchecked is not None:
                self._judge.after_update(optimizer, own, known.unchecked.place, known.unchecked.step, ended=ended)

    def finish(self) -> None:
        if self._was_compiled_away:
            reason = "An optimizer's step was compiled into one graph, where nothing can be checked"
            self._context.writer.add_gap(Gap(GATE, 0, reason))
        for optimizer, known in list(self._known.items()):
            if known.unchecked is not None and not self._judge.verdicts.halted:
                self._judge_last_update(
                    self._context.weights.check(self._named_parameters(optimizer, known)), ended=True
                )

    def _know(self, optimizer: Optimizer) -> _Known:
        known = self._known.get(optimizer)
        if known is None:
            known = self._known[optimizer] = _Known(self._context.clock.suffix_of(optimizer))
        return known

    def _named_parameters(self, optimizer: Optimizer, known: _Known) -> list[Named]:
        models, named, unknown = self._context.models, [], []
        for group_number, group in enumerate(optimizer.param_groups):
            for number, parameter in enumerate(group["params"]):
                if (weight := models.weight(parameter)) is not None:
                    named.append((weight, parameter))
                elif id(parameter) in known.strays:
                    named.append(known.strays[id(parameter)])
                elif parameter.grad is not None:
                    unknown.append((f"param_groups{known.suffix}[{group_number}][{number}]", parameter))
        if unknown:
            models.find_owners([parameter for _, parameter in unknown])
        for position, parameter in unknown:
            weight = models.weight(parameter)
            if weight is None:
                weight = Weight.named(None, None, variable_name(parameter, sys._getframe()) or position)
                known.strays[id(parameter)] = (weight, parameter)
            named.append((weight, parameter))
        return named


def _is_called_by(frame: FrameType | None, caller: FrameType) -> bool:
    while frame is not None and frame is not caller:
        frame = frame.f_back
    return frame is caller
