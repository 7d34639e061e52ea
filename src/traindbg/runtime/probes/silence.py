"""Finds a layer's silent units, and the layers that are not worth that look, whatever the framework."""

from collections import deque
from itertools import compress
from typing import Any

import numpy as np

from traindbg.conditions.diagnoses.evidence import SilentUnits
from traindbg.core.records import COUNT, ZEROS, Rows, TensorName
from traindbg.runtime.clock import inspection_gap
from traindbg.runtime.models import ModuleInfo
from traindbg.runtime.probes.probe import Probe

_WORTH_RECORDING = 0.5  # The share of silent units from which a fact is written.
_PARTS = 4  # Of a long step. Its gradients come last.


def silent_units(member: ModuleInfo, peaks: Any) -> SilentUnits | None:
    """`peaks` is each unit's highest value."""
    silent = peaks <= 0
    if np.count_nonzero(silent) < _WORTH_RECORDING * len(silent):
        return None
    return SilentUnits(member.model.name, member.path, len(silent), np.packbits(silent).tobytes().hex())


class LiveLayers:
    """Those whose latest gradient had too few zeros for many of their units to be dead."""

    def __init__(self, probe: Probe) -> None:
        self._clock = probe.job.clock
        self._parts: deque[Rows] = deque(maxlen=_PARTS)
        self._gradients: set[TensorName] = set()
        probe.on(probe.events.rows_sent, self._keep)

    def __contains__(self, member: ModuleInfo) -> bool:
        return member.output_grad in self._gradients

    def refresh(self) -> None:
        """While each step is inspected there are none, so that an early death gets its very step."""
        self._gradients = set()
        if self._clock.is_inspected and inspection_gap(self._clock.trial_step) > 1:
            for rows in (each for each in self._parts if each.step == self._parts[-1].step):
                is_live = rows.values[:, ZEROS] < _WORTH_RECORDING * rows.values[:, COUNT]
                self._gradients.update([label[0] for label in compress(rows.labels, is_live.tolist())])

    def _keep(self, rows: Rows) -> None:
        if rows.labels:
            self._parts.append(rows)
