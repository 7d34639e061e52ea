"""Follows one step's non-finite values from op to op, by their statistics and whatever the graph tells."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from traindbg.formats.measuring import is_spoilt
from traindbg.formats.reading import PARAMETER, Call, Tensor
from traindbg.records import Node, Stats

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


def follow(calls: list[Call], nodes: Mapping[str, Node]) -> list[Event]:
    """An event for each call with a non-finite result, in execution order."""
    return _Follower(calls, nodes).events


class _Follower:
    def __init__(self, calls: list[Call], nodes: Mapping[str, Node]) -> None:
        self.events: list[Event] = []
        self._nodes = nodes
        self._made: dict[str, Event | None] = {}  # By node, with None for a finite result.
        self._values: dict[str, Tensor] = {}  # Of parameters, before any update.
        self._by_looks: dict[object, Event] = {}
        self._within: dict[str, Event] = {}  # The latest event inside each module.
        self._latest_suspect: Event | None = None
        self._has_op_run = False
        # Where only inputs were dumped, an op's result shows in those of its readers.
        self._read_as = {each.source: each for call in calls for each in call.inputs if is_spoilt(each.stats)}
        for number, call in enumerate(calls):
            self._visit(call, number)

    def _visit(self, call: Call, number: int) -> None:
        node = call.node
        if node.kind == PARAMETER:
            if call.outputs and not self._has_op_run:
                self._values[node.name] = call.outputs[0]
            return
        results = call.outputs or filter(None, [self._read_as.get(node.name)])
        spoilt = [tensor for tensor in results if is_spoilt(tensor.stats)]
        result = max(spoilt, key=lambda tensor: tensor.stats.nan > 0, default=None)
        parents = list(self._parents(call, number, result))
        for parent in parents:
            parent.is_read |= result is not None or bool(call.outputs) or bool(node.inputs)
        self._has_op_run = True
        self._made[node.name] = event = result and Event(call, result, number)
        if event is None:
            return
        _attribute(event, parents)
        self.events.append(event)
        self._by_looks |= {_looks(tensor): event for tensor in spoilt}
        if not only_minus_inf(event.tensor.stats):
            self._latest_suspect = event
        for _ in range(_MOST_LINKS):
            if node.parent is None:
                break
            self._within[node.parent] = event
            if node.parent not in self._nodes:
                break
            node = self._nodes[node.parent]

    def _parents(self, call: Call, number: int, result: Tensor | None) -> Iterator[Event]:
        node = call.node
        for tensor in call.inputs:
            if is_spoilt(tensor.stats) and not self._is_own_doing(call, tensor):
                yield self._maker_of(tensor) or self._given(call, number, tensor, tensor.source)
        if node.op is None and result is not None:
            yield from filter(None, [self._within.get(node.name) or self._by_looks.get(_looks(result))])
        if call.inputs:
            return
        for source in node.inputs:
            if event := self._upstream(source):
                yield event
            elif source in self._values and is_spoilt(self._values[source].stats):
                yield self._given(call, number, self._values[source], source)
        if not node.inputs and self.events and (result is not None or self.events[-1].number == number - 1):
            # With neither inputs nor a graph, order is all there is to go by.
            is_next = self.events[-1].number == number - 1
            yield from filter(None, [is_next and self.events[-1], result and self._latest_suspect])

    def _is_own_doing(self, call: Call, tensor: Tensor) -> bool:
        """Inputs are dumped after the op has run, so those that it updates in place already show its result."""
        source = self._nodes.get(tensor.source or "")
        if source is None or source.kind != PARAMETER or source.phase == "input":
            return False
        before = self._values.get(source.name)
        return call.node.phase == "optimizer" if before is None else not is_spoilt(before.stats)

    def _maker_of(self, tensor: Tensor) -> Event | None:
        if tensor.source is not None:
            return self._upstream(tensor.source)
        if tensor.role == "weight" or _is_constant(tensor.stats):
            return self._by_looks.get(_looks(tensor)) if tensor.role != "weight" else None
        # The ops in between may be missing from the dump.
        suspect = None if only_minus_inf(tensor.stats) else self._latest_suspect
        return self._by_looks.get(_looks(tensor)) or suspect

    def _upstream(self, name: str) -> Event | None:
        """The event of that node, or if it was not dumped, of the nearest ones before it that were."""
        waiting, entered = [name], set()
        while waiting:
            current = waiting[-1]
            sources = self._nodes[current].inputs if current in self._nodes else []
            if current not in self._made and current not in entered:
                entered.add(current)
                waiting += [source for source in sources if source not in entered]
                continue
            if waiting.pop() not in self._made:
                events = filter(None, map(self._made.get, sources))
                self._made[current] = min(events, key=lambda event: event.origin is None, default=None)
        return self._made[name]

    def _given(self, call: Call, number: int, tensor: Tensor, source: str | None) -> Event:
        node = self._nodes.get(source or "")
        event = Event(call, tensor, number, "unknown")
        if node is not None and (node.kind == PARAMETER or node.phase == "input"):
            event.given = "data" if node.phase == "input" else "parameter"
        elif tensor.role == "weight" or any(_looks(tensor) == _looks(each) for each in self._values.values()):
            event.given = "parameter"
        elif node is None and call.node.phase == "forward":
            is_target = is_loss_op(call.node) and tensor is not call.inputs[0]
            event.given = "data" if is_target or not self._has_op_run else "unknown"
        stats = tensor.stats
        is_otherwise_zero = stats.min == stats.max == 0 or (only_minus_inf(stats) and not abs(stats.max) > 0)
        is_mask = event.given == "parameter" or is_otherwise_zero or _is_constant(stats)
        if stats.nan > 0 or not (is_mask or (event.given == "unknown" and only_minus_inf(stats))):
            event.origin = event
        return event


def _attribute(event: Event, parents: list[Event]) -> None:
    """Decides whether a call made its non-finite values, passed them on, or wrote them on purpose."""
    call, has_nan = event.call, event.tensor.stats.nan > 0
    suspects = [parent for parent in parents if parent.origin is not None]
    if suspects:
        event.parent = min(suspects, key=lambda parent: _rank(parent, has_nan))
        event.origin = event.parent.origin
        return
    event.parent = parents[0] if parents else None
    is_blind = not call.inputs and only_minus_inf(event.tensor.stats) and call.node.op in ("add", "mul", "cast")
    if has_nan or not (parents or call.got_infinity or is_blind or _FILLS.fullmatch(call.node.op or "")):
        event.origin = event


def _rank(parent: Event, has_nan: bool) -> tuple[bool, bool, int]:
    """A NaN comes from a NaN if it can, and the logarithm of a 0/1 mask is the last to be suspected."""
    assert parent.origin is not None
    return has_nan and not parent.tensor.stats.nan > 0, only_minus_inf(parent.origin.tensor.stats), parent.origin.number


def _is_constant(stats: Stats) -> bool:
    return stats.size == 1 and not stats.nan > 0


def _looks(tensor: Tensor) -> object:
    """Equal for a result and for the input that it becomes."""
    return tensor.shape, repr(tensor.stats)
