"""Looks at the targets that reach the loss, and at the token ids that reach the model. On inspected steps."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from traindbg.adapters.torch import internals
from traindbg.adapters.torch.probes.arguments import named_inputs
from traindbg.adapters.torch.probes.loss_heads import LossHead, call_of, has_weights, loss_heads
from traindbg.adapters.torch.probes.probe import Probe, is_dense
from traindbg.adapters.torch.taping.calls import BackwardPass, Call, batches_of, calls_behind, calls_of
from traindbg.conditions.diagnoses.data_evidence import (
    BatchTargets,
    ClassCounts,
    Fit,
    LooseTargets,
    MicroBatch,
    TokenTargets,
)
from traindbg.conditions.diagnoses.evidence import Evidence
from traindbg.conditions.diagnoses.tokens import Sequences, line_up
from traindbg.core.op_names import node_op_name
from traindbg.core.records import Source
from traindbg.runtime.frames import source_of
from traindbg.runtime.models import Model, ModuleInfo
from traindbg.runtime.probes.facts import sample_targets

MAX_PASSES = 16  # In one step.
MAX_TOKENS = 1 << 18  # In one pass.
_MAX_HEADS, _MAX_INPUTS, _MAX_SAMPLES, _MAX_NODES = 4, 4, 8192, 20_000
_MAX_COUNTED_CLASSES = 32
_CAUSAL_CLASS = re.compile("Causal|LMHead|GPT")
_NOT_IDS = re.compile("mask|label|target|pos|type|segment")
_MOVES_POSITIONS = frozenset({"roll", "constant_pad_nd", "flip", "convolution"})


@dataclass
class _Ids:
    """Token ids that a model got in the present pass."""

    model: Model
    tensor: Tensor
    pad: int | None = None
    was_embedded: bool = False
    keeps_positions: bool = True  # Every linear layer since has had one row for each.


@dataclass
class _Forward:
    """What the calls since the last backward pass have shown."""

    ids: list[_Ids] = field(default_factory=list)
    mask: Tensor | None = None
    recurrences: list[bool] = field(default_factory=list)  # Whether each looks both ways.
    has_causal_mask: bool = False


class Targets(Probe):
    """Reads each loss term's targets as a backward pass begins, and learns from that pass which of them count."""

    gives = (Fit, LooseTargets, BatchTargets, ClassCounts, TokenTargets, MicroBatch)

    def start(self) -> None:
        self._forward = _Forward()
        self._passes = 0
        self._causal: dict[str, bool] = {}  # By model.
        self._after_pass: list[Callable[[], None]] = []
        self.on_inspected(self.events.module_returned, self._module_returned)
        self.on_inspected(self.torch_events.model_returned, self._model_returned)
        self.on_inspected(self.torch_events.backward_begins, self._backward_begins)
        self.on_inspected(self.torch_events.backward_ended, self._backward_ended)

    def begin_inspection(self) -> None:
        self._forward, self._passes, self._after_pass = _Forward(), 0, []

    def _module_returned(self, member: ModuleInfo, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        forward, kind = self._forward, member.kind
        if not (forward.ids or kind == "Embedding") or not torch.is_grad_enabled():
            return
        if kind == "Embedding" and args:
            self._note_ids(member.model, args[0], vars(member.module()).get("padding_idx"), was_embedded=True)
        elif kind == "Linear" and isinstance(output, Tensor) and not output.is_nested:
            for ids in forward.ids:
                ids.keeps_positions &= prod(output.shape[:-1]) == ids.tensor.numel()
        elif kind in ("RNN", "LSTM", "GRU"):
            forward.recurrences.append(bool(vars(member.module()).get("bidirectional")))
        elif kind == "MultiheadAttention":
            mask = kwargs.get("attn_mask")
            forward.has_causal_mask |= kwargs.get("is_causal") is True or (isinstance(mask, Tensor) and mask.dim() == 2)

    def _model_returned(self, member: ModuleInfo, module: nn.Module, call: Call, _: object) -> None:
        if not (call.requires_grad and member.model.weights):
            return
        for name, tensor in named_inputs(module, call):
            if name.endswith("attention_mask") and is_dense(tensor) and tensor.dim() == 2:
                self._forward.mask = tensor
            elif not _NOT_IDS.search(name):  # Compiled code hides its embedding.
                self._note_ids(member.model, tensor, None, was_embedded=False)

    def _note_ids(self, model: Model, tensor: Any, pad: int | None, *, was_embedded: bool) -> None:
        known = self._forward.ids
        is_ids = is_dense(tensor) and tensor.dtype in (torch.int64, torch.int32) and tensor.dim() in (1, 2)
        is_new = all(each.tensor is not tensor for each in known)
        if is_ids and is_new and tensor.numel() <= MAX_TOKENS and len(known) < _MAX_INPUTS:
            known.append(_Ids(model, tensor, pad, was_embedded))

    def _backward_begins(self, backward: BackwardPass, roots: Sequence[Tensor]) -> None:
        forward, self._forward = self._forward, _Forward()
        self._passes += 1
        if not backward.accumulates or len(roots) != 1 or self._passes > MAX_PASSES:
            return
        calls = calls_of(backward)
        models = [call for call in calls_behind(backward.roots, lambda each: each.requires_grad) if has_weights(call)]
        trained = models[0] if models else None
        has_idle_model = sum(map(has_weights, calls)) > max(len(models), 1)
        model = self.model_of(trained.function()) if trained else None
        with internals.isolated():
            heads, is_whole = loss_heads(roots[0], calls)
            for head in heads[:_MAX_HEADS]:
                call = call_of(head.node, calls)
                source = source_of((call or backward).place.site)
                # What another pass of a model gave, as in temporal differences, is no ground truth.
                is_bootstrapped = head.form == "regression" and has_idle_model
                if is_bootstrapped or (head.form == "regression" and (head.is_weighted or not is_whole or heads[1:])):
                    self.record(LooseTargets(model, text="model" if is_bootstrapped else "mixed"))
                if not (head.is_weighted or is_bootstrapped) and (fit := head.fit()) is not None:
                    classes = head.prediction.shape[1] if head.form in ("classes", "soft") else 0
                    fact = Fit(model, is_whole=is_whole and len(heads) == 1, classes=classes)
                    self.read_later(fit, partial(_fit, fact))
                if self._passes == len(heads) == 1 and is_whole and self.is_close_look_due:
                    self._count_classes(head, ClassCounts(model, source=source))
                if head is heads[0] and trained is not None and not is_bootstrapped:
                    self._read_sample_targets(head, trained, model, calls, source)
                if head.form == "classes" and head.target is not None and head.target.numel() <= MAX_TOKENS:
                    is_only = sum(each.form == "classes" for each in heads) == 1
                    is_inside = call is not None and has_weights(call)
                    tokens = TokenTargets(model, is_only_term=is_only, is_inside=is_inside, source=source)
                    self._read_class_targets(head, forward, tokens, roots[0])

    def _backward_ended(self, *_: object) -> None:
        waiting, self._after_pass = self._after_pass, []
        if waiting:
            with internals.isolated():
                for read in waiting:
                    read()

    def _count_classes(self, head: LossHead, fact: ClassCounts) -> None:
        if head.target is None or head.is_weighted:
            return
        if head.form == "classes" and (classes := head.prediction.shape[1]) <= _MAX_COUNTED_CLASSES:
            predicted, target = head.prediction.argmax(1), torch.where(head.counted, head.target, -1)
        elif head.form in ("logits", "probabilities") and head.target.shape[1:2] in ((), (1,)):
            classes, predicted, target = 2, head.prediction > 0.5 * (head.form == "probabilities"), head.target > 0.5
        else:
            return
        stride = target.numel() // _MAX_SAMPLES | 1
        pair = torch.stack([each.flatten()[::stride].long() for each in (predicted, target)])
        self.read_later(pair, partial(_class_counts, fact, classes))

    def _read_sample_targets(
        self, head: LossHead, trained: Call, model: str | None, calls: list[Call], source: Source | None
    ) -> None:
        target = head.target.argmax(1) if head.form == "soft" and head.target is not None else head.target
        if target is None or target.numel() > _MAX_SAMPLES or head.is_weighted:
            return
        if any(operand.shape[:1] == (target.numel(),) for operand in trained.operands):
            first = next(iter(batches_of(calls).values()), None)
            fact = BatchTargets(model, source=source_of(first.place.site) if first else source)
            self.read_later(target.flatten().clone(), partial(sample_targets, fact))

    def _read_class_targets(self, head: LossHead, forward: _Forward, fact: TokenTargets, root: Tensor) -> None:
        """The gradient that comes to the term says what each target weighs, whatever mask or divisor follows."""
        if self.job.scope.compiles_backward:
            return
        assert head.target is not None
        target, counted, reduction = head.target.flatten().clone(), head.counted.flatten(), head.reduction
        inputs = [each for each in forward.ids if each.tensor.numel() >= len(target) > each.tensor.numel() // 2]
        inputs = inputs if self.is_close_look_due else []
        sequences = [self._sequences(each, forward, root) for each in inputs]
        tensors = [each.tensor.clone() for each in inputs] + (
            [forward.mask != 0] if inputs and forward.mask is not None else []
        )
        gradients: list[Tensor | None] = []
        handle = head.node.register_prehook(lambda given: gradients.append(given[0]))

        def read() -> None:
            handle.remove()
            if gradients and is_dense(gradient := gradients[0]):
                interpret = partial(_class_targets, fact, sequences, reduction)
                self.read_all_later([target, counted, gradient.detach().flatten(), *tensors], interpret)

        self._after_pass.append(read)

    def _sequences(self, ids: _Ids, forward: _Forward, root: Tensor) -> Sequences:
        """All but the arrays, which come later."""
        modules = [module for member in ids.model.members.values() if (module := member.module()) is not None]
        configs = (getattr(vars(module).get("config"), "__dict__", {}) for module in islice(modules, 8))
        config = next((each for each in configs if "eos_token_id" in each or "pad_token_id" in each), {})
        end, pad = config.get("eos_token_id"), config.get("pad_token_id")
        ends = [each for each in (end if isinstance(end, list | tuple) else [end]) if type(each) is int]
        if ids.model.name not in self._causal:
            self._causal[ids.model.name] = _is_causal(modules, forward, ids, root)
        is_causal = self._causal[ids.model.name] and ids.keeps_positions
        return Sequences(np.empty(0), None, pad if type(pad) is int else ids.pad, ends, is_causal)


def _is_causal(modules: list[nn.Module], forward: _Forward, ids: _Ids, root: Tensor) -> bool:
    """Whether each position's output is made from its own token and earlier ones. In doubt, no."""
    is_declared = any(
        _CAUSAL_CLASS.search(type(each).__name__) or vars(each).get("is_causal") is True for each in modules
    )
    has_attention, has_mask = False, forward.has_causal_mask
    for node in islice(internals.nodes_behind([root.grad_fn]), _MAX_NODES):
        op = node_op_name(node.name())
        if op == "cat" and len(internals.node_shape(node)) == 3 and internals.saved(node, "dim") in (0, 1, -2):
            return False  # It puts a first state or a prefix before the tokens.
        if op in _MOVES_POSITIONS and not is_declared:
            return False
        has_attention |= op in ("softmax", "scaled_dot_product_attention")
        if op == "scaled_dot_product_attention":
            has_mask |= internals.saved(node, "is_causal") is True
        elif op == "masked_fill" and isinstance(mask := internals.saved(node, "mask"), Tensor) and mask.dim() > 1:
            has_mask |= mask.numel() == mask.shape[-1] ** 2 and mask.shape[-1] == mask.shape[-2]
    if is_declared:
        return True
    return ids.was_embedded and forward.recurrences in ([], [False]) and (has_mask or not has_attention)


def _fit(fact: Fit, values: Any) -> Fit | None:
    if not (np.isfinite(values).all() and values[2]):
        return None
    return replace(fact, value=float(values[0]), mismatched=float(values[1]))


def _class_targets(
    fact: TokenTargets, sequences: list[Sequences], reduction: int, *arrays: Any
) -> list[Evidence | None]:
    targets, counted, gradient, *inputs = arrays
    if not np.isfinite(gradient).all():  # The loss scale is too high for now.
        return []
    counted = (counted != 0) & (gradient != 0)
    weight = abs(gradient[0]) if reduction == 1 else (np.abs(gradient) * counted).sum()
    mask = inputs[-1] != 0 if len(inputs) > len(sequences) else None
    given = [replace(each, ids=np.atleast_2d(ids), mask=mask) for each, ids in zip(sequences, inputs, strict=False)]
    if (tokens := line_up(targets, counted, given)) is not None:
        tokens = replace(
            tokens, model=fact.model, is_only_term=fact.is_only_term, is_inside=fact.is_inside, source=fact.source
        )
    batch = MicroBatch(fact.model, value=int(counted.sum()), weight=float(weight), source=fact.source)
    return [tokens, batch if fact.is_only_term else None]


def _class_counts(fact: ClassCounts, classes: int, pair: Any) -> ClassCounts:
    counted = pair[:, pair[1] >= 0].clip(0, classes - 1)
    predicted, targets = (np.bincount(each, minlength=classes).tolist() for each in counted)
    return replace(fact, targets=targets, predicted=predicted)
