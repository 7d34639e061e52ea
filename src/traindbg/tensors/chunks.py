"""Walks through an array piece by piece, so that one which is mapped from a file is never in memory whole."""

from __future__ import annotations

import mmap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from traindbg.kernels.layout import chunk_indices

Array = NDArray[Any]
Box = tuple[slice, ...]

_CHUNK_ELEMENTS = 1 << 18
_CHUNK_REACH = 32 << 20  # Bytes of a file that one chunk may spread over, as a column does.


def chunks(*arrays: Array) -> Iterator[tuple[Box, list[Array]]]:
    """Matching pieces of arrays of one shape, in row-major order, each with its slice of every axis."""
    first = arrays[0]
    if not first.size:
        return
    reach = sum(abs(stride) * (length - 1) for stride, length in zip(first.strides, first.shape, strict=True))
    limit = max(1, min(_CHUNK_ELEMENTS, _CHUNK_REACH * first.size // (reach + 1)))
    mappings = [mapping for mapping in map(_read_only_mapping, arrays) if mapping is not None]
    for index in chunk_indices(first.shape, limit):
        box = (*index, *(slice(0, length) for length in first.shape[len(index) :]))
        yield box, [view(array, box) for array in arrays]
        for mapping in mappings:
            mapping.madvise(mmap.MADV_DONTNEED)  # Or the pages that were read would count as ours until we exit.


def view(array: Array, index: Sequence[int | slice]) -> Array:
    """An array even where the index picks one element."""
    entries: tuple[Any, ...] = (*index, ...)
    return np.asarray(array[entries])


def exact(array: Array) -> Array:
    """The same values in a dtype that plain NumPy has. float32 holds every bfloat16 and float8."""
    return array.astype(numpy_dtype(array.dtype), copy=False)


def numpy_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.type.__module__ == "numpy" else np.dtype(np.float32)


def wide(array: Array) -> Array:
    """In double precision, for arithmetic."""
    with np.errstate(invalid="ignore"):  # A signalling NaN.
        return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def gathered(array: Array) -> Array:
    """A copy in memory."""
    copy = np.empty(array.shape, numpy_dtype(array.dtype))
    for box, (chunk,) in chunks(array):
        copy[box] = exact(chunk)
    return copy


def index_in_whole(box: Box, index: tuple[Any, ...]) -> list[int]:
    return [int(side.start + position) for side, position in zip(box, index, strict=True)]


def _read_only_mapping(array: Array) -> mmap.mmap | None:
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if not isinstance(owner, mmap.mmap):
        return None
    with memoryview(owner) as memory:
        return owner if memory.readonly else None
