"""Names the value, the table and the sample of an index or a label that is out of range."""

import sys
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from traindbg.adapters.torch import internals
from traindbg.adapters.torch.health.batches import (
    NO_SAMPLES,
    Samples,
    batch_of,
    held_tensors,
    indices_of,
    longest_samples,
    picked_rows,
    samples_with_values,
)
from traindbg.adapters.torch.health.failed_ops import FailedOp
from traindbg.adapters.torch.job import TorchJob
from traindbg.adapters.torch.taping.calls import Batch, Call, batches_of
from traindbg.adapters.torch.taping.rows import batch_rows
from traindbg.core import words
from traindbg.core.records import Finding
from traindbg.runtime.frames import Place, place_of, source_of
from traindbg.runtime.framework import Cause
from traindbg.runtime.models import ModuleInfo

HOST_BATCHES = "the host's copy of indices"
BATCHES_KEPT = 4  # A device reports a failed assertion by the step's end, and a loader may be a batch ahead.
LARGEST_KEPT_BYTES = 16 << 20
_LEARNING_STEPS = 2
_IGNORED = -100
_LOSSES = ("cross_entropy", "nll_loss")
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class Table(NamedTuple):
    """What a tensor of indices picks from."""

    op: str
    size: int
    lowest: int = 0
    ignored: int | None = None

    def outside(self, indices: Tensor) -> Tensor:
        indices = indices.long()
        mask = (indices < self.lowest) | (indices >= self.size)
        return mask if self.ignored is None else mask & (indices != self.ignored)

    def complaint(self, values: list[int], owner: str | None) -> tuple[str, str]:
        """A message and advice."""
        shown, who = words.listed(values, 4), owner or self.op
        if self.op in (*_LOSSES, "one_hot"):
            advice = "Number the classes from 0 without gaps, and give the model an output for each."
            return f"{who} got the label {shown}, but there are {self.size} classes, 0 to {self.size - 1}.", advice
        advice = (
            "Size the table for the largest index, such as after tokens were added, or map or cut the inputs to it."
        )
        return f"{who} got the index {shown}, but its table has {self.size} entries, 0 to {self.size - 1}.", advice


def _lookups(op: FailedOp) -> Iterator[tuple[Any, Table]]:
    first = op.argument(0, "input")
    if op.name in ("embedding", "embedding_bag"):
        indices, weight = sorted((first, op.argument(1, "weight")), key=torch.is_floating_point)
        yield indices, Table(op.name, len(weight))
    elif op.name in _LOSSES:
        classes = first.shape[1 if first.dim() > 1 else 0]
        yield op.argument(1, "target"), Table(op.name, classes, ignored=op.kwargs.get("ignore_index", _IGNORED))
    elif op.name == "one_hot" and op.argument(1, "num_classes", -1) > 0:
        yield first, Table(op.name, op.argument(1, "num_classes"))
    elif op.name.startswith(("gather", "scatter", "index_")) and type(dim := op.argument(1, "dim")) is int:
        yield op.argument(2, "index"), Table(op.name, first.shape[dim])
    elif op.name in ("index", "setitem", "index_put") and len(op.args) > 1:
        keys = [each for each in (op.args[1] if type(op.args[1]) is tuple else op.args[1:2]) if each is not None]
        for position, key in enumerate(keys):
            is_from_end = any(each is Ellipsis for each in keys[:position])
            if -first.dim() <= (dim := position - len(keys) * is_from_end) < first.dim():
                yield key, Table("index", first.shape[dim], -first.shape[dim])


def explain_index(finding: Finding, op: FailedOp, calls: Sequence[Call]) -> Finding | None:
    for indices, table in _lookups(op):
        if isinstance(indices, Tensor) and indices.dtype in _INTEGERS and (mask := table.outside(indices)).any():
            values = indices[mask].unique().tolist()
            message, advice = table.complaint(values, finding.module if op.name.startswith("embedding") else None)
            samples = _samples(mask.cpu(), values, calls)
            finding = replace(finding, message=message, advice=advice, notes=samples.notes)
            return replace(finding, samples=samples.indices, batch_rows=samples.rows)
    return None


def _samples(mask: Tensor, values: list[int], calls: Sequence[Call]) -> Samples:
    batch = batch_of(calls)
    drawn = Samples(indices_of(batch), []) if batch else picked_rows(calls)
    held = held_tensors(calls)
    size, data = len(drawn.indices), [each.cpu() for each in held.values() if each.dtype in _INTEGERS]
    if not size:
        return NO_SAMPLES
    if mask.shape[:1] != (size,):  # It was flattened or transposed, or is no data at all, as positions are not.
        found = (torch.isin(each.long(), torch.tensor(values)) for each in data if each.shape[:1] == (size,))
        is_flat = (
            mask.dim() == 1 and mask.numel() % size == 0 and not any(each.shape[1:2] == mask.shape for each in data)
        )
        mask = next(
            (each for each in found if each.sum() == mask.sum() and is_flat),
            mask.T if mask.dim() == 2 and mask.shape[1] == size else mask.new_ones(size),
        )
    rows = _rows(mask)
    if len(rows) == size > 1:
        return longest_samples(batch)
    if batch:  # Of several batches' parts with one name, only one is saved.
        return samples_with_values(batch, rows, values, held if len(batches_of(calls)) == 1 else {})
    picked = [drawn.indices[row] for row in rows]
    return Samples(sorted(set(picked)), drawn.notes, batch_rows(held, size, rows, picked))


def _rows(mask: Tensor) -> list[int]:
    rows: list[int] = mask.reshape(len(mask), -1).any(1).nonzero().flatten().tolist()
    return rows


class _Use(NamedTuple):
    """Where a part of the batch goes."""

    table: Table
    column: int | None
    member: ModuleInfo | None
    place: Place


class HostBatches:
    """Keeps the integers of the latest batches on the host, as a device is dead once an index has failed there.

    The first steps show which table each part of a batch goes to.
    """

    def __init__(self, job: TorchJob) -> None:
        self._job = job
        self._batches: deque[tuple[int, Batch, list[tuple[int, Tensor]]]] = deque(maxlen=BATCHES_KEPT)
        self._uses: dict[tuple[str, int, int | None], _Use] = {}
        if job.framework.treats_cpu_as_device or torch.accelerator.current_accelerator() is not None:
            job.torch_events.batch_delivered.subscribe(HOST_BATCHES, self._keep)
            job.torch_events.op_returned.subscribe(HOST_BATCHES, self._op_returned)
            job.events.module_called.subscribe(HOST_BATCHES, self._module_called)
            job.events.step_ended.subscribe(HOST_BATCHES, self._step_ended)
            job.cleanup.callback(self._batches.clear)

    def _keep(self, _: object, batch: Batch, tensors: list[Tensor]) -> None:
        with internals.hidden():
            kept = [
                (position, each.clone())
                for position, each in enumerate(tensors)
                if type(each) is Tensor
                and each.dtype in _INTEGERS[:3]
                and each.is_cpu
                and each.layout is torch.strided
                and each.dim()
                and each.nbytes <= LARGEST_KEPT_BYTES
            ]
        self._batches.append((self._job.clock.step, batch, kept))

    def _step_ended(self) -> None:
        job = self._job
        if job.clock.step >= _LEARNING_STEPS:
            job.torch_events.op_returned.unsubscribe(self._op_returned)
            job.events.module_called.unsubscribe(self._module_called)
            job.events.step_ended.unsubscribe(self._step_ended)
            if not (job.tape.devices or job.framework.treats_cpu_as_device):
                job.torch_events.batch_delivered.unsubscribe(self._keep)
                self._batches.clear()

    def _module_called(self, member: ModuleInfo, args: tuple[Any, ...], _: object) -> None:
        module = member.module()
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and args:
            self._learn(args[0], Table("embedding", module.num_embeddings), member, place_of(sys._getframe()))
        elif isinstance(module, nn.CrossEntropyLoss | nn.NLLLoss) and len(args) > 1 and args[0].dim() > 1:
            self._learn(
                args[1],
                Table("cross_entropy", args[0].shape[1], ignored=module.ignore_index),
                member,
                place_of(sys._getframe()),
            )

    def _op_returned(self, call: Call, args: tuple[Any, ...], _: object) -> None:
        if call.name in _LOSSES and len(args) > 1 and args[0].dim() > 1:
            table = Table(call.name, args[0].shape[1], ignored=call.kwargs.get("ignore_index", _IGNORED))
            self._learn(args[1], table, None, call.place)

    def _learn(self, indices: Any, table: Table, member: ModuleInfo | None, place: Place) -> None:
        if type(indices) is not Tensor:
            return
        whole = indices if self._job.tape.part_of(indices) else internals.view_base(indices)
        if whole is None or (part := self._job.tape.part_of(whole)) is None:
            return
        is_column = whole.dim() == 2 and indices.numel() == len(whole) < whole.numel() and whole.is_contiguous()
        column = int(indices.storage_offset() - whole.storage_offset()) if is_column else None
        if is_column or 2 * indices.numel() > whole.numel():
            self._uses[part.name, table.size, column] = _Use(table, column, member, place)

    def explain(self, finding: Finding) -> Cause:
        """Reads no tensor of the device."""
        finding = replace(
            finding,
            notes=["A device reports a failed assertion at some later call, so the traceback may point elsewhere."],
        )
        for step, batch, parts in self._batches:
            for name, tensor in ((batch.names[position], each) for position, each in parts):
                for use in [each for key, each in self._uses.items() if key[0] == name] or self._guess(name, batch):
                    indices = tensor if use.column is None else tensor[:, use.column : use.column + 1]
                    if (mask := use.table.outside(indices)).any():
                        data = {batch.names[position]: each for position, each in parts}
                        return Cause(self._blame(replace(finding, step=step), use, batch, data, indices, mask), data)
        advice = "No index of the loader's last batches is out of range. Run with CUDA_LAUNCH_BLOCKING=1 for the line."
        return Cause(replace(finding, advice=advice))

    def _guess(self, name: str, batch: Batch) -> list[_Use]:
        """Labels that a model takes to a loss of its own are classes of its last layer, if the earlier ones were."""
        layers = [
            each
            for model in self._job.models
            for each in model.members.values()
            if isinstance(each.module(), nn.Linear)
        ]
        if not layers or (classes := getattr(layers[-1].module(), "out_features", 0)) < 2:
            return []
        table = Table("cross_entropy", classes, ignored=_IGNORED)
        earlier = [
            each
            for _, other, parts in self._batches
            for position, each in parts
            if other.number < batch.number and other.names[position] == name
        ]
        fits = bool(earlier) and not any(table.outside(each).any() for each in earlier)
        return [_Use(table, None, None, Place())] if fits or name.endswith(".labels") else []

    def _blame(
        self, finding: Finding, use: _Use, batch: Batch, data: dict[str, Tensor], indices: Tensor, mask: Tensor
    ) -> Finding:
        values, member = indices[mask].unique().tolist(), use.member
        message, advice = use.table.complaint(values, member.path if member and use.table.op == "embedding" else None)
        has_rows = len(indices_of(batch)) == len(mask)
        samples = samples_with_values(batch, _rows(mask), values, data) if has_rows else NO_SAMPLES
        notes = [*samples.notes, *finding.notes, "This comes from the host's copy of the batch."]
        source = source_of(use.place.user) or finding.source
        place: dict[str, Any] = {
            "model": member and member.model.name,
            "module": member and member.path,
            "op": use.table.op,
        }
        return replace(
            finding,
            message=message,
            advice=advice,
            samples=samples.indices,
            batch_rows=samples.rows,
            notes=notes,
            phase="forward",
            source=source,
            library_source=None,
            **place,
        )
