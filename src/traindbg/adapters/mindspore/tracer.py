"""Makes a call again, op by op, and follows each non-finite value from where it is made. The job must be over."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any

import mindspore as ms
import numpy as np

from traindbg.adapters.mindspore import internals
from traindbg.adapters.mindspore.framework import Array, Snapshot, is_float, measure, readable, tensors_in
from traindbg.adapters.mindspore.internals import Node
from traindbg.adapters.mindspore.job import Call, MindSporeJob
from traindbg.core.fault_wording import assign_blame
from traindbg.core.records import Stats
from traindbg.runtime.frames import Place, place_of, variables_of
from traindbg.runtime.framework import Tensor
from traindbg.runtime.models import Models, ModuleInfo
from traindbg.runtime.trees import swap_leaves

_COLLECTIVE = re.compile("AllReduce|AllGather|ReduceScatter|AlltoAll|AllToAll|^(Broadcast|Send|Receive|Barrier)$|Comm")


class _Stop(BaseException):
    """Ends a rerun. It is no `Exception`, so the job's own handlers let it through."""


@dataclass(eq=False)
class Op:
    """One op of the forward pass."""

    name: str
    place: Place
    member: ModuleInfo | None
    number: int
    arguments: list[Any] = field(default_factory=list)  # Empty for an op that only autograd told of.
    outputs: list[Tensor] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    parents: list[Event] = field(default_factory=list)


@dataclass(eq=False)
class Event:
    """A non-finite tensor, with the op that made it or that first read it."""

    op: Op
    tensor: Tensor
    stats: Stats
    given: tuple[str, str] | None = None  # What it is and its name, if no op made it.
    is_derivative: bool = False
    parent: Event | None = None
    origin: Event | None = None  # None for a mask, and what only passes one on.

    def trail(self) -> list[Event]:
        """From its origin to itself."""
        trail = [self]
        while trail[-1] is not self.origin and trail[-1].parent is not None:
            trail.append(trail[-1].parent)
        return trail[::-1]


def member_at(models: Models, frames: Iterator[FrameType]) -> ModuleInfo | None:
    """The cell that the first of these frames to run one is in."""
    for frame in frames:
        if frame.f_code.co_name == "construct" and (member := models.member(variables_of(frame).get("self"))):
            return member
    return None


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _span(tensor: Tensor) -> range:
    """The job gets other Python objects than the mode sees, so a tensor is known by its memory."""
    start = internals.address_of(tensor)
    return range(start, start + max(tensor._nbytes, 1))


def _non_finite(tensor: Any) -> Stats | None:
    stats = measure(tensor) if isinstance(tensor, ms.Tensor) and is_float(tensor) else None
    return stats if stats is not None and stats.non_finite else None


class Tracer(ms.MsDispatchMode):  # type: ignore[misc]
    """One rerun. The mode shows forward ops, and hooks on autograd's nodes show the derivatives, which it misses."""

    def __init__(self, job: MindSporeJob, call: Call) -> None:
        self.loss: Event | None = None
        self.derivative: Event | None = None  # The first non-finite gradient that reaches a weight.
        self.reached: Tensor | None = None  # That weight.
        self.has_bad_gradients = False
        self.error: Exception | None = None
        self.running: Op | None = None  # The op that raised it.
        self.obstacle: str | None = None
        self.data: list[Tensor] = []
        self._job, self._call = job, call
        self._ops: list[Op] = []  # They keep their tensors, so no address is used twice.
        self._made: dict[int, Op] = {}  # By their results' addresses. A view's is its base's op.
        self._events: list[tuple[range, Event]] = []
        self._of_node: dict[int, Op] = {}
        self._spoiled: dict[int, Event] = {}  # By the key of the node that got it.
        self._weights: dict[int | None, Tensor] = {}

    def run(self, replaced: dict[int, int] | None = None, size: int = 0) -> Tracer:
        """`replaced` gives some rows of the batch, which has this `size`, another row's values."""
        job, copies = self._job, dict[int, Tensor]()

        def fresh(tensor: Tensor) -> Tensor:  # The mode misses some ops on tensors that were made outside it.
            if isinstance(tensor, ms.Parameter) or (values := readable(tensor)) is None:
                return tensor
            if id(tensor) not in copies:
                values = values.copy()
                for row, other in (replaced or {}).items() if values.shape[:1] == (size,) else ():
                    values[row] = values[other]
                copies[id(tensor)] = ms.Tensor(values)
            return copies[id(tensor)]

        args, kwargs = swap_leaves((self._call.args, self._call.kwargs), ms.Tensor, fresh)
        self.data = list(copies.values())
        roots = (root for model in job.models if (root := model.root()) is not None)
        state = Snapshot(each for root in roots for each in internals.parameters_within(root) if not each.requires_grad)
        outer, job.rerun, job.open_passes, job.in_backward = (job.open_passes, job.in_backward), self, 0, False
        try:
            with job.framework.muted(), internals.eagerly(), self, suppress(_Stop):
                self._call.function(*args, **kwargs)
                internals.wait()
        except Exception as error:
            self.error = error
        finally:
            job.rerun, (job.open_passes, job.in_backward) = None, outer
            internals.stop_recording()
            state.restore()
        return self

    def __ms_dispatch__(self, func: Any, args: Any, kwargs: Any = None) -> Any:
        if self._job.in_backward:
            return func(*args)
        if _COLLECTIVE.search(func.name):
            self.obstacle = f"the step waits for other ranks in {func.name}"
            raise _Stop
        # An op of the older kind comes as its primitive, its name and its arguments.
        arguments = list(args[2] if len(args) == 3 and isinstance(args[0], ms.ops.Primitive) else args)
        frame = sys._getframe(1)
        member = member_at(self._job.models, _outwards(frame))
        op = self.running = Op(internals.op_name(func.name), place_of(frame), member, len(self._ops), arguments)
        self._ops.append(op)
        inputs = tensors_in(arguments)
        op.parents = [event for tensor in inputs if (event := self._event_of(tensor, op)) is not None]
        result = func(*args)
        internals.wait()
        self.running, op.outputs = None, tensors_in(result)
        for tensor in op.outputs:
            if readable(tensor) is not None:
                self._made.setdefault(internals.address_of(tensor), op)
            if (stats := _non_finite(tensor)) is not None:
                op.events.append(self._note(Event(op, tensor, stats), op.parents))
        return result

    def before_backward(self, output: Any, weights: list[Tensor]) -> None:
        roots = tensors_in(output)
        if roots:
            self.loss = self._event_of(roots[0], self._ops[-1] if self._ops else Op("", self._call.place, None, 0))
        self._weights = {internals.leaf_key(each): each for each in weights}
        for key, node in internals.nodes_behind(roots).items():
            if not node.is_leaf():
                following = [each and internals.key_of(each) for each, _ in node.next_functions]
                node.register_hook(partial(self._derived, key, node.name(), following))

    def after_backward(self, gradients: Any) -> None:
        self.has_bad_gradients = any(map(_non_finite, tensors_in(gradients)))
        if self.has_bad_gradients or self.loss is not None:
            raise _Stop

    def before_update(self) -> None:
        raise _Stop

    def _event_of(self, tensor: Tensor, reader: Op) -> Event | None:
        if readable(tensor) is None:
            return None
        address, node = internals.address_of(tensor), internals.node_of(tensor)
        if node is not None and (maker := self._made.get(address)) and maker.name == internals.op_name(node.name()):
            self._of_node[internals.key_of(node)] = maker
        elif node is not None:
            self._of_node.setdefault(internals.key_of(node), self._unseen(node, reader))
        if (stats := _non_finite(tensor)) is None:
            return None
        known = next((event for span, event in reversed(self._events) if address in span), None)
        if known is not None:
            return known
        given = self._given(address)
        if node is not None and given is None:
            return self._note(Event(self._unseen(node, reader), tensor, stats), [])
        event = Event(reader, tensor, stats, given or ("constant", "a tensor from outside the step"))
        event.origin = event if stats.nan or stats.pos_inf else None
        self._events.append((_span(tensor), event))
        return event

    def _unseen(self, node: Node, reader: Op) -> Op:
        """Its line is not known, but the next op's is near."""
        return Op(internals.op_name(node.name()), reader.place, reader.member, reader.number)

    def _given(self, address: int) -> tuple[str, str] | None:
        if any(address in _span(each) for each in self.data):
            return "data", ""
        for model in self._job.models:
            for weight in model.weights:
                if readable(weight.tensor) is not None and address in _span(weight.tensor):
                    return "parameter", weight.name.name
        return None

    def _note(self, event: Event, parents: list[Event]) -> Event:
        suspects = [
            (each, each.stats.nan > 0, not (origin.stats.nan or origin.stats.pos_inf), origin.op.number)
            for each in parents
            if (origin := each.origin) is not None
        ]
        is_passed_on = bool(parents) or any(type(each) is float and np.isinf(each) for each in event.op.arguments)
        assign_blame(event, parents, suspects, has_nan=event.stats.nan > 0, is_passed_on=is_passed_on)
        self._events.append((_span(event.tensor), event))
        return event

    def _derived(self, key: int, name: str, following: list[int | None], given: Any, received: Any) -> None:
        internals.wait()
        for target, gradient in zip(following, given, strict=False):
            if target is not None and target not in self._spoiled and (stats := _non_finite(gradient)) is not None:
                op = self._of_node.get(key) or Op(internals.op_name(name), self._call.place, None, len(self._ops))
                event = Event(op, gradient, stats, is_derivative=True, parent=self._spoiled.get(key))
                event.origin = event if event.parent is None else event.parent.origin
                self._spoiled[target] = event
                if target in self._weights and self.derivative is None:
                    self.derivative, self.reached = event, self._weights[target]


def non_finite_mask(tensor: Tensor) -> Array:
    values = readable(tensor)
    assert values is not None
    return np.asarray(~np.isfinite(values))
