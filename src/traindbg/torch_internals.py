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
