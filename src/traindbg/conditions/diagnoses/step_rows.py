"""A step's rows by role and name.

They are views of its array. An object for each row would bring on full runs of the garbage collector in the job.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from traindbg.core.records import RMS, Role, RowLabel, Rows, Stats, TensorName

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Key = tuple[str | None, str]  # A model, and a name within it.


class _Place(NamedTuple):
    tensor: TensorName
    shape: tuple[int, ...]  # Of its last row.
    numbers: list[int]


class Row:
    """One tensor's statistics in one step."""

    __slots__ = ("_numbers", "_values", "shape", "tensor")

    def __init__(self, place: _Place, values: NDArray[np.float64]) -> None:
        (self.tensor, self.shape, self._numbers), self._values = place, values

    @property
    def stats(self) -> Stats:
        """Of its last call."""
        return Stats._make(self._values[self._numbers[-1]].tolist())

    @property
    def rms(self) -> float:
        """That of `stats`, which costs several times as much."""
        return self._values.item(self._numbers[-1], RMS)

    @property
    def calls(self) -> list[Stats]:
        return list(map(Stats._make, self._values[self._numbers].tolist()))


class RowsByKey(Mapping[Key, Row]):
    """The rows of one role."""

    def __init__(self, places: dict[Key, _Place], values: NDArray[np.float64]) -> None:
        self._places, self._values = places, values

    def __getitem__(self, key: Key) -> Row:
        return Row(self._places[key], self._values)

    def __contains__(self, key: object) -> bool:
        return key in self._places

    def __iter__(self) -> Iterator[Key]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


def rows_by_role(parts: list[Rows]) -> dict[Role, RowsByKey]:
    if not parts:
        return {}
    import numpy as np  # This file is loaded before the script, which may yet set NumPy's variables.

    values = np.concatenate([part.values for part in parts])
    places = _places(tuple(label for part in parts for label in part.labels))
    return {role: RowsByKey(own, values) for role, own in places.items()}


@lru_cache(maxsize=2)
def _places(labels: tuple[RowLabel, ...]) -> dict[Role, dict[Key, _Place]]:
    found: dict[Role, dict[Key, _Place]] = {}
    for number, (tensor, _, _, shape) in enumerate(labels):
        name = tensor.name.removesuffix(":grad").replace(":output_grad", ":output")
        places, key = found.setdefault(tensor.role, {}), (tensor.model, name)
        numbers = places[key].numbers if key in places else []
        numbers.append(number)
        places[key] = _Place(tensor, tuple(shape), numbers)
    return found
