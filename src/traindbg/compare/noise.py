"""Widens the tolerance as two runs' rounding noise grows, so that only a leap or a wide drift counts."""

from __future__ import annotations

import numpy as np

from traindbg.compare.rows import Array, starts_of_runs
from traindbg.compare.tolerance import AMPLIFIED


class Noise:
    def __init__(self) -> None:
        self._level = 0.0  # The largest error so far.

    def tolerances(self, steps: Array, errors: Array, is_weight: Array, least: Array, most: Array) -> Array:
        """For the next rows, each between its two bounds."""
        starts = starts_of_runs(steps)
        lengths = np.diff(starts, append=len(steps))
        levels = np.maximum.accumulate(np.append(self._level, np.maximum.reduceat(errors, starts)))
        before, self._level = levels[:-1], float(levels[-1])
        # Adam takes full steps on a gradient that is all noise, as of a bias before a norm. Such weights are few.
        moved, weights = (np.add.reduceat(rows, starts) for rows in (is_weight & (errors > least), is_weight))
        are_few = (before > 0) & (2 * moved < weights)
        inherited = np.maximum(
            before, np.where(are_few, np.maximum.reduceat(np.where(is_weight, errors, 0), starts), 0)
        )
        widened: Array = np.clip((AMPLIFIED * inherited).repeat(lengths), least, most)
        return widened
