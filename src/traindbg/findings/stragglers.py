"""Compares the ranks' pace, and names a rank that keeps the others waiting."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
from itertools import groupby
from statistics import fmean, median
from typing import TYPE_CHECKING, NamedTuple

from traindbg.core import words
from traindbg.core.records import Finding, Phase
from traindbg.findings.processes import read_record
from traindbg.store.vitals import PACE_FILE, PHASES, WAIT, WINDOW_STEPS, Pace, Window

if TYPE_CHECKING:
    from traindbg.store.reader import Part, StoredRun

STRAGGLER = "straggler"
FEWEST_WINDOWS = 2
LEAST_SECONDS, LEAST_SHARE = 0.01, 0.25  # By which its own work exceeds the others', in a step.
# Windows in a row that count even where they are a small part of the run. Fewer do where it takes twice as long.
_LONG_SPELL, _SHORT_SPELL = 8, 3
_SLOW_PHASES: dict[str, tuple[Phase | None, str, str]] = {
    "data": ("input", "getting its data", "Check that rank's disk, its loader's workers and its share of the data."),
    "forward": ("forward", "the forward pass", "Check whether it has larger batches, or a slower or shared processor."),
    "backward": ("backward", "the backward pass", "Check whether it has larger batches, or a slower processor."),
    "optimizer": ("optimizer", "the update", "Check whether it holds more of the parameters, or a slower processor."),
    "other": (None, "code outside the model", "Look for work that only this rank does, such as logging or saving."),
}
_BETWEEN_STEPS = "Check how that rank gets its batches, and what only it does, such as logging."


class _Lag(NamedTuple):
    """One window in which a rank was slow."""

    step: int
    phases: list[float]  # By how much it exceeded the median rank.
    wait: float  # Of the other ranks.
    is_double: bool


def read_paces(run: StoredRun) -> list[tuple[Part, Pace]]:
    """Of each rank's latest attempt."""
    latest = {part.status.rank: part for part in run.parts}.values()
    paces = ((part, read_record(run, Pace, part.path / PACE_FILE)) for part in latest)
    return [(part, pace) for part, pace in paces if pace and pace.steps > 0 and len(pace.seconds) == len(PHASES)]


def straggler_of(paces: dict[int, Pace]) -> Finding | None:
    """It must take longer than the others by more than a busy machine explains, and they must wait for it."""
    by_step: defaultdict[int, dict[int, Window]] = defaultdict(dict)
    for rank, pace in paces.items():
        for window in pace.windows:
            if len(window.phases) == len(PHASES):
                by_step[window.step][rank] = window
    steps = sorted(step for step, windows in by_step.items() if len(windows) > max(len(paces) // 2, 1))
    lags: defaultdict[int, dict[int, _Lag]] = defaultdict(dict)
    for step in steps:
        for rank, lag in _slow_ranks(by_step[step]).items():
            lags[rank][step] = lag

    def spell(among: Container[int]) -> int:
        return max((len(list(run)) for is_among, run in groupby(steps, among.__contains__) if is_among), default=0)

    def lasts(slow: dict[int, _Lag]) -> bool:
        if len(slow) >= max(FEWEST_WINDOWS, 0.8 * len(steps)) or spell(slow) >= _LONG_SPELL:
            return True
        return spell({step for step, lag in slow.items() if lag.is_double}) >= _SHORT_SPELL

    slow = {rank: list(each.values()) for rank, each in lags.items() if lasts(each)}
    if not slow:
        return None
    rank = max(slow, key=lambda each: sum(sum(lag.phases) for lag in slow[each]))
    columns = list(zip(*(lag.phases for lag in slow[rank]), strict=True))
    excess = list(map(median, columns))
    if max(excess) <= 0:  # The slow phase differs from window to window.
        excess = list(map(fmean, columns))
    phase, activity, advice = _SLOW_PHASES[PHASES[excess.index(max(excess))]]
    if phase == "input" and not paces[rank].has_loader:
        phase, activity, advice = None, "the code between an update and the next model call", _BETWEEN_STEPS
    message = (
        f"Rank {rank} keeps the others waiting for {words.duration(median(lag.wait for lag in slow[rank]))} a step: "
        f"it spends {words.duration(max(excess))} more than they do on {activity}."
    )
    notes = [f"It is also true of {words.ranks([each for each in slow if each != rank])}."] if len(slow) > 1 else []
    first, last = slow[rank][0].step, slow[rank][-1].step + WINDOW_STEPS - 1
    return Finding(STRAGGLER, STRAGGLER, "warning", first, message, advice, rank, last, phase=phase, notes=notes)


def _slow_ranks(windows: dict[int, Window]) -> dict[int, _Lag]:
    ordered = sorted(windows.values(), key=lambda window: window.own)
    middle = (len(ordered) - 1) // 2
    usual, wait = ordered[middle], median(window.wait for window in ordered[: middle + 1])
    slow = {}
    for rank, window in windows.items():
        excess = window.own - window.preempted - usual.own
        if excess >= max(LEAST_SECONDS, LEAST_SHARE * usual.own) and wait - window.wait >= excess / 2:
            phases = [ours - theirs for ours, theirs in zip(window.phases, usual.phases, strict=True)]
            phases[WAIT] = 0.0
            slow[rank] = _Lag(window.step, phases, wait - window.wait, excess >= max(usual.own, 2 * LEAST_SECONDS))
    return slow
