"""Starts measuring tensors whose rows arrive late, each by the best means that its device has."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from traindbg.kernels import portable, streams
from traindbg.kernels.contents import REFUSALS, Contents, contents_of
from traindbg.kernels.cpu_tensors import measure_contents
from traindbg.kernels.pending import Pages, PendingRow
from traindbg.torch_internals import isolated

_CPU = torch.device("cpu")


class Devices:
    def __init__(self, *, has_cpu_kernel: bool) -> None:
        self.skipped_in_graphs = 0
        self._cpu_pages = Pages(_CPU) if has_cpu_kernel else None

    def launch(self, tensors: Sequence[Tensor]) -> list[PendingRow | None]:
        """None for a tensor that gets no row."""
        rows: list[PendingRow | None] = [None] * len(tensors)
        batch: dict[int, Contents] = {}
        with isolated():
            for index, tensor in enumerate(tensors):
                try:
                    if streams.is_capturing(tensor.device):
                        self.skipped_in_graphs += 1
                    elif self._cpu_pages and tensor.is_cpu:
                        rows[index] = _on_cpu_page(self._cpu_pages, contents_of(tensor))
                    else:
                        batch[index] = contents_of(tensor)
                except REFUSALS:
                    continue
            for index, row in zip(batch, _launch_portable(list(batch.values())), strict=True):
                rows[index] = row
        return rows


def _on_cpu_page(pages: Pages, contents: Contents) -> PendingRow:
    stats = measure_contents(contents)
    block, line, _ = pages.reserve(1)
    block.lines.numpy()[line] = stats
    return PendingRow([(block, line, 1)])


def _launch_portable(tensors: list[Contents]) -> Sequence[PendingRow | None]:
    try:
        return portable.launch(tensors)
    except REFUSALS:
        return [None] if len(tensors) == 1 else [row for each in tensors for row in _launch_portable([each])]
