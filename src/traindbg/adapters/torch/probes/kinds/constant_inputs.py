"""Follows the range of each input of a model, until it has been seen to vary."""

from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from traindbg.adapters.torch import internals
from traindbg.adapters.torch.probes.arguments import named_arguments, named_inputs, parameter_names
from traindbg.adapters.torch.probes.probe import Probe, is_dense
from traindbg.adapters.torch.taping.calls import Call
from traindbg.conditions.diagnoses.data_evidence import InputRange
from traindbg.conditions.diagnoses.kinds.constant_input import NOISE_LEVELS
from traindbg.runtime.frames import Site
from traindbg.runtime.models import ModuleInfo
from traindbg.runtime.probes.inputs import MAX_INPUTS, ConstantInputs


class InputRanges(Probe):
    """Also looks at the noise level of a module within a model, which the model may draw itself."""

    gives = (InputRange,)

    def start(self) -> None:
        self._inputs = ConstantInputs()
        self._tables: dict[int, int] = {}  # The sizes of this call's embeddings, by the storage of their indices.
        self.on_inspected(self.events.module_returned, self._module_returned)
        self.on_inspected(self.torch_events.model_returned, self._trained)

    def begin_inspection(self) -> None:
        self.torch_events.model_returned.subscribe_if(self._inputs.begin_inspection(), self.part, self._evaluated)

    def _module_returned(self, member: ModuleInfo, args: tuple[Any, ...], kwargs: dict[str, Any], _: object) -> None:
        if member.kind == "Embedding" and args and is_dense(args[0]) and len(self._tables) < MAX_INPUTS:
            self._tables[internals.storage_id(args[0])] = vars(member.module()).get("num_embeddings", 0)
        elif not member.is_leaf and _has_noise_level(parameter_names(member.module())) and torch.is_grad_enabled():
            inputs, call = named_arguments(member.module(), args, kwargs), self.job.scope.call
            if call is not None:  # Otherwise it was called from outside, and is seen as a model is.
                self._look(member, inputs, call.place.site, is_evaluation=False, is_inner=True)

    def _trained(self, member: ModuleInfo, module: nn.Module, call: Call, _: object) -> None:
        if call.requires_grad and member.model.weights:
            self._look(member, named_inputs(module, call), call.place.site, is_evaluation=False)
        self._tables.clear()

    def _evaluated(self, member: ModuleInfo, module: nn.Module, call: Call, _: object) -> None:
        if not call.grad_enabled and member.model.weights and self._inputs.wants_evaluation():
            self._look(member, named_inputs(module, call), call.place.site, is_evaluation=True)

    def _look(
        self,
        member: ModuleInfo,
        inputs: list[tuple[str, Tensor]],
        site: Site | None,
        *,
        is_evaluation: bool,
        is_inner: bool = False,
    ) -> None:
        for name, tensor in inputs:
            if (is_inner and not NOISE_LEVELS.fullmatch(name)) or not is_dense(tensor) or tensor.dtype is torch.bool:
                continue
            if fact := self._inputs.fact_for(member, name, tensor.shape, is_evaluation=is_evaluation):
                fact.is_only_input, fact.is_float = len(inputs) == 1, tensor.is_floating_point()
                fact.table = self._tables.get(internals.storage_id(tensor), 0)
                with internals.isolated():
                    extremes = torch.stack(tensor.detach().float().aminmax())
                    self.read_later(extremes, partial(self._inputs.with_range, fact, site))


@lru_cache(maxsize=1024)
def _has_noise_level(names: tuple[str, ...]) -> bool:
    return any(map(NOISE_LEVELS.fullmatch, names))
