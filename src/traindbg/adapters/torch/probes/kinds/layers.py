"""Looks at layers' units and inputs, on inspected steps."""

from __future__ import annotations

from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from traindbg.adapters.torch import internals
from traindbg.adapters.torch.probes.probe import Interpret, Probe, is_plain, trained_output
from traindbg.conditions.diagnoses.evidence import InputSize, Saturation, SilentUnits
from traindbg.runtime.models import Model, ModuleInfo
from traindbg.runtime.probes.facts import SIGMOID_LIMIT, TANH_LIMIT, input_size
from traindbg.runtime.probes.silence import LiveLayers, silent_units

# Each function's slope where it is half a percent of its range from a limit.
_FLAT_SLOPE = {"tanh": 0.02, "sigmoid": 0.005}
_UNITS_LAST = (nn.Linear, nn.LayerNorm)
_UNITS_SECOND = (nn.Conv1d, nn.Conv2d, nn.Conv3d, internals.BatchNorm, nn.GroupNorm)
_FIRST_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.RNNBase, nn.RNNCellBase)


class _LayerProbe(Probe):
    """Looks at the first call with gradients of each module of some classes."""

    classes: ClassVar[tuple[type, ...]]

    def start(self) -> None:
        self._seen: set[ModuleInfo] = set()
        self.on_inspected(self.events.module_returned, self._returned)

    def begin_inspection(self) -> None:
        self._seen.clear()

    def look(self, member: ModuleInfo, module: Any, output: Tensor) -> None:
        raise NotImplementedError

    def _returned(self, member: ModuleInfo, args: object, kwargs: object, output: Any) -> None:
        module = member.module()
        if (
            isinstance(module, self.classes)
            and member not in self._seen
            and (output := trained_output(output)) is not None
        ):
            self._seen.add(member)
            with internals.isolated():
                self.look(member, module, output.detach())


class Silence(_LayerProbe):
    """Finds the units that are never above 0 in a batch."""

    gives, classes = (SilentUnits,), (*_UNITS_LAST, *_UNITS_SECOND)

    def start(self) -> None:
        super().start()
        self._live = LiveLayers(self)

    def begin_inspection(self) -> None:
        super().begin_inspection()
        self._live.refresh()

    def _returned(self, member: ModuleInfo, args: object, kwargs: object, output: Any) -> None:
        if member not in self._live:
            super()._returned(member, args, kwargs, output)

    def look(self, member: ModuleInfo, module: Any, output: Tensor) -> None:
        if (dims := output.dim()) > 1:
            others = list(range(dims - 1)) if isinstance(module, _UNITS_LAST) else [0, *range(2, dims)]
            self.read_later(output.amax(others), partial(silent_units, member))


class SaturatedModules(_LayerProbe):
    """Counts the outputs of tanh and sigmoid modules that are at their limits."""

    gives, classes = (Saturation,), (nn.Tanh, nn.RNN, nn.Sigmoid)

    def look(self, member: ModuleInfo, module: Any, output: Tensor) -> None:
        everywhere = torch.ones_like(output, dtype=torch.bool)
        if isinstance(module, nn.Sigmoid):
            self.read_later(*_saturated(member, "sigmoid", (output - 0.5).abs() > SIGMOID_LIMIT, everywhere))
        elif isinstance(module, nn.Tanh) or module.nonlinearity == "tanh":
            self.read_later(*_saturated(member, "tanh", output.abs() > TANH_LIMIT, everywhere))


def flat_slope(member: ModuleInfo, function: str, passed: Tensor, received: Tensor) -> tuple[Tensor, Interpret]:
    """For a function that is no module, and whose values are out of sight: its gradients show its slope."""
    return _saturated(member, function, passed.abs() < _FLAT_SLOPE[function] * received.abs(), received != 0)


def _saturated(member: ModuleInfo, function: str, at_limit: Tensor, counted: Tensor) -> tuple[Tensor, Interpret]:
    def interpret(counts: Any) -> Saturation | None:
        share = float(counts[0] / max(counts[1], 1))
        return Saturation(member.model.name, member.path, share, function)

    return torch.stack([at_limit.count_nonzero(), counted.count_nonzero()]), interpret


class FirstInputs(Probe):
    """Measures the features that the first layer with weights of each model gets."""

    gives = (InputSize,)

    def start(self) -> None:
        self._fed: set[Model] = set()
        self.on_inspected(self.events.module_returned, self._returned)

    def begin_inspection(self) -> None:
        self._fed.clear()

    def _returned(self, member: ModuleInfo, args: tuple[Any, ...], kwargs: object, output: Any) -> None:
        if member.model in self._fed or not self.is_close_look_due:
            return
        module, call = member.module(), self.job.scope.call
        weights = vars(module).get(internals.PARAMETERS) if trained_output(output) is not None else None
        if not weights:
            return
        self._fed.add(member.model)
        is_data = isinstance(module, _FIRST_LAYERS) and args and is_plain(args[0]) and not args[0].requires_grad
        if is_data and any(weight is not None and weight.requires_grad for weight in weights.values()):
            with internals.isolated():
                data = args[0].float()
                axis = data.dim() - 1 - len(getattr(module, "kernel_size", ()))
                features = data.movedim(axis, 0).reshape(data.shape[axis], -1)
                sizes = torch.linalg.vector_norm(features, dim=1) / features.shape[1] ** 0.5
                values = torch.cat([sizes, torch.linalg.vector_norm(data, float("inf"))[None]])
            self.read_later(values, partial(input_size, member, call.place.site if call else None))
