"""Watches every op of a replay, forward and backward, and follows non-finite values through them."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NoReturn

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.autograd.graph import Node

from traindbg.adapters.torch import internals
from traindbg.adapters.torch.kernels.table import measure
from traindbg.adapters.torch.replay.observer import Given, Observer, new_storages
from traindbg.adapters.torch.replay.player import Edit, Rerun, TapedStep
from traindbg.adapters.torch.replay.trail import (
    NonFiniteEvent,
    OpTensors,
    Original,
    Where,
    attribute,
    count_non_finite,
    read_from,
)
from traindbg.adapters.torch.trees import swap_leaves, tensors_in
from traindbg.core.op_names import node_op_name, op_name
from traindbg.core.records import Stats
from traindbg.runtime.forking import CannotReplay
from traindbg.runtime.frames import Place, place_of, user_frame

_OVERWRITING_OPS = frozenset({"copy", "fill", "zero", "normal", "uniform", "bernoulli", "exponential", "random"})
_ELEMENTWISE_OPS = frozenset({"to", "copy", "where", "masked_fill"})
_FILLING_OPS = _OVERWRITING_OPS | {"index_put", "index_fill", "masked_fill", "where", "scatter", "pad", "full_like"}
_STATE = Given("state", "a tensor that the model keeps")


class Tracer(Observer):
    """Measures the result of each op, and links a non-finite one to the event that it inherited the value from."""

    def __init__(self, keep: Collection[int]) -> None:
        """`keep` are the numbers of the ops whose evidence is wanted."""
        super().__init__()
        self.evidence: dict[int, OpTensors] = {}
        self.origins: list[NonFiniteEvent] = []
        self.latest_nan: NonFiniteEvent | None = None
        self.loss: NonFiniteEvent | None = None
        self.gradients: dict[int, NonFiniteEvent] = {}  # The non-finite ones, by the `id` of their stand-in.
        self.sent: NonFiniteEvent | None = None  # Non-finite values that were to go where a rerun can't follow.
        self._keep = keep
        self._makers: dict[int, Where] = {}  # Of the memory that the rerun allocated.
        self._events: dict[int, NonFiniteEvent] = {}  # By the memory that each made non-finite.
        self._forward_ops: dict[int, Where] = {}

    def run_op(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], written: list[Tensor], frame: FrameType
    ) -> Any:
        where, derivative_of = self._locate(op_name(func.overloadpacket.__name__), frame)
        if func.is_view:
            return func(*args, **kwargs)

        before = {id(tensor): tensor.clone() for tensor in written}
        random_state = _random_state(func, args, kwargs) if where.number in self._keep else None
        result = func(*args, **kwargs)
        outputs = tensors_in(result) or written
        inputs = tensors_in((args, kwargs))
        for storage in new_storages(result, (args, kwargs)):
            self._makers[storage] = where
            self._events.pop(storage, None)
        if "empty" in where.op or where.op == "resize":  # Whatever lay in that memory is not a value.
            return result

        elementwise = torch.Tag.pointwise in func.tags or where.op in _ELEMENTWISE_OPS
        if where.op in _OVERWRITING_OPS or "out" in kwargs:
            inputs = [tensor for tensor in inputs if id(tensor) not in before]
        read = [(tensor, before.get(id(tensor), tensor)) for tensor in inputs]
        constants = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, float) and not math.isfinite(arg)]
        for output in outputs:
            if output.is_floating_point() or output.is_complex():
                stats = measure(output)
                if stats is not None and count_non_finite(stats):
                    event = NonFiniteEvent(where, stats, derivative_of=derivative_of)
                    self._trace(event, output, read, elementwise=elementwise, constants=constants)
        if where.number in self._keep:
            evidence = self.evidence[where.number] = self._evidence((args, kwargs), before, outputs, elementwise, frame)
            evidence.op, evidence.random_state = str(func), random_state
        return result

    def stop(self, reason: str, tensors: list[Tensor]) -> NoReturn:
        events = filter(None, map(self.event_of, tensors))
        self.sent = next((event for event in events if event.given is None and event.origin), None)
        raise CannotReplay(reason)

    def loss_ready(self, roots: Sequence[Tensor]) -> None:
        self.loss = self.loss or next(filter(None, map(self.event_of, roots)), None)

    def gradient_ready(self, leaf: Tensor, gradient: Tensor) -> None:
        if (event := self.event_of(gradient)) is not None:
            self.gradients.setdefault(id(leaf), event)

    def opaque_call_returned(self, op: str, inputs: list[Tensor], outputs: list[Tensor], frame: FrameType) -> None:
        """Blames a call for the non-finite results that no op within it made, as those of a raw kernel."""
        self.count += 1
        where, derivative_of = self._locate(op, frame)
        with internals.hidden():
            for output in outputs:
                storage, stats = internals.storage_id(output), measure(output)
                if stats and count_non_finite(stats) and storage not in self._events and storage not in self.givens:
                    read = [(each, each) for each in inputs if internals.storage_id(each) != storage]
                    event = NonFiniteEvent(where, stats, derivative_of=derivative_of)
                    self._trace(event, output, read, elementwise=False, constants=[])
            if where.number in self._keep and outputs:
                self.evidence[where.number] = self._evidence((tuple(inputs), {}), {}, outputs, False, frame)

    def node_found(self, node: Node) -> None:
        """Adds what will arrive at `node` to the evidence of the op that made it, if that is kept."""
        forward = self._forward_ops.get(internals.node_number(node))
        if forward is None or (evidence := self.evidence.get(forward.number)) is None:
            return

        def keep(gradients: tuple[Tensor | None, ...]) -> None:
            if all(each is None or type(each) is Tensor for each in gradients):  # A subclass may need its dispatch.
                with internals.hidden():
                    evidence.gradients = [None if each is None else each.detach().clone() for each in gradients]

        node.register_prehook(keep)

    def event_of(self, tensor: Tensor, where: Where | None = None) -> NonFiniteEvent | None:
        """What made this tensor non-finite; None if it is finite."""
        stats = measure(tensor)
        return (
            self._source(tensor, stats, where or self._here("", Place())) if stats and count_non_finite(stats) else None
        )

    def _source(self, tensor: Tensor, stats: Stats, reader: Where) -> NonFiniteEvent:
        storage = internals.storage_id(tensor)
        known = self._events.get(storage)
        if known is None and storage in self._makers and "empty" in self._makers[storage].op:
            # Code outside torch filled it by its address, or nothing did.
            known = self._events[storage] = NonFiniteEvent(
                self._makers[storage]._replace(op="kernel"), stats, self.latest_nan
            )
            known.origin = self.latest_nan.origin if self.latest_nan else known
        return known or read_from(self.givens.get(storage, _STATE), reader, stats)

    def _trace(
        self,
        event: NonFiniteEvent,
        output: Tensor,
        inputs: list[tuple[Tensor, Tensor]],
        *,
        elementwise: bool,
        constants: list[float],
    ) -> None:
        elementwise = elementwise and all(_broadcasts(values, output) for _, values in inputs)
        non_finite = unexplained = ~output.isfinite() if elementwise else None
        parents = []
        for tensor, values in inputs:
            stats = measure(values)
            if stats is None or not count_non_finite(stats):
                continue
            if non_finite is not None and unexplained is not None:
                bad = ~values.isfinite().to(output.device)
                if not (bad & non_finite).any():
                    continue
                unexplained = unexplained & ~bad
            parents.append((self._source(tensor, stats, event.where), stats))
        fresh = unexplained is not None and bool(unexplained.any())
        attribute(event, parents, fresh=fresh, wrote_infinity=any(map(math.isinf, constants)))
        if self._writes_into_data(event, parents, constants):
            event = read_from(Given("data", ""), event.where, event.stats)
        if event.origin is event:
            self.origins.append(event)
        if event.stats.nan:
            self.latest_nan = event
        self._events[internals.storage_id(output)] = event

    def _writes_into_data(
        self, event: NonFiniteEvent, parents: list[tuple[NonFiniteEvent, Stats]], constants: list[float]
    ) -> bool:
        """As `x[3] = nan` does while a batch is prepared. A -Inf there is a mask."""
        is_filled = event.where.op in _FILLING_OPS and bool(parents or constants)
        is_literal = is_filled and all(parent.given is _STATE for parent, _ in parents)
        is_preparation = self.call is not None and self.call.kind == "op" and not self.call.requires_grad
        return is_literal and is_preparation and bool(event.stats.nan or event.stats.pos_inf)

    def _here(self, op: str, place: Place) -> Where:
        if place.user is None and self.call is not None:
            place = Place(self.call.place.user, place.library or self.call.place.library)
        model, module = self.modules[-1] if self.modules else (None, None)
        return Where(self.count, op, place, model, module, self.call)

    def _locate(self, op: str, frame: FrameType) -> tuple[Where, Where | None]:
        """This op, and in a backward pass the forward op whose derivative it is part of."""
        node = self.running_node()
        if node is None or self._is_recomputing(node, frame):
            where = self._here(op, place_of(frame, self.boundary))
            # Autograd numbers an op's node just before the op comes here.
            self._forward_ops.setdefault(internals.next_node_number() - 1, where)
            return where, None
        forward = self._forward_ops.get(internals.node_number(node)) or self._nearest_forward_op(node)
        if torch.is_grad_enabled():  # Under `create_graph`, this op's own derivative is that op's second one.
            self._forward_ops.setdefault(internals.next_node_number() - 1, forward)
        place = forward.place
        if (function := internals.custom_function(node)) is not None:
            forward = forward._replace(op=node_op_name(function.__name__), is_custom=True)
            inside = place_of(frame, self.boundary)
            place = inside if inside.user else Place(place.user, inside.library)
        return forward._replace(number=self.count, op=op, place=place), forward

    def _nearest_forward_op(self, node: Node) -> Where:
        """For nodes that no op made directly, as those of a changed view."""
        number = internals.node_number(node)
        earlier = [known for known in self._forward_ops if known < number]
        nearest = self._forward_ops[max(earlier)] if earlier else self._here("", Place())
        self._forward_ops[number] = nearest._replace(op=node_op_name(node.name()))
        return self._forward_ops[number]

    def _is_recomputing(self, node: Node, frame: FrameType | None) -> bool:
        """Whether a checkpoint is running forward code again."""
        if not torch.is_grad_enabled():
            return False
        while frame is not None and frame.f_code.co_name != internals.RUN_BACKWARD:
            if frame.f_code.co_filename == torch.utils.checkpoint.__file__:
                return True
            frame = frame.f_back
        return internals.custom_function(node) is not None

    def _evidence(
        self,
        arguments: tuple[tuple[Any, ...], dict[str, Any]],
        before: dict[int, Tensor],
        outputs: list[Tensor],
        elementwise: bool,
        frame: FrameType,
    ) -> OpTensors:
        originals = {}

        def copy(tensor: Tensor) -> Tensor:
            twin = before.get(id(tensor), tensor).detach().clone()
            if tensor.layout is torch.strided and not tensor.is_nested:
                originals[id(twin)] = Original(tensor.stride(), tensor.requires_grad)
            return twin

        args, kwargs = swap_leaves(arguments, Tensor, copy)
        results = [output.detach().clone() for output in outputs]
        evidence = OpTensors(args, kwargs, results, elementwise, originals=originals)
        if (users := user_frame(frame, self.boundary)) is not None:
            evidence.variables, evidence.globals = dict(users.f_locals), users.f_globals
        return evidence


@dataclass(frozen=True)
class ReplayPlan:
    """How a step is run again under the tracer."""

    step: TapedStep
    parameters: Sequence[Tensor] = ()  # Whose gradients to follow. With none, only the forward pass runs.
    run_hooks: bool = False
    zero_seed: bool = False
    keep: Collection[int] = ()
    edit: Edit | None = None


@dataclass
class Outcome:
    """What the tracer found in one replay."""

    rerun: Rerun = field(default_factory=Rerun)
    loss: NonFiniteEvent | None = None
    gradients: list[tuple[Tensor, NonFiniteEvent]] = field(default_factory=list)
    origins: list[NonFiniteEvent] = field(default_factory=list)
    evidence: dict[int, OpTensors] = field(default_factory=dict)


def play(plan: ReplayPlan) -> Outcome:
    tracer, backward = Tracer(plan.keep), plan.step.backward
    rerun = plan.step.rerun(
        edit=plan.edit, observe=tracer, gradients_of=plan.parameters, run_hooks=plan.run_hooks, zero_seed=plan.zero_seed
    )
    loss = tracer.latest_nan if rerun.raised and backward.raised else tracer.loss
    if backward.loss is not None and not math.isfinite(backward.loss):
        loss = loss or tracer.sent
    events = (
        (each, tracer.gradients.get(id(twin))) for each, twin in zip(plan.parameters, rerun.stand_ins, strict=False)
    )
    return Outcome(rerun, loss, [(each, event) for each, event in events if event], tracer.origins, tracer.evidence)


def _random_state(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    if torch.Tag.nondeterministic_seeded not in func.tags:
        return None
    for argument in (*args, *kwargs.values()):
        if isinstance(argument, torch.Generator):
            return argument.get_state()
    device = kwargs.get("device") or next((tensor.device for tensor in tensors_in(args)), torch.device("cpu"))
    if device.type == "cuda":
        return torch.cuda.get_rng_state(device)
    return torch.get_rng_state() if device.type == "cpu" else None


def _broadcasts(tensor: Tensor, output: Tensor) -> bool:
    dense = all(each.layout is torch.strided and not each.is_nested for each in (tensor, output))
    sizes = zip(tensor.shape[::-1], output.shape[::-1], strict=False) if dense else ()
    return dense and tensor.dim() <= output.dim() and all(size in (1, full) for size, full in sizes)
