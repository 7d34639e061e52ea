"""Looks at what MindSpore's loss cells are given, in training and in evaluations."""

import math
import sys
import weakref
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from mindspore import nn

from traindbg.adapters.mindspore import internals
from traindbg.adapters.mindspore.framework import Array, readable, scalar_of, tensors_in
from traindbg.adapters.mindspore.job import Call, Pass
from traindbg.adapters.mindspore.probes.layers import mode_of
from traindbg.adapters.mindspore.probes.probe import Probe, floats_of
from traindbg.conditions.diagnoses.data_evidence import BatchTargets, Fit, LooseTargets
from traindbg.conditions.diagnoses.evidence import BroadcastInLoss, Evaluation, LossOps, ProbabilitiesInLoss
from traindbg.core.records import EVAL_LOSS
from traindbg.runtime.frames import place_of, source_of
from traindbg.runtime.framework import Tensor
from traindbg.runtime.models import ModuleInfo
from traindbg.runtime.probes.facts import sample_targets

CLASS_LOSSES = ("CrossEntropyLoss", "SoftmaxCrossEntropyWithLogits")
_LOGITS = (*CLASS_LOSSES, "BCEWithLogitsLoss")
_REGRESSIONS = ("MSELoss", "L1Loss", "MAELoss", "SmoothL1Loss", "HuberLoss", "RMSELoss")
_RESHAPES = ("reshape", "squeeze", "transpose", "cast", "flatten")
_MAX_ELEMENTS, _MAX_SAMPLES, _MAX_SERIES = 1 << 20, 8192, 8


def _maker_of(tensor: Tensor) -> str | None:
    node = internals.node_of(tensor)
    while node is not None and (name := internals.op_name(node.name())) in _RESHAPES:
        node = node.next_functions[0][0]
    return None if node is None else name


def _fit(kind: str, scores: Array, targets: Array, ignored: int) -> Fit | None:
    """The mean loss, and what it would be over all pairs of a prediction and a target."""
    if kind in _REGRESSIONS and scores.shape == targets.shape:
        mismatched = np.square(scores - targets.mean(0)).mean() + targets.var(0).mean()
        return Fit(value=float(np.square(scores - targets).mean()), mismatched=float(mismatched))
    if kind not in CLASS_LOSSES or scores.ndim != 2 or targets.shape != scores.shape[:1] or targets.dtype.kind == "f":
        return None
    counted = (targets >= 0) & (targets < scores.shape[1]) & (targets != ignored)
    scores, targets = scores[counted], targets[counted]
    if not len(targets):
        return None
    scores = scores - scores.max(1, keepdims=True)
    losses = np.log(np.exp(scores).sum(1, keepdims=True)) - scores
    own, mismatched = losses[np.arange(len(targets)), targets].mean(), losses.mean(0)[targets].mean()
    return Fit(value=float(own), mismatched=float(mismatched), classes=scores.shape[1])


class Targets(Probe):
    """Reads the predictions and targets of each loss cell, on inspected steps."""

    gives = (Fit, LooseTargets, BatchTargets, LossOps, ProbabilitiesInLoss, BroadcastInLoss)

    def start(self) -> None:
        self._fits: list[tuple[Fit, float | None]] = []  # With the cell's own result.
        self._trained: tuple[str, int] | None = None  # The model, and the rows of its input.
        self._has_idle_model = False
        self.on_inspected(self.events.module_returned, self._returned)
        self.on_inspected(self.cell_events.model_returned, self._model_returned)
        self.on_inspected(self.cell_events.backward_begins, self._backward_begins)

    def begin_inspection(self) -> None:
        self._fits, self._trained, self._has_idle_model = [], None, False

    def _model_returned(self, member: ModuleInfo, call: Call, output: object, trains: bool) -> None:
        if member.model.weights:
            self._has_idle_model |= self._trained is not None or not trains
            shape = next((each.shape for each in tensors_in(call.args)), ())
            self._trained = member.model.name, shape[0] if shape else 0

    def _returned(self, member: ModuleInfo, args: tuple[Any, ...], kwargs: object, output: Any) -> None:
        kind = member.kind
        if kind not in (*_LOGITS, *_REGRESSIONS) or len(args) < 2 or not internals.records_graph():
            return
        cell: Any = member.module()
        scores, targets = floats_of(args[0]), readable(args[1])
        if scores is None or targets is None or not internals.is_mindspores(type(cell).construct):
            return
        model, rows = self._trained or (member.model.name, 0)
        source = source_of(place_of(sys._getframe()).site)
        self.record(LossOps(model, text=kind if kind in _LOGITS else ""))
        maker = _maker_of(args[0]) if kind in _LOGITS else None
        if maker == "softmax" or (maker == "sigmoid" and kind not in CLASS_LOSSES):
            self.record(ProbabilitiesInLoss(model, op=kind, source=source, maker=maker or ""))
        if kind in _REGRESSIONS and scores.size == targets.size > 1 and scores.shape != targets.shape:
            shapes, whole = [list(scores.shape), list(targets.shape)], np.broadcast_shapes(scores.shape, targets.shape)
            if math.prod(whole) > scores.size:
                self.record(BroadcastInLoss(model, op=kind, source=source, shapes=shapes, to=list(whole)))
        if kind in _REGRESSIONS and self._has_idle_model:  # What another pass of a model gave is no ground truth.
            self.record(LooseTargets(model, text="model"))
            return
        if targets.size == rows <= _MAX_SAMPLES:
            self.record(sample_targets(BatchTargets(model, source=source), targets.astype(np.float64).ravel()))
        if scores.size <= _MAX_ELEMENTS and targets.ndim and (targets != targets[:1]).any():
            with np.errstate(all="ignore"):
                fit = _fit(kind, scores, targets, vars(cell).get("ignore_index", -1))
            if fit is not None and math.isfinite(fit.mismatched + (fit.value or 0.0)):
                self._fits.append((replace(fit, model=model), scalar_of(output)))

    def _backward_begins(self, this: Pass, _: object) -> None:
        for fit, loss in self._fits:
            is_whole = loss is not None and this.loss is not None and math.isclose(loss, this.loss, rel_tol=1e-4)
            self.record(replace(fit, is_whole=is_whole and len(self._fits) == 1))
            if not (fit.classes or is_whole):
                self.record(LooseTargets(fit.model, text="mixed"))
        self.begin_inspection()


@dataclass
class _Scoring:
    """One model's losses on one set of data, in this step."""

    fact: Evaluation
    total: float = 0.0
    rows: int = 0


class Evaluations(Probe):
    """Sees whether what a model returns without gradients goes into a loss cell, and records the mean loss."""

    gives = (Evaluation,)

    def start(self) -> None:
        self._latest: tuple[ModuleInfo, Call, weakref.ref[Tensor]] | None = None
        self._trained_on: list[weakref.ref[Tensor]] = []
        self._scorings: dict[tuple[object, ...], _Scoring] = {}
        self._series: dict[tuple[object, ...], str] = {}
        self.on(self.cell_events.model_returned, self._returned)
        self.on(self.events.job_ended, self._record_all)

    def _returned(self, member: ModuleInfo, call: Call, output: Any, trains: bool) -> None:
        latest, self._latest = self._latest, None
        if trains:
            if member.model.weights:
                self._trained_on = list(map(weakref.ref, tensors_in(call.args)[:1]))
            if self._scorings:
                self._record_all(None)
        elif member.model.weights and self.job.clock.driver != "calls":
            inputs, outputs = tensors_in(call.args)[:1], tensors_in(output)[:1]
            # A job that only logs its loss runs the training batch again.
            if outputs and not any(each() is given for each in self._trained_on for given in inputs):
                self._latest = member, replace(call, args=(), kwargs={}), weakref.ref(outputs[0])
        elif latest is not None and isinstance(member.module(), nn.LossBase) and call.args:
            model, evaluation, scores = latest
            if id(scores()) == id(call.args[0]) and (shape := call.args[0].shape):
                self._score(model, evaluation, member, shape[0], scalar_of(output))

    def _score(self, model: ModuleInfo, call: Call, loss: ModuleInfo, rows: int, value: float | None) -> None:
        key = model.model.name, call.batch.available if call.batch else call.place.site, loss.kind
        if key not in self._series and (number := len(self._series) + 1) <= _MAX_SERIES:
            self._series[key] = EVAL_LOSS + f"#{number}" * (number > 1)
        if key in self._series and key not in self._scorings:
            fact = mode_of(model).evidence(Evaluation, call.place)
            self._scorings[key] = _Scoring(replace(fact, series=self._series[key]))
        if value is not None and (scoring := self._scorings.get(key)) is not None:
            scoring.total += value * (rows if vars(loss.module()).get("average", True) else 1)
            scoring.rows += rows

    def _record_all(self, _: object) -> None:
        for scoring in self._scorings.values():
            if scoring.rows:
                self.job.buffer.add_scalar(scoring.fact.series, loss := scoring.total / scoring.rows)
                scoring.fact.value = loss if math.isfinite(loss) else None
            self.record(scoring.fact)
        self._scorings = {}
