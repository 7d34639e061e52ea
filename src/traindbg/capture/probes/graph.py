"""Reads how the loss was computed: from the autograd graph, whose saved tensors it leaves alone, and from the tape."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod

from torch import Tensor
from torch.autograd.graph import Node

from traindbg import torch_internals as internals
from traindbg.capture.models import Member
from traindbg.conditions.diagnoses import facts
from traindbg.records import Fact
from traindbg.replay.calls import Call, Operand, Result
from traindbg.replay.frames import source_of
from traindbg.replay.op_names import node_op_name

MAX_NODES = 200_000
_RESHAPES = frozenset(
    "view unsafe_view reshape_alias t transpose permute squeeze unsqueeze clone to alias select slice index".split()
)
# Each op that expects raw scores, with the ops that it must not come after.
_EXPECTS_SCORES = {
    "log_softmax": ("softmax",),
    "logsumexp": ("softmax",),
    "nll_loss": ("softmax",),
    "binary_cross_entropy_with_logits": ("sigmoid", "softmax"),
}
_PAIRED_LOSSES = frozenset({"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"})
_PAIRED_LOSS_MODULES = ("MSELoss", "L1Loss", "SmoothL1Loss", "HuberLoss")
_ON_THE_WAY_TO_A_MEAN = frozenset({"pow", "square", "abs", "neg", "mul", "div"})
# Kept so that a node can be looked up by the `id` of its Python object.
Makers = dict[int, tuple[Node, Member]]


class LossGraph:
    def __init__(self, roots: Sequence[Tensor], calls: list[Call], makers: Makers) -> None:
        self._calls, self._makers = calls, makers
        self._nodes: dict[Node, str] = {}
        pending = [root.grad_fn for root in roots]
        while pending and len(self._nodes) < MAX_NODES:
            node = pending.pop()
            if node is not None and node not in self._nodes:
                self._nodes[node] = node_op_name(node.name())
                pending += [following for following, _ in node.next_functions]

    def feeders(self) -> dict[Member, str]:
        """The layers whose outputs go into a tanh or a sigmoid that is no module."""
        found = {}
        for node, op in self._nodes.items():
            if op in ("tanh", "sigmoid") and id(node) not in self._makers:
                for source in self._sources(node, _RESHAPES | {"add"}):
                    if id(source) in self._makers:
                        found[self._makers[id(source)][1]] = op
        return found

    def mistakes(self) -> Iterator[Fact]:
        for node, op in self._nodes.items():
            for source in self._sources(node, _RESHAPES) if op in _EXPECTS_SCORES else ():
                if (maker := self._nodes.get(source)) in _EXPECTS_SCORES[op]:
                    yield self._fact(facts.PROBABILITIES_IN_LOSS, node, source, maker=maker)
            if op in _PAIRED_LOSSES and (call := self._call_of(node)) is not None and call.kind != "op":
                yield from self._broadcast_inside(node)
        yield from self._broadcasts_outside()

    def _sources(self, node: Node, through: frozenset[str]) -> Iterator[Node]:
        """The nodes behind its first input, looking through ops that only move values."""
        pending, budget = [node.next_functions[0][0]], 16
        while pending and (budget := budget - 1):
            source = pending.pop()
            if source is not None:
                yield source
                if self._nodes.get(source) in through:
                    pending += [following for following, _ in source.next_functions]

    def _call_of(self, node: Node) -> Call | None:
        number = internals.node_number(node)
        return next((call for call in self._calls if call.nodes_end > number), None)

    def _fact(self, key: str, loss: Node, source: Node, **details: object) -> Fact:
        call, maker = self._call_of(loss), self._makers.get(id(source))
        member = maker[1] if maker else None
        op = call.name if call is not None and call.kind == "op" else self._nodes[loss]
        op = "cross_entropy" if op == "log_softmax" and "nll_loss" in self._nodes.values() else op
        site = call.place.site if call is not None else None
        return facts.detailed(
            key, member and member.model.name, member and member.path, op=op, source=source_of(site), **details
        )

    def _broadcast_inside(self, loss: Node) -> Iterator[Fact]:
        """Within a module only the prediction's side shows: n values, expanded to n times n."""
        expand = loss.next_functions[0][0]
        if expand is not None and self._nodes.get(expand) == "expand" and (source := expand.next_functions[0][0]):
            before, after = internals.node_shape(source), internals.node_shape(expand)
            if prod(before) > 1 and prod(after) > prod(before) and after.count(max(before)) >= 2:
                yield self._fact(facts.BROADCAST_IN_LOSS, loss, source, shapes=[before], to=after)

    def _broadcasts_outside(self) -> Iterator[Fact]:
        consumers = {
            operand.call: call for call in self._calls for operand in call.operands if isinstance(operand, Result)
        }
        for call in self._calls:
            if len(call.operands) != 2 or (to := _accidental_shape(*call.operands)) is None:
                continue
            is_loss = call.name in _PAIRED_LOSSES or call.name.startswith(_PAIRED_LOSS_MODULES)
            if is_loss or (call.name in ("sub", "mul") and _is_only_averaged(call, consumers)):
                shapes = [operand.shape for operand in call.operands]
                source = source_of(call.place.site)
                yield facts.detailed(
                    facts.BROADCAST_IN_LOSS, None, None, op=call.name, shapes=shapes, to=to, source=source
                )


def _accidental_shape(first: Operand, second: Operand) -> list[int] | None:
    """A prediction and a target of the same size but not the same rank, which broadcast to something larger."""
    shorter, longer = sorted((first.shape, second.shape), key=len)
    if first.requires_grad == second.requires_grad or len(shorter) == len(longer) or prod(shorter) != prod(longer):
        return None
    padded = (1,) * (len(longer) - len(shorter)) + tuple(shorter)
    to = [max(pair) for pair in zip(padded, longer, strict=True)]
    return to if prod(to) > prod(longer) else None


def _is_only_averaged(call: Call | None, consumers: dict[Call, Call]) -> bool:
    """Pairs that are made on purpose get masked, weighted or searched before they are summed."""
    while call is not None and (call := consumers.get(call)) is not None:
        if call.name in ("mean", "sum"):
            return call.is_scalar
        if call.name not in _ON_THE_WAY_TO_A_MEAN or len({id(operand) for operand in call.operands}) > 1:
            return False
    return False
