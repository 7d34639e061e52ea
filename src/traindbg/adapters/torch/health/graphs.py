"""Explains a backward pass that met a tensor which had been written to, or a graph that had been freed."""

import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import Node

from traindbg.adapters.torch import internals
from traindbg.adapters.torch.health.batches import input_name
from traindbg.adapters.torch.health.failed_ops import RERUN_SECONDS
from traindbg.adapters.torch.job import TorchJob, Update
from traindbg.adapters.torch.replay.observer import Observer
from traindbg.adapters.torch.replay.reruns import Reruns
from traindbg.adapters.torch.taping.calls import BackwardPass, Call, calls_of
from traindbg.adapters.torch.trees import tensors_in
from traindbg.core.op_names import node_op_name, op_name
from traindbg.core.records import Finding, Hop
from traindbg.runtime.frames import Author, Place, Site, place_of, source_of, variables_of
from traindbg.runtime.health.stacks import Visit
from traindbg.runtime.health.statements import statements_about

GRAPHS = "the account of a failed backward pass"
WAS_WRITTEN, WAS_FREED = "modified by an inplace operation", "backward through the graph a second time"
WRITES_KEPT = 256
_MOST_NODES = 200_000


class _Op(NamedTuple):
    """An op with the place where it ran."""

    name: str
    place: Place
    model: str | None = None
    module: str | None = None

    @property
    def hop(self) -> Hop:
        site = self.place.site
        return Hop(self.name, self.module, site and site.file, site and site.line)

    def __str__(self) -> str:
        site = self.place.site
        return self.name + f" in {self.module}" * bool(self.module) + (f" at line {site.line}" if site else "")


class BackwardFailures:
    """Remembers the running backward pass, the one before it, and the latest writes outside models."""

    def __init__(self, job: TorchJob) -> None:
        self._job = job
        self._running: BackwardPass | None = None
        self._previous: tuple[int, Place, int] | None = None  # Its step, its place, and the next node's number then.
        self._writes: deque[tuple[int, str, Site, int]] = deque(maxlen=WRITES_KEPT)  # With storage and node number.
        self._updates: dict[int, tuple[str, Place]] = {}  # By the optimizer's `id`.
        events = job.torch_events
        events.backward_begins.subscribe(GRAPHS, self._backward_begins)
        events.backward_ended.subscribe(GRAPHS, self._backward_ended)
        events.before_write.subscribe(GRAPHS, self._before_write)
        events.update_applied.subscribe(GRAPHS, self._update_applied)
        events.before_zero_grad.subscribe(GRAPHS, self._forget)

    @property
    def calls(self) -> list[Call]:
        """Those behind the backward pass that failed."""
        return calls_of(self._running) if self._running else []

    def _backward_begins(self, backward: BackwardPass, _: object) -> None:
        self._running = backward

    def _forget(self) -> None:
        """The job has caught the error, and may need the memory."""
        self._running = None

    def _backward_ended(self, backward: BackwardPass, _: object) -> None:
        self._running, self._previous = None, (self._job.clock.step, backward.place, internals.next_node_number())

    def _before_write(self, name: str, args: tuple[Any, ...], _: object, frame: FrameType) -> None:
        if isinstance(args[0], Tensor):
            storage, site = internals.storage_id(args[0]), Site(frame.f_code, frame.f_lasti)
            self._writes.append((storage, name, site, internals.next_node_number()))

    def _update_applied(self, update: Update) -> None:
        if self._job.clock.step < 8 or id(update.optimizer) not in self._updates:
            self._updates = dict(list(self._updates.items())[-16:])
            self._updates[id(update.optimizer)] = type(update.optimizer).__name__.lower(), update.place

    def explain(self, finding: Finding, visits: list[Visit]) -> Finding | None:
        text = finding.traceback[-1].message
        engine = next((each for each in visits if each.site.code.co_name == internals.RUN_BACKWARD), None)
        if engine is None or not (WAS_WRITTEN in text or WAS_FREED in text):
            return None
        roots = tensors_in(variables_of(engine.frame).get(engine.site.code.co_varnames[0]))
        nodes = list(islice(internals.nodes_behind(map(internals.node_of, roots)), _MOST_NODES))
        return (
            self._explain_write(finding, nodes) if WAS_WRITTEN in text else self._explain_carry(finding, nodes, visits)
        )

    def _explain_write(self, finding: Finding, nodes: list[Node]) -> Finding | None:
        spoilt = _spoilt_node(nodes)
        writer, reader = None, None
        if spoilt is not None:
            node, storage = spoilt
            writer = self._write_outside_models(storage, internals.node_number(node))
            call = next((each for each in self.calls if each.nodes_end > internals.node_number(node)), None)
            reader = _Op(node_op_name(node.name()), call.place if call else Place())
        if self._running is not None:
            observer = _Writes(spoilt[1] if spoilt else 0)
            with Reruns(self._job, [self._running], others_are_here=False, fetches=False).in_process(
                RERUN_SECONDS
            ) as steps:
                steps[0].rerun(observe=observer)
            writer, reader = observer.writer or writer, observer.reader or reader
        if writer is None or reader is None:
            notes = [f"The derivative of {reader} needs the tensor as it was."] if reader else []
            return replace(
                finding,
                notes=notes,
                advice="Look for an in-place op on that tensor, such as `+=` or a name that ends in `_`.",
            )
        is_update = (writer.name, writer.place) in self._updates.values()
        advice = "Write the result to a new tensor: `x = x + y` for `x += y`, no trailing `_`, and no `inplace=True`."
        if is_update:
            advice = "Run the backward passes that need the weights before their update, or compute the loss after it."
        what = "updated a weight" if is_update else "wrote into a tensor"
        message = f"{writer} {what} that the derivative of {reader} needs."
        place: dict[str, Any] = {"op": writer.name, "model": writer.model, "module": writer.module}
        place |= {
            "source": source_of(writer.place.user) or finding.source,
            "library_source": source_of(writer.place.library),
        }
        return replace(
            finding,
            message=message,
            advice=advice,
            path=[reader.hop, writer.hop],
            path_end="the backward pass",
            **place,
        )

    def _write_outside_models(self, storage: int, after: int) -> _Op | None:
        for written, name, site, node in self._writes:
            if written == storage and node > after:
                return _Op(name, Place(site))
        for optimizer in self._job.clock.optimizers:
            weights = (each for group in optimizer.param_groups for each in group["params"])
            if id(optimizer) in self._updates and storage in map(internals.storage_id, weights):
                return _Op(*self._updates[id(optimizer)])
        return None

    def _explain_carry(self, finding: Finding, nodes: list[Node], visits: list[Visit]) -> Finding | None:
        if self._previous is None:
            return None
        step, place, boundary = self._previous
        freed = [each for each in nodes if internals.node_number(each) < boundary]
        position = {node: number for number, node in enumerate(freed)}
        found = [
            (position[node], name, where)
            for tensor, name, where in self._candidates(visits)
            if (node := internals.node_of(tensor)) in position
        ]
        when = "an earlier backward pass of this step" if step == finding.step else f"the backward pass of step {step}"
        when += f" (line {place.site.line})" if place.site else ""
        advice = (
            "Detach it where it is carried over, or compute it again for each pass. "
            "Only to go through one graph twice, pass retain_graph=True."
        )
        if not found:
            return replace(finding, notes=[f"The graph was freed by {when}."], advice=advice)
        number, name, where = min(found, key=lambda each: each[0])
        message = f"{name} was carried over with its graph, which {when} has freed."
        notes = [f"It was made by {node_op_name(freed[number].name())}, before that pass."]
        return replace(finding, message=message, advice=advice, notes=notes, **where)

    def _candidates(self, visits: list[Visit]) -> Iterator[tuple[Tensor, str, dict[str, Any]]]:
        """The tensors through which the step may have reached back, each with its name and its place."""
        users = [each for each in visits if each.author is Author.USER]
        variables = [pair for each in reversed(users) for pair in variables_of(each.frame).items()]
        files = {each.site.code.co_filename for each in users}
        for call in reversed(self.calls):
            for module, attributes, _ in call.module_states or ():
                model, path = (self._job.models.of_module(owner) if (owner := module()) is not None else None) or (
                    None,
                    None,
                )
                for key, value in attributes.items():
                    for tensor in tensors_in(value):
                        assigned = [
                            each for each in statements_about([key], files) if each.use in ("assigns", "accumulates")
                        ]
                        kept = [
                            each for each in assigned if not re.search(r"detach|zeros|None$", each.text)
                        ] or assigned
                        source = kept[0].source if kept else source_of(call.place.user)
                        yield (
                            tensor,
                            f"`self.{key}` of {path or model}",
                            {"source": source, "model": model, "module": path},
                        )
            for position, operand in enumerate(call.operands):
                if (given := operand.tensor) is not None and given.requires_grad:
                    names = [f"`{name}`" for name, value in variables if value is given]
                    yield (
                        given,
                        names[0] if names else input_name(call, position),
                        {"source": source_of(call.place.user)},
                    )
        for name, value in variables:
            for tensor in tensors_in(value)[:8]:
                yield tensor, f"`{name}`", {}


def _spoilt_node(nodes: Sequence[Node]) -> tuple[Node, int] | None:
    """The first that a backward pass would fail at, and the storage of the tensor that it has saved."""
    for node in sorted(nodes, key=internals.node_number, reverse=True):
        for complaint, tensor in internals.unusable_saved(node):
            if WAS_WRITTEN in complaint:
                return node, internals.storage_id(tensor) if tensor is not None else 0
    return None


class _Writes(Observer):
    """Finds, in a rerun of the forward pass, the op whose derivative needs a tensor, and the op that then writes it."""

    def __init__(self, known_storage: int) -> None:
        """`known_storage` is that of the tensor in the job itself. A weight has the same in a rerun."""
        super().__init__()
        self.writer: _Op | None = None
        self.reader: _Op | None = None
        self._known_storage = known_storage
        self._ops: list[tuple[int, _Op, list[int]]] = []  # With the number of its node, and what it wrote.

    def run_op(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], written: list[Tensor], frame: FrameType
    ) -> Any:
        place = place_of(frame, self.boundary)
        if place.user is None and self.call is not None:
            place = Place(self.call.place.user, place.library)
        op = _Op(op_name(func.overloadpacket.__name__), place, *(self.modules[-1] if self.modules else ()))
        # Autograd numbers an op's node just before the op comes here.
        self._ops.append((internals.next_node_number() - 1, op, list(map(internals.storage_id, written))))
        if not func.is_view and self._known_storage in map(internals.storage_id, tensors_in(args)):
            self.reader = self.reader or op
        return func(*args, **kwargs)

    def loss_ready(self, roots: Sequence[Tensor]) -> None:
        with internals.hidden():
            spoilt = _spoilt_node(list(islice(internals.nodes_behind(map(internals.node_of, roots)), _MOST_NODES)))
        if spoilt is not None:
            number = internals.node_number(spoilt[0])
            position = next((at for at, each in enumerate(self._ops) if each[0] >= number), len(self._ops) - 1)
            self.reader = self._ops[position][1]._replace(name=node_op_name(spoilt[0].name()))
            self.writer = next((op for _, op, written in self._ops[position + 1 :] if spoilt[1] in written), None)
