"""Every private torch API that traindbg uses, so that a new torch release has one file to break."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


@contextmanager
def hidden() -> Iterator[None]:
    """Keeps our own torch ops from the job's modes and tensor subclasses, which may count or cache them."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def is_wrapped(tensor: Tensor) -> bool:
    """Whether this is a wrapper of `torch.func` or functionalization, with no memory of its own."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor) or torch._is_functional_tensor(tensor)


def local_shard(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor; any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


# The part of `hidden` that reading a tensor's attributes needs, at a fraction of its cost.
without_torch_function = torch._C.DisableTorchFunction


@contextmanager
def isolated() -> Iterator[None]:
    """Like `hidden`, and also out of reach of autocast, `torch.func` transforms and `torch.jit.trace`."""
    tracing = torch._C._get_tracing_state()
    if tracing:
        torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        with hidden(), torch._C._DisableAutocast(), torch._C._DisableFuncTorch():
            yield
    finally:
        if tracing:
            torch._C._set_tracing_state(tracing)  # type: ignore[attr-defined]


def jagged_parts(tensor: Tensor) -> tuple[Tensor, Tensor, Tensor | None, int]:
    """A jagged tensor's buffer, offsets, lengths (None when it has no holes) and the buffer's ragged dimension."""
    return tensor._values, tensor._offsets, tensor._lengths, tensor._ragged_idx - 1  # type: ignore[attr-defined,return-value]
