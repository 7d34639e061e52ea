"""Compares the batch that failed with the good ones before it, and traces its rows to samples."""

import math
from collections import UserDict, deque
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from traindbg.adapters.torch.health.loading import read_again, subset_notes
from traindbg.adapters.torch.job import TorchJob
from traindbg.adapters.torch.taping.calls import OPERAND_TYPES, Batch, Call, Held, batches_of
from traindbg.adapters.torch.taping.rows import batch_rows
from traindbg.adapters.torch.trees import tensors_in
from traindbg.core import words
from traindbg.core.records import BatchRows, dtype_name

HISTORY = "the shapes of earlier batches"
CALLS_KEPT = 256
_MOST_INPUTS, _MOST_MODELS = 8, 64

_Form = tuple[tuple[int, ...], object]  # A shape and a dtype.


class Samples(NamedTuple):
    indices: list[int]
    notes: list[str]
    rows: BatchRows | None = None


NO_SAMPLES = Samples([], [])


class Difference(NamedTuple):
    """How one input of a model differs from all of its recent forms."""

    sentence: str
    is_larger: bool
    is_longer: bool  # In a dimension other than the first.


def _forms(call: Call) -> list[_Form]:
    return [(each.shape, getattr(each.tensor, "dtype", None)) for each in call.operands[:_MOST_INPUTS]]


class BatchHistory:
    """Keeps the shapes and dtypes of each model's latest inputs."""

    def __init__(self, job: TorchJob) -> None:
        self._calls: dict[str, deque[tuple[int, list[_Form]]]] = {}
        job.torch_events.model_returned.subscribe(HISTORY, self._note)

    def _note(self, _: object, __: object, call: Call, ___: object) -> None:
        if (calls := self._calls.get(call.name)) is None:
            if len(self._calls) >= _MOST_MODELS:
                return
            calls = self._calls[call.name] = deque(maxlen=CALLS_KEPT)
        calls.append((call.number, _forms(call)))

    def difference(self, calls: Sequence[Call]) -> Difference | None:
        """None if there were no earlier batches. A batch that is like them has a sentence too."""
        alike = None
        for call in (each for each in calls if each.kind == "model"):
            now = _forms(call)
            earlier = [
                forms
                for number, forms in self._calls.get(call.name, ())
                if number < call.number and len(forms) == len(now)
            ]
            for position, (shape, dtype) in enumerate(now if earlier else ()):
                name, before = input_name(call, position), f"the {words.counted(len(earlier), 'call')} before"
                shapes, dtypes = {tuple(each[position][0]) for each in earlier}, {each[position][1] for each in earlier}
                if dtype is not None and dtype not in dtypes and None not in dtypes:
                    usual = " or ".join(map(dtype_name, dtypes))
                    return Difference(
                        f"This time {name} is {dtype_name(dtype)}. In {before}, it was {usual}.",
                        False,
                        False,
                    )
                if (found := _shape_difference(name, tuple(shape), list(shapes), before)) is not None:
                    return found
                alike = Difference(f"The inputs of {call.name} have shapes like those of {before}.", False, False)
        return alike


def _shape_difference(
    name: str, shape: tuple[int, ...], shapes: list[tuple[int, ...]], before: str
) -> Difference | None:
    columns = list(zip(*(each for each in shapes if len(each) == len(shape)), strict=True))
    if shape in shapes or (
        columns and all(min(seen) <= size <= max(seen) for size, seen in zip(shape, columns, strict=True))
    ):
        return None
    ranges = [str(min(seen)) if min(seen) == max(seen) else f"{min(seen)} to {max(seen)}" for seen in columns]
    usual = f"[{', '.join(ranges)}]" if columns else str(list(shapes[0]))
    is_longer = any(size > max(seen) for size, seen in list(zip(shape, columns, strict=False))[1:])
    is_larger = math.prod(shape) > max(map(math.prod, shapes))
    return Difference(
        f"This time {name} has the shape {list(shape)}. In {before}, it was {usual}.", is_larger, is_longer
    )


def input_name(call: Call, position: int) -> str:
    """By the parameter of `forward` that it was given for."""
    operand = call.operands[position]
    module = call.function() if call.kind == "model" and not isinstance(call.function, torch.nn.Module) else None
    code = getattr(getattr(type(module), "forward", None), "__code__", None)
    names = code.co_varnames[1 : code.co_argcount] if code else ()
    for name, given in (*zip(names, call.args, strict=False), *call.kwargs.items()):
        if given is operand or (type(given) in (tuple, list) and any(each is operand for each in given)):
            return f"`{name}` of {call.name}"
    return f"input {position} of {call.name}"


def held_tensors(calls: Sequence[Call]) -> dict[str, Tensor]:
    """The data that these calls were given, by the names that a saved batch has."""
    data = {}
    for call in calls:
        for position, operand in enumerate(call.operands):
            part = operand.part if isinstance(operand, Held) else None
            if not operand.requires_grad and (part or call.kind == "model") and (tensor := operand.tensor) is not None:
                data[part.name if part else f"{call.name}.input.{position}"] = tensor
    return data


def batch_of(calls: Sequence[Call]) -> Batch | None:
    return next((each for each in batches_of(calls) if indices_of(each)), None)


def indices_of(batch: Batch) -> list[int]:
    indices = batch.indices or []
    return [int(each) for each in indices] if all(isinstance(each, Integral | Tensor) for each in indices) else []


def picked_rows(calls: Sequence[Call]) -> Samples:
    """For a batch that the job took from whole tensors, as by `images[picks]` or `images[start:stop]`."""
    for call in (each for each in calls if each.kind == "op" and each.name == "index" and len(each.args) == 2):
        table, key = call.args
        picks = key.tensor if isinstance(key, OPERAND_TYPES) else None
        if not isinstance(table, Held) or table.requires_grad or table.part is not None or not table.shape:
            continue
        site = call.place.site
        notes = [f"Samples are rows of the tensor that line {site.line} indexes."] if site else []
        if picks is not None and picks.dim() == 1 and picks.dtype is torch.int64:
            return Samples(picks.tolist(), notes)
        if type(key) is slice and all(type(each) in (int, type(None)) for each in (key.start, key.stop, key.step)):
            return Samples(list(range(table.shape[0])[key]), notes)
    return NO_SAMPLES


def samples_with_values(batch: Batch, rows: list[int], values: list[int], data: dict[str, Tensor]) -> Samples:
    """These rows hold these values. A collate function of the user's may have sorted, so its samples are read again."""
    indices = indices_of(batch)
    by_row = [indices[row] for row in rows]
    samples = sorted(set(by_row))
    if batch.collate is not default_collate and len(indices) > 1:

        def holds_one(sample: Any) -> bool:
            parts = (each for each in tensors_in(batch.collate([sample])) if not each.is_floating_point())
            return any(bool(torch.isin(each.long().cpu(), torch.tensor(values)).any()) for each in parts)

        holders = sorted(index for index, holds in _measure_samples(batch, holds_one).items() if holds)
        if not set(samples) <= set(holders):
            samples = holders if len(holders) == len(rows) else []
        by_row = samples if len(rows) == 1 else []
    found = batch_rows({name: each for name, each in data.items() if name in batch.names}, len(indices), rows, by_row)
    if not samples:
        note = f"It is in row {words.listed(rows, 12)} of the batch of samples {words.listed(indices, 64)}."
        return Samples([], [note], found)
    return Samples(samples, subset_notes(batch.dataset, samples), found)


def longest_samples(batch: Batch | None) -> Samples:
    """Those that the others were padded to."""
    indices = indices_of(batch) if batch else []
    if batch is None or len(indices) == 1:
        return Samples(indices, [])
    sizes = _measure_samples(batch, _size_of)
    if len(set(sizes.values())) < 2:
        return NO_SAMPLES
    largest = max(sizes.values())
    samples, rest = (
        [index for index, size in sizes.items() if size == largest],
        max(each for each in sizes.values() if each < largest),
    )
    note = f"Sample {words.listed(samples, 4)} has {largest:,} values, and the batch's next largest has {rest:,}."
    return Samples(samples, [note, *subset_notes(batch.dataset, samples)])


def _size_of(value: Any, depth: int = 0) -> int:
    if isinstance(value, Tensor | np.ndarray):
        return math.prod(value.shape)
    if isinstance(value, dict | UserDict | list | tuple) and depth < 8:
        return sum(_size_of(each, depth + 1) for each in (value if isinstance(value, list | tuple) else value.values()))
    return len(value) if isinstance(value, str | bytes) else 1


def _measure_samples(batch: Batch, measure: Callable[[Any], int]) -> dict[int, int]:
    dataset = batch.dataset
    return {} if dataset is None else read_again(indices_of(batch), lambda index: measure(dataset[index]))
