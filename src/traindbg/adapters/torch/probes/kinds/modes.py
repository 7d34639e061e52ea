"""Looks at the mode in which a model is trained and evaluated."""

import sys
import weakref
from dataclasses import dataclass, replace
from functools import partial
from math import isfinite, prod
from typing import Any, NamedTuple

from torch import Tensor, nn

from traindbg.adapters.torch import internals
from traindbg.adapters.torch.probes.probe import Probe, is_plain
from traindbg.adapters.torch.taping.calls import BackwardPass, Call, Held, Result, batches_of, calls_behind, calls_of
from traindbg.adapters.torch.trees import named_tensors
from traindbg.conditions.diagnoses.evidence import EvaluatingLine, Evaluation, TrainingMode
from traindbg.core.records import EVAL_LOSS
from traindbg.runtime.frames import Place, Site, source_of, user_frame
from traindbg.runtime.models import Model, ModuleInfo
from traindbg.runtime.probes.facts import Mode

_SCORING_OPS = frozenset({"eq", "argmax", "max", "topk", "sub", "cross_entropy", "binary_cross_entropy"})
_MAX_SCORINGS, _MAX_SERIES, _MAX_LINE_CHANGES = 32, 8, 1000


def _mode_of(member: ModuleInfo, root: nn.Module) -> Mode:
    found = [(path, module) for path, module in root.named_modules(prefix=member.path) if _depends_on_mode(module)]
    layers = [(path, module.training, isinstance(module, internals.BatchNorm)) for path, module in found]
    return Mode.of(member.model.name, root.training, layers)


def _depends_on_mode(module: nn.Module) -> bool:
    if isinstance(module, internals.BatchNorm):
        return module.track_running_stats
    return isinstance(module, internals.Dropout) and module.p > 0


class TrainingModes(Probe):
    """Records the mode of each model that is called with gradients."""

    gives = (TrainingMode,)

    def start(self) -> None:
        self.on_inspected(self.torch_events.model_returned, self._returned)

    def _returned(self, member: ModuleInfo, module: nn.Module, call: Call, output: object) -> None:
        if call.requires_grad and member.model.weights and not self.job.buffer.is_crowded:
            mode = _mode_of(member, internals.unwrapped(module))
            self.record(None if mode.mode == "none" else mode.evidence(TrainingMode, call.place))


class _Source(NamedTuple):
    """The call of a model, under `no_grad`, that a result comes from."""

    mode: Mode
    place: Place
    call_number: int
    data: object  # What tells this evaluation from another: the part of the model, and the data.
    since: str = ""  # `difference` once a target has been subtracted, and `error` for losses yet to be averaged.


@dataclass
class _Scoring:
    """One way in which a model's results have been scored in this step."""

    source: _Source
    total: Tensor | None = None  # Of the losses, each weighted by its number of targets.
    weight: int = 0


class Evaluations(Probe):
    """Follows what a model returns under `no_grad`, to see whether it is scored, and records the mean loss."""

    gives = (Evaluation,)

    def start(self) -> None:
        self.on(self.torch_events.model_returned, self._model_returned)
        self.on_inspected(self.torch_events.model_returned, self._note_own_loss)
        self.on_inspected(self.torch_events.backward_begins, self._backward_begins)
        self._with_own_loss: weakref.WeakSet[Call] = weakref.WeakSet()
        self._own_loss_counts = True
        self._sources: weakref.WeakKeyDictionary[Call, _Source] = weakref.WeakKeyDictionary()
        self._modes: dict[tuple[ModuleInfo, bool], Mode] = {}
        self._inputs: dict[ModuleInfo, tuple[object, ...]] = {}
        self._repeated: set[str] = set()
        self._scorings: dict[tuple[object, ...], _Scoring] = {}
        self._series: dict[tuple[object, ...], str] = {}
        self._trained_at = Place()
        self._lines: weakref.WeakKeyDictionary[Model, tuple[Site | None, int]] = weakref.WeakKeyDictionary()
        self.on(self.events.trial_may_end, self._record_all)
        self.on(self.events.trial_began, lambda _: self._series.clear())

    def _note_own_loss(self, member: ModuleInfo, module: nn.Module, call: Call, output: Any) -> None:
        if call.requires_grad and _own_loss(output) is not None:
            self._with_own_loss.add(call)

    def _backward_begins(self, backward: BackwardPass, _: object) -> None:
        """A loss that the model returns and training passes over is not what an evaluation is about either."""
        self._trained_at = backward.place
        calls = calls_of(backward) if self._with_own_loss else []
        if makers := {call for call in calls if call in self._with_own_loss}:
            used = [*backward.roots, *(operand for call in calls for operand in call.operands)]
            self._own_loss_counts = any(
                type(each) is Result and each.call in makers and not each.shape for each in used
            )

    def _drop_losses_behind(self, backward: BackwardPass, _: object) -> None:
        """A pass that training draws on, such as a teacher's or a reference model's, has no evaluation loss."""
        if with_loss := [each for each in self._scorings.values() if each.total is not None]:
            numbers = {call.number for call in calls_of(backward)}
            for scoring in with_loss:
                if scoring.source.call_number in numbers:
                    scoring.total, scoring.weight = None, 0

    def _model_returned(self, member: ModuleInfo, module: nn.Module, call: Call, output: Any) -> None:
        if not member.model.weights:
            self._follow(call, type(module).__name__, vars(module), output)
        elif not (call.requires_grad or call.grad_enabled) and self.job.clock.driver != "calls":
            self._evaluated(member, module, call, output)

    def _evaluated(self, member: ModuleInfo, module: nn.Module, call: Call, output: Any) -> None:
        if not self._modes:
            self.on(self.torch_events.op_returned, self._op_returned)
            self.on(self.torch_events.backward_begins, self._drop_losses_behind)
            self.on(self.events.gradients_ready, self._record_all)
            self.on(self.events.job_ended, self._record_all)
        self._note_line(member, call.place.site)
        key = (member, module.training)
        mode = self._modes.get(key) or self._modes.setdefault(key, _mode_of(member, internals.unwrapped(module)))
        inputs = tuple(id(each.tensor) if isinstance(each, Held) else each.call.number for each in call.operands)
        if self._inputs.get(member, (None,))[1:] == inputs:  # Monte Carlo dropout: one input, many times.
            self._repeated.add(mode.model)
        self._inputs[member] = (call.operands, *inputs)
        self._sources[call] = source = _Source(mode, call.place, call.number, (member.path, _data_of(call)))
        if (loss := _own_loss(output)) is not None:
            samples = prod(call.operands[0].shape[:1]) if call.operands else 1
            self._score(source, "model", loss, samples * self._own_loss_counts)

    def _note_line(self, member: ModuleInfo, site: Site | None) -> None:
        """For `diff`. A model whose line keeps changing has none in the end."""
        known, changes = self._lines.get(member.model, (None, 0))
        if site != known and changes <= _MAX_LINE_CHANGES and not member.path:
            self._lines[member.model] = site, changes + 1
            source = source_of(site) if changes < _MAX_LINE_CHANGES else None
            number = max(self.job.buffer.calls.get(member.output, 0) - 1, 0)
            self.record(EvaluatingLine(member.model.name, "", self.job.clock.step, call=number, source=source))

    def _op_returned(self, call: Call, _: object, returned: Any) -> None:
        self._follow(call, call.name, call.kwargs, returned)

    def _follow(self, call: Call, name: str, settings: dict[str, Any], returned: Any) -> None:
        results = () if call.requires_grad else (each.call for each in call.operands if type(each) is Result)
        if (source := next(filter(None, map(self._sources.get, results)), None)) is None:
            return
        if source.since == "difference" and name in ("pow", "square", "abs"):
            self._sources[call] = source._replace(since="error")
        elif source.since:
            if source.since == "error" and name in ("mean", "sum") and call.is_scalar:
                self._score(source, call.place.site, returned, prod(call.operands[0].shape), is_sum=name == "sum")
        elif "loss" in name.lower() or "entropy" in name.lower():
            targets = prod(call.operands[min(len(call.operands), 2) - 1].shape)
            if call.is_scalar:
                self._score(source, call.place.site, returned, targets, is_sum=settings.get("reduction") == "sum")
            else:  # Unless they are averaged next, they may be a reference model's log-probabilities.
                self._score(source, None, None, 0)
                self._sources[call] = source._replace(since="error")
        elif name in _SCORING_OPS:
            self._score(source, None, None, 0)
            if name == "sub":
                self._sources[call] = source._replace(since="difference")
        else:
            self._sources[call] = source

    def _score(self, source: _Source, where: object, loss: Any, targets: int, *, is_sum: bool = False) -> None:
        key = source.mode.model, source.data, where, source.mode.mode
        if key not in self._scorings and len(self._scorings) >= _MAX_SCORINGS:
            return
        scoring = self._scorings.setdefault(key, _Scoring(source))
        scoring.source = scoring.source._replace(call_number=source.call_number)
        if targets and is_plain(loss) and (scoring.total is None or scoring.total.device == loss.device):
            with internals.isolated():
                total = loss.float().mean() * (1 if is_sum else targets)
                scoring.total = total if scoring.total is None else scoring.total + total
            scoring.weight += targets

    def _record_all(self, _: object = None) -> None:
        self.torch_events.op_returned.unsubscribe(self._op_returned)
        self.torch_events.backward_begins.unsubscribe(self._drop_losses_behind)
        self.events.gradients_ready.unsubscribe(self._record_all)
        for key, scoring in self._scorings.items():
            mode, place = scoring.source.mode, scoring.source.place
            fact = mode._replace(mode="mixed" if mode.model in self._repeated else mode.mode).evidence(
                Evaluation, place
            )
            if place.library is not None and place.user == self._trained_at.user:
                fact.trainer_source = source_of(place.library)
            if scoring.total is not None and (series := self._series_of(key[:3])) is not None:
                self.read_later(scoring.total, partial(self._with_loss, replace(fact, series=series), scoring.weight))
            else:
                self.record(fact)
        self._modes, self._inputs, self._repeated, self._scorings = {}, {}, set(), {}

    def _series_of(self, key: tuple[object, ...]) -> str | None:
        if key not in self._series and (number := len(self._series) + 1) <= _MAX_SERIES:
            self._series[key] = EVAL_LOSS + f"#{number}" * (number > 1)
        return self._series.get(key)

    def _with_loss(self, fact: Evaluation, weight: int, total: Any) -> Evaluation:
        self.job.buffer.add_scalar(fact.series, loss := float(total) / weight)
        return replace(fact, value=loss if isfinite(loss) else None)


def _data_of(call: Call) -> object:
    """The length of the loader's dataset, or else the lines of the user's code that led here."""
    for batch in batches_of([call, *calls_behind(call.operands[:1], lambda each: each.kind == "op")[:8]]):
        return batch.available
    lines, frame = list[object](), user_frame(sys._getframe())
    while frame is not None and len(lines) < 4:
        lines.append((frame.f_code.co_name, frame.f_lasti))
        frame = user_frame(frame.f_back)
    return tuple(lines)


def _own_loss(output: Any) -> Tensor | None:
    """What a model returns as `loss`, or as the only scalar of a pair such as `logits, loss`."""
    named = [] if isinstance(output, Tensor) else named_tensors(output)
    scalars = [(name, each) for name, each in named[:8] if is_plain(each) and each.dim() == 0]
    is_paired = len(scalars) == 1 and type(output) is tuple and len(output) == 2
    return next((each for name, each in scalars if name == ".loss" or is_paired), None)
