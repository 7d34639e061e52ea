from __future__ import annotations

from collections.abc import Callable

import pytest
from torch import Tensor

from traindbg.kernels.table import StatsTable, warm_up
from traindbg.records import Stats


@pytest.fixture(scope="session", params=["kernel", "portable", "late"])
def new_table(request: pytest.FixtureRequest) -> Callable[[], StatsTable]:
    assert warm_up() is None
    return lambda: StatsTable(use_cpu_kernel=request.param != "portable", late=request.param == "late")


@pytest.fixture(scope="session")
def measure(new_table: Callable[[], StatsTable]) -> Callable[[Tensor], Stats | None]:
    def measure_one(tensor: Tensor) -> Stats | None:
        table = new_table()
        added = table.add(tensor)
        assert len(table) == added
        return Stats._make(table.rows()[0].tolist()) if added else None

    return measure_one
