"""Places a step's rows in the graph: which module or op each belongs to, and which rows feed it."""

from collections import defaultdict
from functools import cached_property, lru_cache

import numpy as np

from traindbg.compare.lanes import INPUT, OUTPUT, OUTPUT_GRAD, WEIGHT, Compared, Lane
from traindbg.compare.results import Place
from traindbg.compare.rows import Array
from traindbg.compare.tolerance import AMPLIFIED
from traindbg.core.records import COUNT, Node, Phase, TensorName
from traindbg.findings.run import Run
from traindbg.store.graph import read_graph

Owner = tuple[str | None, str]  # A model, and a module or an op.


def owner_of(tensor: TensorName) -> Owner:
    return tensor.model, tensor.owner or ""


def _name_in_dump(node: Node, tensor: TensorName, call: int) -> str:
    """msprobe has an entry for each of a module's calls and directions."""
    direction = {"weight_grad": "parameters_grad", "output_grad": "backward"}.get(tensor.role, "forward")
    return f"{node.entry}.{direction}.{call}" if node.entry else node.name


@lru_cache(maxsize=2)
def _nodes(run: Run, rank: int) -> dict[Owner, Node]:
    return {(node.model, node.name): node for node in read_graph(run, rank)}


class Surroundings:
    """One step's rows, indexed by the nodes that they belong to."""

    def __init__(self, lane: Lane, rows: Compared) -> None:
        self.lane, self.rows = lane, rows
        self.names = [lane.name(tensor) for tensor in rows.a.tensor.tolist()]
        self.nodes = _nodes(lane.a.run, lane.a.rank)
        self._rows_of: defaultdict[tuple[Owner, int], list[int]] = defaultdict(list)
        for row, (name, role) in enumerate(zip(self.names, rows.role.tolist(), strict=True)):
            self._rows_of[owner_of(name), role].append(row)

    def node(self, row: int) -> Node | None:
        return self.nodes.get(owner_of(self.names[row]))

    def place(self, row: int) -> Place:
        """A weight's is that of the forward pass that used it."""
        name, node, step = self.names[row], self.node(row), int(self.rows.a.step[row])
        call = int(self.rows.a.call[row])
        is_named = self.lane.a.run.is_foreign and name.role != "weight"
        return Place(
            step,
            self.lane.a.rank,
            self._phase(row),
            name.model,
            name.module,
            name.name,
            call,
            node.op if node else None,
            _name_in_dump(node, name, call) if node and is_named else None,
        )

    def own_inputs(self, row: int) -> list[int]:
        """Of a module's or an op's result."""
        node, role = self.node(row), self.rows.role[row]
        is_result = role == OUTPUT or (role == OUTPUT_GRAD and node is not None and node.phase == "backward")
        return self._of_same_call(row, INPUT) if is_result else []

    def own_outputs(self, row: int) -> list[int]:
        """Of an inner module's input that only a dump shows."""
        return self._of_same_call(row, OUTPUT) if self.rows.role[row] == INPUT and not self._has_stats(row) else []

    def feeders(self, row: int) -> list[int]:
        """The latest earlier outputs of the nodes that feed its module or op."""
        node, calls, found = self.node(row), self.rows.a.call, []
        for name in node.inputs if node and self.rows.role[row] in (INPUT, OUTPUT) else ():
            outputs = [each for each in self._rows_of.get(((self.names[row].model, name), OUTPUT), []) if each < row]
            found += [each for each in outputs if calls[each] == calls[outputs[-1]]]
        return found

    def is_origin(self, row: int, tolerance: float) -> bool:
        error, inherited = self.rows.error[row], self._inherited_error(row)
        return bool(error > tolerance >= inherited and error > AMPLIFIED * inherited)

    def is_drift(self, row: int) -> bool:
        return bool(self.rows.error[row] <= AMPLIFIED * self._largest_before[row])

    def _of_same_call(self, row: int, role: int) -> list[int]:
        rows = np.array(self._rows_of.get((owner_of(self.names[row]), role), []), int)
        return list(map(int, rows[self.rows.a.call[rows] == self.rows.a.call[row]]))

    def _has_stats(self, row: int) -> bool:
        return not np.isnan(self.rows.a.stats[COUNT][row])

    def _inherited_error(self, row: int) -> float:
        role, (model, name) = self.rows.role[row], owner_of(self.names[row])
        if role == WEIGHT:
            return 0.0
        inputs = self.own_inputs(row)
        sources = inputs or self.feeders(row)
        if role != OUTPUT or not sources:
            return float(self._largest_before[row])
        sources += self._rows_of.get(((model, name), WEIGHT), [])
        sources += [each for each in self._worst_inside.get((model, name), []) if each < row]
        if not inputs:
            sources += self._rows_of.get(((model, ""), INPUT), [])
        return float(self.rows.error[sources].max())

    @cached_property
    def _largest_before(self) -> Array:
        return np.maximum.accumulate(np.append(0.0, self.rows.error))

    @cached_property
    def _worst_inside(self) -> dict[Owner, list[int]]:
        """For each module, the rows within it whose error was the largest so far."""
        found: defaultdict[Owner, list[int]] = defaultdict(list)
        for row in np.flatnonzero(self.rows.error).tolist():
            tensor = self.names[row]
            path = tensor.module or ""
            is_op = owner_of(tensor)[1] != path
            words = path.split(".") if path else []
            for length in range(len(words) + is_op):
                rows = found[tensor.model, ".".join(words[:length])]
                if not rows or self.rows.error[row] > self.rows.error[rows[-1]]:
                    rows.append(row)
        return found

    def _phase(self, row: int) -> Phase:
        name, node = self.names[row], self.node(row)
        if name.role == "weight":
            return "forward"
        if name.role == "input" and (node is None or node.phase == "forward") and self._is_data(row):
            return "input"
        if node is not None and node.phase != "forward":
            return node.phase
        return "backward" if name.role.endswith("grad") else "forward"

    def _is_data(self, row: int) -> bool:
        """Only a call from outside has statistics of its inputs. In another tool's dump, every op has."""
        if self.lane.a.run.is_foreign:
            return not (self.rows.role[:row] == OUTPUT).any()
        return self._has_stats(row) or self.names[row].module == ""
