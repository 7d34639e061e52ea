"""Tells how a launch ended: the rank that failed first is named once, and those that only followed are its note."""

from __future__ import annotations

import signal
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from traindbg.core import words
from traindbg.core.records import Finding, Stack
from traindbg.findings.hangs import HANG, group_stacks, hang_of, stall_remark
from traindbg.findings.processes import Process, read_processes
from traindbg.store.part import PartStatus
from traindbg.store.reader import Part
from traindbg.store.vitals import Ending, MemoryState

if TYPE_CHECKING:
    from traindbg.store.reader import StoredRun

CRASH, OUT_OF_MEMORY, MEMORY_GROWTH = "crash", "out_of_memory", "memory_growth"
STILL_GROWING = f"{MEMORY_GROWTH}:open"  # The key of growth that nothing is known to bound.
_SIGNALS: dict[int, str] = {
    signal.SIGSEGV: "a segmentation fault",
    signal.SIGABRT: "an abort",
    signal.SIGBUS: "a bus error",
    signal.SIGFPE: "an arithmetic fault",
    signal.SIGILL: "an illegal instruction",
}
_LAST_SHARE = 0.03  # Of the limit. With less available, a kill is put down to memory.
_UNSEEN_SECONDS = 2.0  # The record of a killed process may be this old.

Found = list[tuple[Part, Finding]]


def finding_at(stack: Stack, kind: str, message: str, advice: str = "", **details: Any) -> Finding:
    place: dict[str, Any] = {name: getattr(stack, name) for name in ("phase", "model", "module", "source", "samples")}
    return Finding(
        kind, kind, "error", stack.step, message, advice, rank=min(stack.ranks, default=0), **place | details
    )


def died_of(ending: Ending, who: str = "The process") -> Finding:
    stack = ending.stack
    message = f"{who} died of {_signal_name(ending.signal)}"
    message += f" while it loaded sample {words.listed(stack.samples, 4)}." if stack.samples else "."
    advice = "Native code failed below the innermost call. Check what that call was given, and the library's version."
    if ending.signal == signal.SIGABRT:
        advice = "Native code ended the process on purpose, and has most likely said why on stderr."
    return finding_at(stack, CRASH, message, advice, stacks=[stack])


def _signal_name(number: int) -> str:
    name = next((each.name for each in signal.Signals if each == number), f"signal {number}")
    return f"{_SIGNALS[number]} ({name})" if number in _SIGNALS else name


def with_endings(run: StoredRun, stored: Found) -> Found:
    """Replaces each rank's own account of a crash or a hang with that of its whole attempt."""
    processes, others = read_processes(run)
    own = {id(part): finding for part, finding in stored if finding.kind in (CRASH, OUT_OF_MEMORY)}
    found = [(part, _settled(part, each)) for part, each in stored if each.kind not in (CRASH, OUT_OF_MEMORY, HANG)]
    latest = {part.status.rank: part for part in run.parts}
    attempts: defaultdict[int | None, list[tuple[Part, Process]]] = defaultdict(list)
    for part, process in processes:
        attempts[None if latest[process.rank] is part else part.status.attempt].append((part, process))
    launchers = others + [end for _, each in processes if (end := each.vitals.ending) and end.exit_codes]
    for number, members in attempts.items():
        launch = _Attempt(members, own, launchers, [finding for _, finding in found], is_latest=number is None)
        for finding in launch.findings():
            if number is not None:
                finding = replace(finding, severity="info", notes=[*finding.notes, "The job was then restarted."])
            found.append((next((part for part, each in members if each.rank == finding.rank), members[0][0]), finding))
    if not any(finding.severity == "error" for _, finding in found):
        found += _without_a_part(run, others)
    return found


def _settled(part: Part, finding: Finding) -> Finding:
    """Growth is a remark while it may yet stop, which in a killed job it never did."""
    is_final = finding.key == STILL_GROWING and part.status.state == "killed"
    return replace(finding, severity="warning") if is_final else finding


def _without_a_part(run: StoredRun, endings: list[Ending]) -> Found:
    """A job may die before it has a part, and a launcher may raise after its ranks have ended."""
    # A helper process may die, and the job go on well.
    died = [died_of(each) for each in endings if each.how == "died" and run.state not in ("running", "finished")]
    raised = [
        finding_at(replace(each.stack, step=run.steps), CRASH, last.headline, traceback=each.traceback)
        for each in endings
        for last in each.traceback[-1:]
        if each.how == "raised"
    ]
    nowhere = Part(run.path, PartStatus(0, 0, "killed", 0, "", 0, 0.0, 0.0, None))
    return [(nowhere, finding) for finding in (died or raised)[:1]]


class _Attempt:
    """The processes that ran together, and their launcher's ending."""

    def __init__(
        self,
        members: list[tuple[Part, Process]],
        own: dict[int, Finding],
        others: list[Ending],
        found: list[Finding],
        *,
        is_latest: bool,
    ) -> None:
        if any(each.how == "interrupted" for each in others):  # `mp.spawn` hides Ctrl-C from its children's endings.
            members = [(part, _interrupted(each) if each.how == "finished" else each) for part, each in members]
        self._members, self._own, self._found = members, own, found
        self._is_latest = is_latest
        self._processes = [process for _, process in members]
        self._exit_codes = {pid: code for ending in others for pid, code in ending.exit_codes.items()}

    def findings(self) -> list[Finding]:
        if (crash := self._first_crash()) is not None:
            return [crash]
        if any(each.how == "halted" and not each.is_stuck for each in self._processes):
            return []
        ending = self._vanished_rank() or self._hang() or self._rank_that_left()
        return [ending] if ending else list(filter(None, [stall_remark(self._processes)]))

    def _first_crash(self) -> Finding | None:
        crashes = []
        for part, process in self._members:
            ending = process.vitals.ending
            if id(part) in self._own:
                crashes.append((ending.time if ending else part.status.updated, self._own[id(part)]))
            elif ending is not None and ending.how == "died" and not process.is_stuck:
                crashes.append((ending.time, replace(died_of(ending), rank=process.rank)))
        if not crashes:
            return None
        first, *later = (finding for _, finding in sorted(crashes, key=lambda pair: (pair[1].step, pair[0])))
        alike: defaultdict[str, list[int]] = defaultdict(list)
        for each in later:
            alike["in the same way." if each.message == first.message else f"too: {each.message}"].append(each.rank)
        notes = [f"{words.ranks(ranks).capitalize()} failed {how}" for how, ranks in list(alike.items())[:3]]
        return self._with_followers(replace(first, notes=[*first.notes, *notes]))

    def _with_followers(self, finding: Finding) -> Finding:
        others = (each for each in self._processes if each.rank != finding.rank and each.vitals.ranks > 1)
        ranks = [each.rank for each in others if each.how in ("followed", "terminated") or each.is_stuck]
        notes = [f"It began on rank {finding.rank}, and {words.ranks(ranks)} only followed."] if ranks else []
        return replace(finding, notes=[*finding.notes, *notes])

    def _vanished_rank(self) -> Finding | None:
        gone = [pair for pair in self._members if pair[1].vanished and not (pair[1].how or pair[1].is_stuck)]
        for part, process in sorted(gone, key=lambda pair: pair[0].status.updated):
            code = self._exit_codes.get(str(part.status.pid))
            later = [each for each in self._processes if _outlived(each, part.status.updated)]
            # The others stop in the step that it died in, which its own record may not have reached.
            step = max(part.status.steps, min((each.stacks[0].step for each in later), default=0))
            place = Stack([], [process.rank], step)
            if code in (None, -signal.SIGKILL) and (memory := process.vitals.memory) and _was_exhausted(memory):
                return self._with_followers(self._killed_for_memory(place, memory))
            if code in (-signal.SIGTERM, -signal.SIGINT) or not (later or code):
                continue
            how = "was killed, or left by os._exit" if not code else f"exited with status {code} and no exception"
            how = f"was killed by {_signal_name(-code)}" if code and code < 0 else how
            advice = "Look in the system's log (`dmesg`) and the scheduler's for what ended it."
            message, stacks = f"Rank {process.rank} {how}, while others lived.", (each.stacks[0] for each in later)
            return self._with_followers(finding_at(place, CRASH, message, advice, stacks=group_stacks(stacks)[:8]))
        return None

    def _killed_for_memory(self, place: Stack, memory: MemoryState) -> Finding:
        message = (
            f"The process was killed as memory ran out: it held {words.size(memory.resident)}, "
            f"and {words.size(memory.available)} of {words.size(memory.limit)} were left."
        )
        for growth in self._found:
            if growth.kind == MEMORY_GROWTH and [growth.rank] == place.ranks:
                notes = [f"Memory had been growing since step {growth.step}: {growth.message}"]
                return finding_at(place, OUT_OF_MEMORY, message, growth.advice, source=growth.source, notes=notes)
        advice = "The scalar memory/host has its course. Loader workers and other processes count towards the limit."
        return finding_at(place, OUT_OF_MEMORY, message, advice)

    def _hang(self) -> Finding | None:
        if (hang := hang_of(self._processes)) is None:
            return None
        died = [(each.rank, end) for each in self._processes if (end := each.vitals.ending) and end.how == "died"]
        notes = [f"Rank {rank} then died of {_signal_name(ending.signal)}." for rank, ending in died[:1]]
        return replace(hang, notes=[*hang.notes, *notes])

    def _rank_that_left(self) -> Finding | None:
        """For ranks that lost another, which neither raised nor died."""
        endings = sorted(filter(None, (each.vitals.ending for each in self._processes)), key=lambda each: each.time)
        first = next((each for each in endings if each.how == "followed" and each.traceback), None)
        if first is None or any(each.how in ("interrupted", "paused") for each in endings):
            return None
        lost = f"Rank {min(first.stack.ranks, default=0)} then failed with {first.traceback[-1].headline}"
        for left in endings:
            rank, steps = min(left.stack.ranks, default=0), words.counted(left.stack.step, "step")
            if left.how == "terminated" and left.time <= first.time:
                message = f"Rank {rank} got SIGTERM after {steps}, and others failed for the lack of it."
                return replace(finding_at(left.stack, CRASH, message, notes=[lost]), severity="info")
            if left.how == "finished":
                message = f"Rank {rank} ended after {steps}, while others still needed it."
                advice = "Give the ranks equally many batches, and have them agree on when to stop."
                details: dict[str, Any] = {"notes": [lost], "traceback": first.traceback, "stacks": [first.stack]}
                return finding_at(
                    left.stack, CRASH, message, advice, source=left.stack.source or first.stack.source, **details
                )
        if not self._is_latest:  # It may be a launcher, whose ranks have taken its number since.
            return None
        advice = "If another machine has a run folder of its own, the cause may be there. Copy that into this one."
        return finding_at(first.stack, CRASH, first.traceback[-1].headline, advice, traceback=first.traceback)


def _interrupted(process: Process) -> Process:
    ending = process.vitals.ending
    return replace(process, vitals=replace(process.vitals, ending=ending and replace(ending, how="interrupted")))


def _outlived(process: Process, moment: float) -> bool:
    """Whether it lived on past that moment, and could not do without the others."""
    ending = process.vitals.ending
    if process.vitals.ranks < 2 or not process.stacks:
        return False
    if ending is None:
        return process.is_stuck and not process.vanished
    return ending.how in ("followed", "terminated", "timed_out") and ending.time >= moment


def _was_exhausted(memory: MemoryState) -> bool:
    return memory.available - max(memory.rate, 0) * _UNSEEN_SECONDS <= _LAST_SHARE * memory.limit


def told_once(found: Found, kinds: Sequence[str]) -> Found:
    """For kinds that every rank finds for itself, each with figures of its own."""
    for kind in kinds:
        same = sorted((pair for pair in found if pair[1].kind == kind), key=lambda pair: pair[1].severity == "info")
        if len(same) > 1:
            part, first = same[0]
            if ranks := [finding.rank for _, finding in same if finding.rank != first.rank]:
                first = replace(first, notes=[*first.notes, f"It was also found on {words.ranks(ranks)}."])
            found = [*(pair for pair in found if pair[1].kind != kind), (part, first)]
    return found
