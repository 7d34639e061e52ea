"""A growing table of tensors' statistics."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from traindbg.kernels import portable
from traindbg.kernels.contents import UnreadableError, contents_of
from traindbg.records import NAN, NEG_INF, Stats
from traindbg.torch_internals import isolated


def warm_up() -> str | None:
    return None


def measure(tensor: Tensor) -> Stats | None:
    table = StatsTable()
    return Stats._make(table.rows()[0].tolist()) if table.add(tensor) else None


class StatsTable:
    def __init__(self) -> None:
        self._rows: list[Stats] = []

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, tensor: Tensor) -> bool:
        try:
            with isolated():
                self._rows += portable.fetch([portable.launch(contents_of(tensor))])
        except (UnreadableError, RuntimeError):
            return False
        return True

    def repeat(self, index: int) -> None:
        self._rows.append(self._rows[index])

    def rows(self, start: int = 0) -> NDArray[np.float64]:
        return np.array(self._rows[start:], np.float64).reshape(-1, len(Stats._fields))

    def take(self) -> NDArray[np.float64]:
        rows = self.rows()
        self.truncate(0)
        return rows

    def truncate(self, length: int) -> None:
        del self._rows[length:]

    def any_non_finite(self, start: int = 0) -> bool:
        return bool(self.rows(start)[:, NAN : NEG_INF + 1].any())
