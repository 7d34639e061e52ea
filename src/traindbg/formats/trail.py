"""Follows one step's non-finite values from op to op, by their statistics and whatever the graph tells."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from traindbg.core.fault_wording import assign_blame
from traindbg.core.records import Node, Stats, has_non_finite
from traindbg.formats.measuring import is_void
from traindbg.formats.reading import PARAMETER, Call, NodeKey, Tensor, key_of

# They only write or pick the values that they are given, so an Inf of theirs was asked for.
_FILLS = re.compile(r".*(fill|full|pad|where|select|triu|tril|scatter|setitem|index_put).*|(as_|scalar_?to_?)?tensor")
_MOST_LINKS = 64  # Of a chain of scopes.


@dataclass(eq=False)
class Event:
    """A call returned non-finite values, or read them from a tensor that no call of the dump made."""

    call: Call
    tensor: Tensor
    number: int  # The call's place in its step.
    given: Literal["data", "parameter", "unknown"] | None = None
    parent: Event | None = None  # The event whose values this one passed on.
    origin: Event | None = None  # The event to blame; None while the values are deliberate.
    is_read: bool = False  # By a later call of the dump.

    def trail(self) -> list[Event]:
        """From its origin to this one."""
        events = [self]
        while events[-1] is not self.origin and events[-1].parent is not None:
            events.append(events[-1].parent)
        return events[::-1]


def only_minus_inf(stats: Stats) -> bool:
    return not (stats.nan > 0 or stats.pos_inf > 0)


def is_loss_op(node: Node) -> bool:
    return any(word in (node.op or node.kind).lower() for word in ("loss", "entropy"))


def follow(calls: list[Call], nodes: Mapping[NodeKey, Node]) -> list[Event]:
    """An event for each call with a non-finite result, in execution order."""
    return _Follower(calls, nodes).events


class _Follower:
    """Keeps the latest value of each tensor while a step's calls are read in order."""

    def __init__(self, calls: list[Call], nodes: Mapping[NodeKey, Node]) -> None:
        self.events: list[Event] = []
        self._nodes = nodes
        self._made: dict[NodeKey, Event | None] = {}  # None for a finite result.
        self._values: dict[NodeKey, Tensor] = {}  # Of parameters, before any update.
        self._non_finite_values: dict[object, tuple[Node, Tensor]] = {}  # Of those, by their signatures.
        self._by_signature: dict[object, Event] = {}
        self._within: dict[NodeKey, Event] = {}  # The latest event inside each module.
        self._latest_suspect: Event | None = None
        self._has_op_run = False
        # Where only inputs were dumped, an op's result shows in those of its readers.
        self._read_as: dict[NodeKey, Tensor] = {}
        for call in calls:
            for each in call.inputs:
                if each.source and (has_non_finite(each.stats) or (call.node.model, each.source) not in self._read_as):
                    self._read_as[call.node.model, each.source] = each
        for number, call in enumerate(calls):
            if call.node.kind != PARAMETER:
                self._visit(call, number)
            elif call.outputs:
                self._visit_parameter(call, number)

    def _visit_parameter(self, call: Call, number: int) -> None:
        tensor, before = call.outputs[0], self._value(call.node.model, call.node.name)
        if not self._has_op_run:
            self._values[key_of(call.node)] = tensor
            if has_non_finite(tensor.stats):
                self._non_finite_values[_signature(tensor)] = call.node, tensor
        elif has_non_finite(tensor.stats) and before and before.role == "weight" and not has_non_finite(before.stats):
            self.events.append(event := Event(call, tensor, number))
            event.origin = event

    def _visit(self, call: Call, number: int) -> None:
        node = call.node
        results = call.outputs or list(filter(None, [self._read_as.get(key_of(node))]))
        if node.phase == "optimizer" and all(is_void(tensor.stats) for tensor in results):
            results = [tensor for tensor in call.inputs if tensor.role == "weight_grad"]  # All that tells of it.
        non_finite = [tensor for tensor in results if has_non_finite(tensor.stats)]
        result = max(non_finite, key=lambda tensor: tensor.stats.nan > 0, default=None)
        parents = list(self._parents(call, number, result))
        if node.op is None and not any(tensor.role == "weight_grad" for tensor in call.outputs):
            self._within.pop(key_of(node), None)  # Its next call begins afresh.
        for parent in parents:
            parent.is_read |= bool(results)
        self._has_op_run = True
        self._made[key_of(node)] = event = None if result is None else Event(call, result, number)
        if event is None:
            if not results:  # Bad data may be all that such a dump shows.
                self.events += [parent for parent in parents if parent.given]
            return
        _attribute(event, parents)
        self.events.append(event)
        self._by_signature |= {_signature(tensor): event for tensor in non_finite}
        if not only_minus_inf(event.tensor.stats):
            self._latest_suspect = event
        holder = node.parent
        for _ in range(_MOST_LINKS):
            if holder is None:
                break
            self._within[node.model, holder] = event
            holder = outer.parent if (outer := self._nodes.get((node.model, holder))) else None

    def _parents(self, call: Call, number: int, result: Tensor | None) -> Iterator[Event]:
        node = call.node
        for tensor in call.inputs:
            if has_non_finite(tensor.stats) and not self._is_own_doing(call, tensor):
                yield self._maker_of(call, tensor) or self._given(call, number, tensor)
        if node.op is None and result is not None:
            yield from filter(None, [self._within.get(key_of(node)) or self._by_signature.get(_signature(result))])
        if any(tensor.role != "weight_grad" for tensor in call.inputs):
            return
        for source in node.inputs:
            if event := self._upstream(node.model, source):
                yield event
            elif (value := self._value(node.model, source)) and has_non_finite(value.stats):
                yield self._given(call, number, replace(value, source=source))
        if node.inputs:
            return
        # With neither inputs nor a graph, order is all there is to go by.
        if self.events and self.events[-1].number == number - 1:
            yield self.events[-1]
        if result is not None and self._latest_suspect is not None:
            yield self._latest_suspect
        elif result is not None:
            for holder, value in self._non_finite_values.values():
                yield self._given(call, number, replace(value, source=holder.name))

    def _value(self, model: str | None, name: str) -> Tensor | None:
        return self._values.get((model, name)) or self._values.get((None, name))

    def _is_own_doing(self, call: Call, tensor: Tensor) -> bool:
        """Inputs are dumped after the op has run, so those that it updates in place already show its result."""
        is_update = call.node.phase == "optimizer"
        source = self._nodes.get((call.node.model, tensor.source or ""))
        if source is None:
            return is_update and self._latest_suspect is None and not self._non_finite_values and tensor.source is None
        if source.kind != PARAMETER or source.phase == "input":
            return False
        before = self._value(source.model, source.name)
        return is_update if before is None else not has_non_finite(before.stats)

    def _maker_of(self, call: Call, tensor: Tensor) -> Event | None:
        if tensor.source is not None:
            return self._upstream(call.node.model, tensor.source)
        if tensor.role == "weight":
            return None
        # The ops in between may be missing from the dump.
        may_be_mask = only_minus_inf(tensor.stats) or _is_constant(tensor.stats)
        return self._by_signature.get(_signature(tensor)) or (None if may_be_mask else self._latest_suspect)

    def _upstream(self, model: str | None, name: str) -> Event | None:
        """The event of that node, or if it was not dumped, of the nearest ones before it that were."""
        waiting, entered = [(model, name)], set()
        while waiting:
            current = waiting[-1]
            if current in self._made:
                waiting.pop()
                continue
            sources = [(model, each) for each in self._nodes[current].inputs] if current in self._nodes else []
            if current in entered:
                events = filter(None, map(self._made.get, sources))
                self._made[current] = min(events, key=lambda event: event.origin is None, default=None)
            else:
                entered.add(current)
                waiting += [source for source in sources if source not in entered]
        return self._made[model, name]

    def _given(self, call: Call, number: int, tensor: Tensor) -> Event:
        node = self._nodes.get((call.node.model, tensor.source or ""))
        if node is None and _signature(tensor) in self._non_finite_values:
            node = self._non_finite_values[_signature(tensor)][0]
            tensor = replace(tensor, source=node.name)
        event = Event(call, tensor, number, "unknown")
        if node is not None and (node.kind == PARAMETER or node.phase == "input"):
            event.given = "data" if node.phase == "input" else "parameter"
        elif tensor.role == "weight":
            event.given = "parameter"
        elif node is None and call.node.phase == "forward":
            is_target = is_loss_op(call.node) and tensor is not next(iter(call.inputs), None)
            event.given = "data" if is_target or not self._has_op_run else "unknown"
        if tensor.stats.nan > 0 or not _is_mask(event):
            event.origin = event
        return event


def _is_mask(given: Event) -> bool:
    """Infinities in the model's own tensors, in constants, and in data that is otherwise zero."""
    stats = given.tensor.stats
    if given.given == "parameter" or stats.min == stats.max == 0:
        return True
    if given.given == "data":
        return only_minus_inf(stats) and not abs(stats.max) > 0
    return only_minus_inf(stats) or (_is_constant(stats) and given.tensor.source is None)


def _attribute(event: Event, parents: list[Event]) -> None:
    """Decides whether a call made its non-finite values, passed them on, or wrote them on purpose."""
    call, has_nan = event.call, event.tensor.stats.nan > 0
    suspects = [
        (parent, parent.tensor.stats.nan > 0, only_minus_inf(parent.origin.tensor.stats), parent.origin.number)
        for parent in parents
        if parent.origin is not None
    ]
    is_blind = not call.inputs and only_minus_inf(event.tensor.stats) and call.node.op in ("add", "mul", "cast")
    # What is -inf gives `exp` a zero, so its Inf is its own.
    is_fresh = call.node.op in ("exp", "expm1") and all(only_minus_inf(parent.tensor.stats) for parent in parents)
    is_passed_on = bool(parents or call.got_infinity or is_blind or _FILLS.fullmatch(call.node.op or ""))
    assign_blame(event, parents, suspects, has_nan=has_nan, is_passed_on=is_passed_on and not is_fresh)


def _is_constant(stats: Stats) -> bool:
    return stats.size == 1 and not stats.nan > 0


def _signature(tensor: Tensor) -> object:
    """Equal for a result and for the input that it becomes."""
    return tensor.shape, repr(tensor.stats)
