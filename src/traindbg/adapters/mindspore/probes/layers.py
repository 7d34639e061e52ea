"""Looks at layers' units, inputs and modes, on inspected steps."""

from typing import Any

import numpy as np
from mindspore import mint, nn

from traindbg.adapters.mindspore import internals
from traindbg.adapters.mindspore.job import Call
from traindbg.adapters.mindspore.probes.probe import Probe, floats_of
from traindbg.conditions.diagnoses.evidence import InputSize, Saturation, SilentUnits, TrainingMode
from traindbg.runtime.models import Model, ModuleInfo, weights_of
from traindbg.runtime.probes.facts import SIGMOID_LIMIT, TANH_LIMIT, Mode, input_size
from traindbg.runtime.probes.silence import LiveLayers, silent_units

_UNITS_LAST = ("Linear", "LayerNorm")
_UNITS_SECOND = ("Conv", "BatchNorm", "GroupNorm")
_FIRST_LAYERS = ("Linear", "Conv", "RNN", "LSTM", "GRU")
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, mint.nn.Dropout)


def _units_axis(member: ModuleInfo) -> int:
    return 1 if member.kind.startswith(_UNITS_SECOND) and vars(member.module()).get("format") != "NHWC" else -1


def _other_axes(values: Any, axis: int) -> tuple[int, ...]:
    return tuple(each for each in range(values.ndim) if each != axis % values.ndim)


class Units(Probe):
    """Finds the units that are never above 0 in a batch, and the outputs of tanh and sigmoid at their limits."""

    gives = (SilentUnits, Saturation)

    def start(self) -> None:
        self._seen: set[ModuleInfo] = set()
        self._live = LiveLayers(self)
        self.on_inspected(self.events.module_returned, self._returned)

    def begin_inspection(self) -> None:
        self._seen.clear()
        self._live.refresh()

    def _returned(self, member: ModuleInfo, args: object, kwargs: object, output: Any) -> None:
        kind = member.kind
        is_layer = kind.startswith((*_UNITS_LAST, *_UNITS_SECOND)) and member not in self._live
        if not (is_layer or kind in ("Tanh", "Sigmoid")) or member in self._seen or not internals.records_graph():
            return
        if (values := floats_of(output)) is None or values.ndim < 2:
            return
        self._seen.add(member)
        if is_layer:
            self.record(silent_units(member, values.max(_other_axes(values, _units_axis(member)))))
        else:
            at_limit = abs(values) > TANH_LIMIT if kind == "Tanh" else abs(values - 0.5) > SIGMOID_LIMIT
            share = np.count_nonzero(at_limit) / values.size
            self.record(Saturation(member.model.name, member.path, share, kind.lower()))


class FirstInputs(Probe):
    """Measures the features that the first layer with weights of each model gets."""

    gives = (InputSize,)

    def start(self) -> None:
        self._fed: dict[Model, tuple[ModuleInfo, Any] | None] = {}
        self.on_inspected(self.events.module_returned, self._returned)
        self.on_inspected(self.cell_events.model_returned, self._model_returned)

    def begin_inspection(self) -> None:
        self._fed.clear()

    def _returned(self, member: ModuleInfo, args: tuple[Any, ...], kwargs: object, output: Any) -> None:
        weights = vars(member.module()).get(internals.PARAMETERS)
        if member.model in self._fed or not (weights and self.is_close_look_due and internals.records_graph()):
            return
        self._fed[member.model] = None
        data = floats_of(args[0]) if args and member.kind.startswith(_FIRST_LAYERS) else None
        if (
            data is None
            or data.ndim < 2
            or not any(each is not None and each.requires_grad for each in weights.values())
        ):
            return
        behind = internals.nodes_behind(args[:1])
        if not any(internals.leaf_key(each) in behind for model in self.job.models for _, each in weights_of(model)):
            with np.errstate(all="ignore"):
                sizes = np.sqrt(np.square(data).mean(_other_axes(data, _units_axis(member))))
            self._fed[member.model] = member, np.append(sizes, abs(data).max())

    def _model_returned(self, member: ModuleInfo, call: Call, output: object, trains: bool) -> None:
        if (fed := self._fed.get(member.model)) is not None:
            self._fed[member.model] = None
            self.record(input_size(fed[0], call.place.site, fed[1]))


def mode_of(member: ModuleInfo) -> Mode:
    layers = []
    for each in member.model.members.values():
        cell, is_norm = each.module(), each in member.model.norms
        if not (is_norm or isinstance(cell, _DROPOUTS)) or not f"{each.path}.".startswith(
            f"{member.path}.".lstrip(".")
        ):
            continue
        settings = vars(cell)
        if is_norm:
            depends = settings.get("use_batch_statistics") is None and settings.get("track_running_stats", True)
        else:
            depends = settings.get("keep_prob", 1) < 1 if settings.get("p") is None else settings["p"] > 0
        if depends:
            layers.append((each.path, settings["training"], is_norm))
    return Mode.of(member.model.name, vars(member.module())["training"], layers)


class TrainingModes(Probe):
    """Records the mode of each model that is called with gradients."""

    gives = (TrainingMode,)

    def start(self) -> None:
        self.on_inspected(self.cell_events.model_returned, self._returned)

    def _returned(self, member: ModuleInfo, call: Call, output: object, trains: bool) -> None:
        if trains and member.model.weights and not self.job.buffer.is_crowded:
            mode = mode_of(member)
            self.record(None if mode.mode == "none" else mode.evidence(TrainingMode, call.place))
