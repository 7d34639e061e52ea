"""Follows the range of each input of a model, until it has been seen to vary."""

import mindspore as ms

from traindbg.adapters.mindspore.framework import is_float, readable
from traindbg.adapters.mindspore.job import Call
from traindbg.adapters.mindspore.probes.probe import Probe, floats_of
from traindbg.conditions.diagnoses.data_evidence import InputRange
from traindbg.runtime.models import ModuleInfo
from traindbg.runtime.probes.inputs import ConstantInputs, by_name, positional_names
from traindbg.runtime.trees import MAX_TENSORS_PER_CALL, named_leaves


class InputRanges(Probe):
    """Looks at training's inputs on inspected steps, and at an evaluation's while one of those is constant."""

    gives = (InputRange,)

    def start(self) -> None:
        self._inputs = ConstantInputs()
        self.on_inspected(self.cell_events.model_returned, self._trained)

    def begin_inspection(self) -> None:
        self.cell_events.model_returned.subscribe_if(self._inputs.begin_inspection(), self.part, self._evaluated)

    def _trained(self, member: ModuleInfo, call: Call, _: object, trains: bool) -> None:
        if trains and member.model.weights:
            self._look(member, call, is_evaluation=False)

    def _evaluated(self, member: ModuleInfo, call: Call, _: object, trains: bool) -> None:
        if not trains and member.model.weights and self._inputs.wants_evaluation():
            self._look(member, call, is_evaluation=True)

    def _look(self, member: ModuleInfo, call: Call, *, is_evaluation: bool) -> None:
        given = by_name(positional_names(member.module(), "construct"), call.args, call.kwargs)
        inputs = [pair for name, value in given for pair in named_leaves(value, ms.Tensor, name)]
        for name, tensor in inputs[:MAX_TENSORS_PER_CALL]:
            values = floats_of(tensor) if is_float(tensor) else readable(tensor)
            if values is None or values.dtype.kind not in "fiu":
                continue
            if fact := self._inputs.fact_for(member, name, values.shape, is_evaluation=is_evaluation):
                fact.is_only_input, fact.is_float = len(inputs) == 1, is_float(tensor)
                self.record(self._inputs.with_range(fact, call.place.site, (values.min(), values.max())))
