"""Brings pending rows and scalars back to the host."""

import math
from collections.abc import Callable, Collection, Sequence
from functools import partial
from time import perf_counter
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from traindbg.adapters.torch.internals import isolated
from traindbg.adapters.torch.kernels import streams
from traindbg.adapters.torch.kernels.pending import (
    COLUMNS,
    Lines,
    PendingRange,
    PendingRow,
    finish,
    gather,
    runs_by_device,
)
from traindbg.kernels.merging import EMPTY
from traindbg.runtime.framework import LateNumber


class Transfer:
    """A copy from a device of what `make` returns. Only `wait` waits."""

    def __init__(self, device: torch.device, make: Callable[[], Tensor], after: Collection[Any] | None = None) -> None:
        """It runs on our own stream once those `after` have got there, or else on the current one."""
        self.device, self._make, self._after = device, make, after
        self.api = streams.stream_api(device.type)
        self.values: Lines | None = None
        self._copy: tuple[Tensor, Any] | None = None  # Pinned memory, and the event that follows its writing.
        if self.api and not streams.is_capturing(device):
            self._start()

    def has_arrived(self) -> bool:
        # During a capture, even asking an event is an error.
        if self.values is None and self.api and not streams.is_capturing(self.device):
            _, event = self._copy or self._start()
            if event.query():
                self._collect()
        return self.values is not None

    def wait(self) -> Lines:
        if self.values is None and self.api:
            _, event = self._copy or self._start()
            event.synchronize()
        return self._collect() if self.values is None else self.values

    def _start(self) -> tuple[Tensor, Any]:
        # Leaving a stream selects the earlier one's device, which under CUDA 12 makes a context on GPU 0.
        with isolated(), self.api.device(self.device):
            own = streams.current_stream(self.device) if self._after is None else streams.side_stream(self.device)
            with self.api.stream(own):
                for stream in self._after or ():
                    own.wait_stream(stream)
                source = self._make()
                pinned = streams.pinned_like(source).copy_(source, non_blocking=True)
                event = self.api.Event()
                event.record(own)
        self._copy = pinned, event
        return self._copy

    def _collect(self) -> Lines:
        with isolated():
            copy = self._copy[0] if self._copy else self._make().cpu()
            widest = torch.int64 if copy.dtype is torch.int64 else torch.float64
            self.values, self._copy = copy.to(widest, copy=True).numpy(), None
        self._make = Tensor  # Lets go of the device's memory.
        return self.values


class Waiter:
    """Makes all of one table's waits, and counts them."""

    def __init__(self) -> None:
        self.waits = 0
        self.seconds = 0.0
        # With no stream to copy on, these come along at the next wait, when the device is idle anyway.
        self._streamless: WeakSet[Transfer] = WeakSet()

    def send_for(self, device: torch.device, make: Callable[[], Tensor], after: Collection[Any] | None) -> Transfer:
        transfer = Transfer(device, make, after)
        if not transfer.api:
            self._streamless.add(transfer)
        return transfer

    def wait_for(self, transfers: Sequence[Transfer]) -> list[Lines] | None:
        """None while a graph is being captured. What has arrived by itself costs no wait."""
        if missing := [each for each in transfers if not each.has_arrived()]:
            if any(streams.is_capturing(each.device) for each in missing):
                return None
            self.waits += 1
            began = perf_counter()
            for each in (*missing, *self._streamless):
                each.wait()
            self._streamless.clear()
            self.seconds += perf_counter() - began
        return [each.wait() for each in transfers]


class DeviceNumber(LateNumber):
    """A scalar as it was when this was made."""

    def __init__(self, tensor: Tensor, waiter: Waiter) -> None:
        with isolated():
            tensor = tensor.detach()
            if not streams.stream_api(tensor.device.type):
                tensor = tensor.clone()
            self._waiter, self._transfer = waiter, waiter.send_for(tensor.device, lambda: tensor, None)

    def ready(self) -> bool:
        return self._transfer.has_arrived()

    def __float__(self) -> float:
        values = self._waiter.wait_for([self._transfer])
        return math.nan if values is None else float(values[0].item())


class LateRows:
    """Rows on their way to the host. Ask on the job's thread: only there can a graph's capture be noticed."""

    __slots__ = ("_runs", "_transfers", "_values", "_waiter", "pending")

    def __init__(self, values: Lines, pending: list[PendingRange], waiter: Waiter) -> None:
        """The `pending` rows of `values` are filled in when they have arrived."""
        self._values, self.pending, self._waiter = values, pending, waiter
        self._runs = runs_by_device(pending)
        self._transfers = [
            waiter.send_for(device, partial(gather, runs), {run.block.stream for run in runs})
            for device, runs in self._runs.items()
        ]

    def ready(self) -> bool:
        """Whether `result` would return without waiting. Never waits."""
        return all(transfer.has_arrived() for transfer in self._transfers)

    def result(self) -> Lines:
        """The rows. While a graph is being captured nothing can be waited for, and missing rows are empty."""
        if (fetched := self._waiter.wait_for(self._transfers)) is not None:
            finish(self.pending, zip(self._runs.values(), fetched, strict=True), self._values)
            self.pending, self._runs, self._transfers = [], {}, []
        for each in self.pending:
            self._values[each.start : each.stop] = EMPTY
        return self._values


def fetch_now(rows: Sequence[PendingRow]) -> Lines:
    """Waits, and counts for no table."""
    ranges = [PendingRange(index, index + 1, row) for index, row in enumerate(rows)]
    return LateRows(np.empty((len(rows), COLUMNS)), ranges, Waiter()).result()
