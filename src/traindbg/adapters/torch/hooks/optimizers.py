"""Hooks into optimizers, `GradScaler` and clipping, and tells the clock of each update."""

import sys
from collections.abc import Callable, Iterator
from threading import get_ident
from types import FrameType
from typing import Any

from torch.amp import GradScaler
from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from traindbg.adapters.torch import internals
from traindbg.adapters.torch.hooks import deepspeed
from traindbg.adapters.torch.job import TorchJob, Update
from traindbg.core.patching import relay_at
from traindbg.core.records import Gap
from traindbg.runtime.instances import instances_of
from traindbg.runtime.job_events import GATE

STEPS = "the count of steps"
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Optimizers:
    """Follows the running update. Its global hooks stay registered until the job closes."""

    def __init__(self, job: TorchJob) -> None:
        self._job, self._scope, self._events = job, job.scope, job.torch_events
        self._update: Update | None = None
        self._mode_depth: int | None = None  # Where the mode lay before the running update.
        self._scaler: GradScaler | None = None  # The one whose `step` is running.
        self._updates_begun = 0
        self._was_compiled_away = False
        scope, before = job.scope, job.guard.protect(STEPS, self._before_step)
        self._after = job.guard.protect(STEPS, self._after_step)

        def pre_hook(optimizer: Optimizer, args: Any, kwargs: Any) -> Arguments | None:
            if is_dynamo_compiling():
                # torch's optimizers break the graph here themselves. Doing so a moment earlier lets the hooks run.
                if scope.may_break_graph:
                    internals.break_graph()
                self._was_compiled_away = True
                return None
            # A device's autograd thread runs the hooks through which a job steps within its backward pass.
            if not ((scope.in_backward and scope.thread is not None) or scope.claim()):
                return None
            return before(optimizer, args, kwargs, sys._getframe(1))

        def post_hook(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
            if not is_dynamo_compiling() and self._update is not None and self._update.frame is sys._getframe(1):
                self._after(self._update)

        for hook in (pre_hook, post_hook):
            internals.never_compiled(hook, nor_its_callees=True)
        job.cleanup.enter_context(register_optimizer_step_pre_hook(pre_hook))
        self._post_hook = job.cleanup.enter_context(register_optimizer_step_post_hook(post_hook))
        job.cleanup.callback(self._end_update)
        job.events.job_ended.subscribe(STEPS, self._tell_if_compiled_away)
        for optimizer in instances_of(Optimizer):
            job.clock.optimizer_exists(optimizer)

    def wrap_init(self, original: Callable[..., Any]) -> Callable[..., Any]:
        note = self._job.guard.protect(STEPS, self._job.clock.optimizer_exists)

        def __init__(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            if not (is_dynamo_compiling() or self._scope.closed):
                if self._scope.claim(settles=False):
                    note(optimizer)
                self._events.optimizer_made.emit(optimizer)

        return internals.never_compiled(__init__, nor_its_callees=False)

    def wrap_zero_grad(self, original: Callable[..., Any]) -> Callable[..., Any]:
        scope, clear = self._scope, self._scope.unwatched(original)

        def zero_grad(*args: Any, **kwargs: Any) -> Any:
            if not is_dynamo_compiling() and scope.is_ours():
                self._events.before_zero_grad.emit()
            return clear(*args, **kwargs)

        return internals.never_compiled(zero_grad, nor_its_callees=False)

    def wrap_clip(self, original: Callable[..., Any]) -> Callable[..., Any]:
        scope = self._scope

        def clip_gradients(parameters: Any, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or not scope.is_ours():
                return original(parameters, *args, **kwargs)
            if isinstance(parameters, Iterator):
                parameters = list(parameters) or parameters  # torch warns of a generator that is empty.
            depth, caller = scope.leave_mode(), sys._getframe(1).f_back or sys._getframe(1)
            try:
                relay = relay_at(caller)  # Twice, because its warnings skip the frame of its decorator.
                norm = relay(relay, (original, (parameters, *args), kwargs), {})
            finally:
                scope.resume_mode(depth)
            limit = args[0] if args else kwargs.get("max_norm", kwargs.get("clip_value"))
            self._events.gradients_clipped.emit(original.__name__.rstrip("_"), parameters, limit, norm, caller)
            return norm

        return internals.never_compiled(clip_gradients, nor_its_callees=False)

    def wrap_unscale(self, original: Callable[..., Any]) -> Callable[..., Any]:
        unscale = self._scope.unwatched(original)

        def unscale_(scaler: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            if not is_dynamo_compiling() and self._scope.is_ours():
                self._events.before_unscale.emit(optimizer)
            return unscale(scaler, optimizer, *args, **kwargs)

        return internals.never_compiled(unscale_, nor_its_callees=False)

    def wrap_scaler_step(self, original: Callable[..., Any]) -> Callable[..., Any]:
        scope, skipped = self._scope, self._job.guard.protect(STEPS, self._skipped_by_scaler)

        def step(scaler: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or not scaler.is_enabled() or not scope.is_ours():
                return original(scaler, optimizer, *args, **kwargs)
            depth, begun, self._scaler = scope.leave_mode(), self._updates_begun, scaler
            self._events.before_unscale.emit(optimizer)
            try:
                result = original(scaler, optimizer, *args, **kwargs)
                if self._updates_begun == begun and isinstance(optimizer, Optimizer):
                    skipped(Update(optimizer, sys._getframe(1), scaler, is_skipped=True))
                return result
            finally:
                self._scaler = None
                scope.resume_mode(depth)

        return internals.never_compiled(step, nor_its_callees=False)

    def wrap_engine(self, original: Callable[..., Any]) -> Callable[..., Any]:
        before = self._job.guard.protect(STEPS, self._before_engine_step)

        def take_model_step(engine: Any, *args: Any, **kwargs: Any) -> Any:
            update = before(engine, sys._getframe()) if self._scope.claim() else None
            result = original(engine, *args, **kwargs)
            if update is not None:
                self._after(update)
            return result

        return internals.never_compiled(take_model_step, nor_its_callees=False)

    def _before_engine_step(self, engine: Any, frame: FrameType) -> Update | None:
        with internals.hidden():
            planned = deepspeed.update_of(engine)
        if planned is None:
            return None
        self._job.clock.forget_optimizer(engine.optimizer)
        self._events.update_ready.emit(update := self._begin(Update(engine.basic_optimizer, frame, engine=planned)))
        return update

    def _skipped_by_scaler(self, update: Update) -> None:
        self._job.clock.optimizer_begins(update.optimizer)
        self._events.update_ready.emit(update)
        self._job.clock.optimizer_ended(update.optimizer)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any, frame: FrameType) -> Arguments | None:
        if (running := self._update) is not None:
            if _is_called_by(frame, running.frame):
                return None  # A wrapper's inner optimizer, or `super().step()`.
            if self._scope.in_backward and running.thread != get_ident():
                return None  # Another device's thread is stepping.
        if not self._job.clock.has_stepped and internals.only_makes_state(frame):
            return None
        update, ready = self._begin(Update(optimizer, frame, self._scaler)), self._events.update_ready
        internals.run_post_hook_last(self._post_hook)
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": self._watched(update, kwargs["closure"])}
        if len(args) > 1 and callable(args[1]) and not isinstance(args[1], Module):  # Some steps take the model.
            return (args[0], self._watched(update, args[1]), *args[2:]), kwargs
        if internals.has_other_pre_hooks(optimizer):  # They may run after this one, and mend the gradients.
            update.undo.append(optimizer.register_step_pre_hook(lambda *_: ready.emit(update)).remove)
        else:
            ready.emit(update)
        return None

    def _begin(self, update: Update) -> Update:
        self._job.incidents.refuse_if_halted()
        if (
            self._end_update() is None or self._mode_depth is None
        ):  # Otherwise the last one raised, and left the mode off.
            self._mode_depth = self._scope.leave_mode()
        self._update, self._updates_begun = update, self._updates_begun + 1
        self._job.clock.optimizer_begins(update.optimizer)
        return update

    def _after_step(self, update: Update) -> None:
        self._end_update()
        depth = self._mode_depth
        self._events.update_applied.emit(update)
        self._job.clock.optimizer_ended(update.optimizer)
        self._scope.resume_mode(depth)

    def _end_update(self) -> Update | None:
        update, self._update = self._update, None
        while update is not None and update.undo:
            update.undo.pop()()
        return update

    def _watched(self, update: Update, closure: Callable[..., Any]) -> Callable[..., Any]:
        scope, depth, update.has_closure = self._scope, self._mode_depth, True

        def watched(*args: Any, **kwargs: Any) -> Any:
            scope.resume_mode(depth)
            try:
                loss = closure(*args, **kwargs)
            finally:
                scope.leave_mode()
            self._events.update_ready.emit(update)
            return loss

        if type(attributes := getattr(closure, "__dict__", None)) is dict:  # An optimizer may read or set them.
            watched.__dict__ = attributes
        return internals.never_compiled(watched, nor_its_callees=False)

    def _tell_if_compiled_away(self, _: object) -> None:
        if self._was_compiled_away:
            reason = "An optimizer's step was compiled into one graph, where nothing can be checked"
            self._job.recorder.add_gap(Gap(GATE, 0, reason))


def _is_called_by(frame: FrameType | None, caller: FrameType) -> bool:
    while frame is not None and frame is not caller:
        frame = frame.f_back
    return frame is caller
