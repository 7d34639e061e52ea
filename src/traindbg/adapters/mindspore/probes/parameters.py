"""Looks at who updates each parameter and on which schedule, whether the loss reaches it, and what was loaded."""

import weakref
from functools import partial
from typing import Any

from mindspore import nn

from traindbg.adapters.mindspore import internals
from traindbg.adapters.mindspore.framework import scalar_of, tensors_in
from traindbg.adapters.mindspore.internals import Cell
from traindbg.adapters.mindspore.job import Pass
from traindbg.adapters.mindspore.probes.probe import Probe, floats_of
from traindbg.adapters.mindspore.rates import groups_of
from traindbg.conditions.diagnoses.diagnosis import MAX_NAMED_PARAMETERS
from traindbg.conditions.diagnoses.evidence import IdenticalUnits, ParameterState, Unregistered
from traindbg.conditions.diagnoses.state_evidence import LoadedWeights, Schedule
from traindbg.core.records import TensorName
from traindbg.runtime.frames import Place, source_of
from traindbg.runtime.framework import Tensor
from traindbg.runtime.models import Named, weights_of
from traindbg.runtime.probes.facts import ROUNDING
from traindbg.runtime.probes.parameters import ParameterChanges

_MAX_LOADS = 16


class ParameterStates(Probe):
    """Records each change in whether a parameter is held, stepped and reached by the loss.

    MindSpore computes only the gradients that are asked for, and gives zeros for a parameter that the loss does not
    reach. So the autograd graph tells which would have one.
    """

    gives = (ParameterState, Unregistered)

    def start(self) -> None:
        self._changes = ParameterChanges(self.job, "mindspore", _parameters_by_group)
        self._reached: set[int] = set()  # The `id`s of parameters.
        self._is_hidden = False
        self.on_inspected(self.cell_events.backward_begins, self._follow_graph)
        self.on_inspected(self.cell_events.backward_ended, self._note_compiled)
        self.on_inspected(self.events.gradients_ready, self._record_changes)

    def _follow_graph(self, this: Pass, output: Any) -> None:
        asked = set(map(id, this.weights))
        # A model that no gradient is asked for, such as a teacher, is frozen in MindSpore's way.
        models = ([each for _, each in weights_of(model)] for model in self.job.models)
        trained = (each for weights in models if not asked.isdisjoint(map(id, weights)) for each in weights)
        if unknown := [each for each in trained if each.requires_grad and id(each) not in self._reached]:
            behind = internals.nodes_behind(tensors_in(output))
            is_cut_short = len(behind) >= internals.MAX_NODES
            self._reached.update(id(each) for each in unknown if is_cut_short or internals.leaf_key(each) in behind)

    def _note_compiled(self, this: Pass, _: object) -> None:
        self._is_hidden |= this.ran_compiled_code

    def _record_changes(self, _: object) -> None:
        self.record(*self._changes.since_last(self._has_gradient))

    def _has_gradient(self, tensor: Tensor, is_held: bool) -> bool:
        return id(tensor) in self._reached or (self._is_hidden and is_held)


def _parameters_by_group(optimizer: Cell) -> list[list[Tensor]]:
    return [group.parameters for group in groups_of(optimizer)]


class EqualRows(Probe):
    """Compares the rows of each layer's weight, until they have been seen to differ."""

    gives = (IdenticalUnits,)

    def start(self) -> None:
        self._distinct: set[TensorName] = set()
        self.on_inspected(self.events.gradients_ready, self._compare)

    def _compare(self, named: list[Named]) -> None:
        for weight, tensor in (pair for pair in named if pair[0].name not in self._distinct):
            member = self.job.models.member(weight.module()) if weight.module else None
            rows = floats_of(tensor) if member and member.kind.startswith(("Linear", "Conv")) else None
            is_layer = rows is not None and rows.ndim > 1 and len(rows) > 1
            if is_layer and rows is not None and (rows.max(0) - rows.min(0)).max() <= ROUNDING * abs(rows[0]).max():
                self.record(IdenticalUnits(weight.name.model, weight.name.name, len(rows)))
            else:
                self._distinct.add(weight.name)


class Schedules(Probe):
    """Records where each of MindSpore's schedules that state their length stands."""

    gives = (Schedule,)

    def start(self) -> None:
        self._first: weakref.WeakKeyDictionary[Cell, float] = weakref.WeakKeyDictionary()
        self.on_inspected(self.events.gradients_ready, self._record_all)
        self.on(self.events.job_ended, partial(self._record_all, is_final=True))

    def _record_all(self, _: object, *, is_final: bool = False) -> None:
        for optimizer, suffix in self.job.clock.optimizers_with_suffixes() if self.job.can_run_ops else ():
            rate = groups_of(optimizer)[0].rate if suffix is not None else None
            if type(rate) in (nn.CosineDecayLR, nn.PolynomialDecayLR) and not vars(rate).get("update_decay_steps"):
                position = scalar_of(optimizer.global_step) or 0.0
                updates = int(position - self._first.setdefault(optimizer, position))
                fact = Schedule(None, type(rate).__name__, position, size=vars(rate)["decay_steps"], shape="decay")
                fact.setting, fact.calls, fact.updates, fact.is_final = "decay_steps", updates, updates, is_final
                self.record(fact)


class Loads(Probe):
    """Judges what `load_param_into_net` left out, once training goes on. A second try may mend the first."""

    gives = (LoadedWeights,)

    def start(self) -> None:
        self._loads: weakref.WeakKeyDictionary[Cell, tuple[set[str], dict[str, Any], Place]] = (
            weakref.WeakKeyDictionary()
        )
        self.on(self.cell_events.weights_loaded, self._loaded)

    def _loaded(self, cell: Cell, given: dict[str, Tensor], left_out: list[str], place: Place) -> None:
        if not internals.is_wrapper(cell) and (len(self._loads) < _MAX_LOADS or cell in self._loads):
            own = {each.name for each in internals.parameters_within(cell)}
            unused = {name: getattr(each, "shape", None) for name, each in given.items() if name not in own}
            left, earlier, first = self._loads.get(cell, (own, {}, place))
            self._loads[cell] = left.intersection(left_out), earlier | unused, first
            for other, (others_left, _, _) in self._loads.items():  # A part may be loaded by itself.
                if other is not cell and any(each is cell for each in internals.cells_within(other)):
                    others_left -= own.difference(left_out)
            self.on(self.cell_events.backward_ended, self._judge)

    def _judge(self, *_: object) -> None:
        self.cell_events.backward_ended.unsubscribe(self._judge)
        for cell, (left, unused, place) in list(self._loads.items()):
            own = {each.name: each for each in internals.parameters_within(cell)}
            pairs = [
                (name, other)
                for name in own
                if name in left
                for other in [next((key for key in unused if _is_renamed(name, key, own[name], unused)), None)]
                if other is not None
            ]
            names, held_as = [name for name, _ in pairs], [other for _, other in pairs]
            fact = LoadedWeights(self.model_of(cell), type(cell).__name__, len(left), total=len(own), is_prefix=True)
            fact.left_out, fact.held_as = names[:MAX_NAMED_PARAMETERS], held_as[:MAX_NAMED_PARAMETERS]
            fact.held, fact.source = len(pairs), source_of(place.site)
            self.record(fact)
        self._loads.clear()


def _is_renamed(name: str, other: str, parameter: Tensor, shapes: dict[str, Any]) -> bool:
    """Whether the two differ by a prefix. An optimizer's state is named so too, and is no weight."""
    is_state = other.startswith(("moment", "accum", "stat.", "adam_", "vhat", "lamb_", "mean_", "linear."))
    has_prefix = other.endswith(f".{name}") or (name.endswith(f".{other}") and "." in other)
    return has_prefix and not is_state and shapes[other] == parameter.shape
