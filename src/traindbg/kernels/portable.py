"""Statistics from torch ops, for any device. Call it under `torch_internals.isolated`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import inf, sqrt
from typing import NamedTuple

import torch
from torch import Tensor

from traindbg.kernels.contents import Contents
from traindbg.kernels.merging import EMPTY, all_zeros, merge, repeated
from traindbg.records import Stats

# Bounds the temporaries, and keeps a chunk's counts exact in float32.
CHUNK_ELEMENTS = 1 << 21


class ChunkSums(NamedTuple):
    sums: Tensor  # On the chunk's device.
    size: int
    repeats: int


class PendingRow(NamedTuple):
    """A row whose numbers are still on a device."""

    chunks: list[ChunkSums]
    implicit_zeros: int


def launch(contents: Contents) -> PendingRow:
    """Starts the reductions, and does not wait for them."""
    chunks = [
        ChunkSums(_reduce(chunk), chunk.numel(), piece.layout.repeats)
        for piece in contents.pieces
        for chunk in piece.chunks(CHUNK_ELEMENTS)
    ]
    return PendingRow(chunks, contents.implicit_zeros)


def fetch(rows: Sequence[PendingRow]) -> list[Stats]:
    """Finishes the rows, with one transfer from each device."""
    by_device: dict[torch.device, list[Tensor]] = defaultdict(list)
    for row in rows:
        for chunk in row.chunks:
            by_device[chunk.sums.device].append(chunk.sums)
    # `stack` promotes a mix of float32 and float64.
    fetched: dict[torch.device, Iterator[list[float]]] = {
        device: iter(torch.stack(sums).tolist()) for device, sums in by_device.items()
    }

    def finish(row: PendingRow) -> Stats:
        parts = [repeated(_stats(size, next(fetched[sums.device])), repeats) for sums, size, repeats in row.chunks]
        return merge([*parts, all_zeros(row.implicit_zeros)])

    return [finish(row) for row in rows]


def _reduce(chunk: Tensor) -> Tensor:
    fits_float32 = chunk.itemsize < 4 or chunk.dtype == torch.float32
    dtype = torch.float32 if fits_float32 or chunk.is_mps else torch.float64  # MPS has no float64.
    values = chunk.to(dtype)
    counts = torch.stack([mask.sum() for mask in (values.isnan(), values == inf, values == -inf, values == 0)])
    low = values.nan_to_num(inf, inf, inf).amin()
    high = values.nan_to_num(-inf, -inf, -inf).amax()
    # In units of the largest magnitude, no sum or square can overflow, and none that matters can underflow.
    unit = torch.maximum(-low, high).clamp(min=torch.finfo(dtype).tiny)
    scaled = values.nan_to_num(0, 0, 0).div_(unit)
    sums = scaled.sum(), scaled.abs_().sum(), scaled.square_().sum()
    return torch.cat([counts.to(dtype), torch.stack([low, high, unit, *sums])])


def _stats(size: int, sums: list[float]) -> Stats:
    nan, pos_inf, neg_inf, zeros, low, high, unit, total, abs_total, squares = sums
    finite = size - nan - pos_inf - neg_inf
    if not finite:
        return Stats(size, nan, pos_inf, neg_inf, *EMPTY[4:])
    means = total / finite * unit, abs_total / finite * unit, sqrt(squares / finite) * unit
    return Stats(size, nan, pos_inf, neg_inf, zeros, low, high, *means)
