"""A growing table of tensors' statistics."""

from __future__ import annotations

from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, get_num_threads
from torch.nn import Parameter
from torch.overrides import has_torch_function_unary

from traindbg.kernels import cpu, portable
from traindbg.kernels.contents import UnreadableError, contents_of
from traindbg.kernels.cpu_tensors import FORMAT_OF, measure_contents, share_torch_threads
from traindbg.kernels.layout import simplify
from traindbg.kernels.merging import finite_count
from traindbg.records import COUNT, NAN, NEG_INF, ZEROS, Stats
from traindbg.torch_internals import isolated, without_torch_function

_COLUMNS = len(Stats._fields)
_ROW_BYTES = _COLUMNS * 8
_FIRST_CAPACITY = 64


@cache
def warm_up() -> str | None:
    """Loads or compiles the CPU kernel. Returns why it can't be used, if so; tables then take the portable path."""
    try:
        share_torch_threads(cpu.load())
    except Exception as error:
        return str(error) or type(error).__name__
    return None


def measure(tensor: Tensor) -> Stats | None:
    """The statistics of one tensor, or None if it has no readable values. Waits for the tensor's device."""
    table = StatsTable()
    return Stats._make(table.rows()[0].tolist()) if table.add(tensor) else None


class StatsTable:
    """Rows with the columns of `Stats`. For one thread at a time."""

    __slots__ = ("_address", "_capacity", "_last_non_finite", "_length", "_pending", "_scan", "_values")

    def __init__(self, *, use_cpu_kernel: bool = True) -> None:
        self._scan = cpu.load().scan if use_cpu_kernel and warm_up() is None else None
        self._length = 0
        self._last_non_finite = -1  # Among the rows that are not pending.
        self._pending: dict[int, portable.PendingRow] = {}
        self._adopt(np.zeros((_FIRST_CAPACITY, _COLUMNS)))

    def __len__(self) -> int:
        return self._length

    def add(self, tensor: Tensor) -> bool:
        """Appends the tensor's row. Returns False, and appends nothing, if it has no readable values."""
        # This runs for every tensor of every step: the common case makes no Python call and runs no torch op.
        if has_torch_function_unary(tensor):
            # A mode or subclass would see even the reading of an attribute.
            with without_torch_function():
                return self._add_any(tensor) if has_torch_function_unary(tensor) else self.add(tensor)
        index = self._length
        if index == self._capacity:
            self._grow()
        scan = self._scan
        kind = type(tensor)
        if (kind is Tensor or kind is Parameter) and scan and tensor.is_cpu:
            try:
                format = FORMAT_OF[tensor.dtype]
                # Sparse tensors and functorch's wrappers raise here, or have no address.
                storage_size = tensor.untyped_storage().nbytes()
                address = tensor.data_ptr()
                size = tensor.nbytes
                offset = tensor.storage_offset()
                repeats = 1
                if not address or tensor.is_nested or tensor.is_neg():
                    size = 0
                elif not tensor.is_contiguous():
                    size, repeats = _dense_extent(tensor)
            except (KeyError, RuntimeError):
                size = 0
            if size and (size + offset * tensor.itemsize if offset else size) <= storage_size:
                if scan(format, address, size, self._address + index * _ROW_BYTES, get_num_threads()):
                    self._last_non_finite = index
                if repeats > 1:
                    self._values[index, COUNT : ZEROS + 1] *= repeats
                self._length = index + 1
                return True
        return self._add_any(tensor)

    def repeat(self, index: int) -> None:
        """Appends a copy of an earlier row."""
        end = self._length
        index = range(end)[index]
        if end == self._capacity:
            self._grow()
        if index in self._pending:
            self._pending[end] = self._pending[index]
        else:
            self._values[end] = self._values[index]
            if index <= self._last_non_finite and self._values[index, NAN : NEG_INF + 1].any():
                self._last_non_finite = end
        self._length = end + 1

    def rows(self, start: int = 0) -> NDArray[np.float64]:
        """The rows from `start` on, as a view that is valid until the table changes."""
        if self._pending:
            self._fetch_pending()
        return self._values[start : self._length]

    def take(self) -> NDArray[np.float64]:
        """Hands over all rows, and empties the table."""
        rows = self.rows().copy()
        self._length = 0
        self._last_non_finite = -1
        return rows

    def truncate(self, length: int) -> None:
        """Drops the rows from `length` on."""
        if length >= self._length:
            return
        self._length = length = max(length, 0)
        if self._pending:
            self._pending = {index: row for index, row in self._pending.items() if index < length}
        if self._last_non_finite >= length:
            kept = np.flatnonzero(self._values[:length, NAN : NEG_INF + 1].any(axis=1)).tolist()
            self._last_non_finite = max(set(kept).difference(self._pending), default=-1)

    def drop_first(self, count: int) -> None:
        """Drops the first `count` rows, so that later ones move up."""
        kept = self.rows(count).copy()
        self._length = len(kept)
        self._values[: len(kept)] = kept
        self._last_non_finite = max(self._last_non_finite - count, -1)

    def any_non_finite(self, start: int = 0) -> bool:
        """Whether a row from `start` on counts a NaN or an Inf."""
        if self._pending:
            self._fetch_pending()
        return self._last_non_finite >= start

    def _add_any(self, tensor: Tensor) -> bool:
        index = self._length
        if index == self._capacity:
            self._grow()
        try:
            with isolated():
                contents = contents_of(tensor)
                if self._scan and all(piece.tensor.is_cpu for piece in contents.pieces):
                    self._store(index, measure_contents(contents))
                else:
                    self._pending[index] = portable.launch(contents)
        except (UnreadableError, RuntimeError, TypeError):  # The last two are how torch refuses a dtype or layout.
            return False
        self._length = index + 1
        return True

    def _fetch_pending(self) -> None:
        with isolated():
            fetched = portable.fetch(list(self._pending.values()))
        for index, stats in zip(self._pending, fetched, strict=True):
            self._store(index, stats)
        self._pending.clear()

    def _store(self, index: int, stats: Stats) -> None:
        self._values[index] = stats
        if finite_count(stats) < stats.size:
            self._last_non_finite = max(self._last_non_finite, index)

    def _grow(self) -> None:
        self._adopt(np.concatenate([self._values, np.zeros_like(self._values)]))

    def _adopt(self, values: NDArray[np.float64]) -> None:
        self._values, self._address, self._capacity = values, values.ctypes.data, len(values)


def _dense_extent(tensor: Tensor) -> tuple[int, int]:
    """The bytes behind a permuted or broadcast tensor, and how often it shows each. No bytes if it has gaps."""
    # Under a trace, a shape is made of traced tensors.
    if torch.jit.is_tracing():  # type: ignore[attr-defined]
        return 0, 1
    layout = simplify(tensor.shape, tensor.stride())
    return layout.size * tensor.itemsize if layout.is_dense else 0, layout.repeats
