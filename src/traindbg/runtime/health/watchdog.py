"""Notices, off the job's thread, that the job has stopped making progress, and says where it stands."""

import os
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import replace

from traindbg.core import words
from traindbg.core.errors import TraindbgError
from traindbg.core.records import Finding
from traindbg.core.threads import HiddenThread
from traindbg.findings.hangs import HANG, hang_of, stall_remark
from traindbg.findings.processes import Process
from traindbg.findings.run import Run
from traindbg.report.stack_text import stack_lines
from traindbg.report.terminal import print_lines, print_notice
from traindbg.runtime.events import Event
from traindbg.runtime.health.native_dumps import BEAT_SECONDS, NativeDumps
from traindbg.runtime.health.stacks import Visit, awaits_a_person, innermost
from traindbg.runtime.health.vitals import VitalsRecorder
from traindbg.runtime.job import WatchedJob
from traindbg.runtime.ranks import within
from traindbg.store.part import claim
from traindbg.store.stack_dumps import read_ending
from traindbg.store.vitals import Stall, process_file

WATCHDOG = "the watch for hangs"
TICK_SECONDS = 0.25
# Without --hang-after, a job may stand still for this many times its longest stop so far, and at least for so long.
PACE_FACTOR, SECONDS_IF_ASLEEP, SECONDS_IF_BUSY = 3, 30.0, 300.0
FIRST_STEPS = 3  # They compile and fill caches, so they count as busy.
FIRST_LOOK_SECONDS = 5.0  # The stacks are taken early, in case the job's own timeout is the shorter.
_BUSY_SHARE = 0.1  # Of a processor.
_MOST_ENDED = 4
_SETTLING_TICKS = 6
_LONGEST_PAUSE_BETWEEN_READS = 30.0
_DISK_SECONDS = 10.0


class Watchdog:
    """Counts the time without progress in ticks of its own thread, so a job that was stopped and resumed has none."""

    def __init__(self, job: WatchedJob, vitals: VitalsRecorder) -> None:
        self.tick: Event[[]] = Event(job.guard)  # On its thread.
        self.stacks = vitals.all_stacks
        self._job, self._vitals = job, vitals
        self._native: NativeDumps | None = None
        self._lock, self._closing = threading.RLock(), threading.Event()
        self._progress = self._read_progress()
        self._silence = self._longest = 0.0
        self._processor_time = time.process_time()  # As of the last progress.
        self._stall: Stall | None = None  # It is reported once it is in the vitals.
        self._next_look = self._next_read = self._next_try = 0.0  # In seconds of silence.
        self._is_told = self._is_printed = self._is_ending = False
        self._modules = len(sys.modules)
        self._lines: deque[tuple[str, int] | None] = deque(maxlen=_SETTLING_TICKS)
        job.cleanup.callback(self._closing.set)
        job.guard.protect(WATCHDOG, HiddenThread(self._watch).start)()

    @property
    def stalled_for(self) -> float | None:
        return self._silence if self.open_stall()[1] else None

    def open_stall(self) -> tuple[Stall | None, bool]:
        """The stall that the job is in, and whether it has lasted long enough to be reported."""
        self._adopt_native_dump()
        stall = self._stall if self._read_progress() == self._progress else None
        return stall, stall is not None and self._vitals.vitals.stall is not None

    def watch_the_gil(self, native: NativeDumps) -> None:
        if HANG not in self._job.options.ignore and self._job.ends_with_process:
            self._native = native
            notice = (
                f"Native code has kept the GIL for too long. `traindbg report {self._job.recorder.folder}` tells where."
            )
            self._job.events.step_began.subscribe(WATCHDOG, self._training_began)
            native.start_watching(f"traindbg: {notice}\n")

    def settle(self, *, keeps_stall: bool, has_given_up: bool = False) -> None:
        """The job is ending, and what it does from here on is no stall."""
        with self._lock:
            stall, is_reported = self.open_stall()
            self._closing.set()
            if self._native is not None:
                self._native.state.most_beats = 0
            if stall is None or not keeps_stall:
                self._end_stall()
            elif is_reported or has_given_up:
                self._vitals.update(stall=replace(stall, seconds=self._silence))
                if not self._job.incidents.halted:  # A reader has the last word.
                    self._job.incidents.withdraw(HANG)
                elif self._job.ranks.size == 1 and (hang := self._own_hang()):  # With the wait's whole length.
                    self._job.incidents.record(hang)

    def end_if_stalled(self) -> bool:
        """For an order to terminate, which a stuck thread would never take."""
        job = self._job
        if not self.open_stall()[1] or job.end_process is None or not job.options.can_halt:
            return False
        if not self._is_ending:
            self._is_ending = True
            HiddenThread(job.guard.protect(WATCHDOG, job.incidents.end_stuck_rank)).start()
        return True

    def _read_progress(self) -> tuple[int, int, int]:
        """A module's row counts too, for a model that loops within one call."""
        return self._job.timer.progress, self._job.buffer.flushes, len(self._job.buffer)

    def _watch(self) -> None:
        check, before = self._job.guard.protect(WATCHDOG, self._check), time.monotonic()
        while not self._closing.wait(TICK_SECONDS):
            now = time.monotonic()
            if HANG not in self._job.options.ignore:
                check(min(now - before, 4 * TICK_SECONDS))
            self.tick.emit()
            before = now
            if self._native is not None and WATCHDOG in self._job.guard.failed:
                self._native.state.most_beats = 0

    def _limit(self, *, is_busy: bool) -> float:
        is_slow = is_busy or self._job.clock.step < FIRST_STEPS
        least = SECONDS_IF_BUSY if is_slow else SECONDS_IF_ASLEEP
        return self._job.options.hang_after or max(least, PACE_FACTOR * self._longest)

    def _set_native_limit(self, *, applies: bool) -> None:
        if self._native is not None and not self._closing.is_set():
            self._native.state.most_beats = int(self._limit(is_busy=True) / BEAT_SECONDS) + 2 if applies else 1 << 62

    def _training_began(self) -> None:
        """The GIL may be lost before the next tick."""
        self._job.events.step_began.unsubscribe(self._training_began)
        self._set_native_limit(applies=True)

    def _check(self, seconds: float) -> None:
        job = self._job
        self._adopt_native_dump()
        with self._lock:
            if self._closing.is_set():
                return
            progress = self._read_progress()
            is_excused = job.timer.is_paused or job.ranks.is_at_fault
            self._set_native_limit(applies=job.recorder.is_on_disk and not is_excused)
            if progress != self._progress or is_excused or self._is_excused(visits := self._vitals.visits()):
                self._longest = max(self._longest, self._silence if self._progress[0] else 0.0)
                self._end_stall()
                self._progress, self._silence, self._processor_time = progress, 0.0, time.process_time()
                return
            self._silence += seconds
        limit = self._limit(is_busy=time.process_time() - self._processor_time > _BUSY_SHARE * self._silence)
        is_due = self._silence >= limit and self._vitals.vitals.stall is None
        wants_look = self._has_moved(visits) or self._silence >= max(
            self._next_look, FIRST_LOOK_SECONDS, 2 * self._longest
        )
        if (is_due or wants_look) and self._may_be_stuck(visits):
            self._look(reports=is_due)
        if self._vitals.vitals.stall is not None:
            self._tell()
            if job.ranks.has_heard_of_halt and not job.options.pdb:
                self.end_if_stalled()

    def _is_excused(self, visits: list[Visit]) -> bool:
        """At a prompt, or while an import gets on."""
        before, self._modules = self._modules, len(sys.modules)
        imports = self._modules != before and any(each.is_in("<frozen importlib._bootstrap>") for each in visits)
        return (imports and self._vitals.vitals.stall is None) or awaits_a_person(visits)

    def _has_moved(self, visits: list[Visit]) -> bool:
        """Whether the thread has settled at another line than the stall has, as from a checkpoint to a barrier."""
        user = innermost(visits)
        self._lines.append(line := user and (user.site.file, user.site.line))
        source = self._stall and self._stall.stacks[0].source
        return bool(
            line and source and line != (source.file, source.line) and self._lines.count(line) == _SETTLING_TICKS
        )

    def _may_be_stuck(self, visits: list[Visit]) -> bool:
        """A process without a part may be a launcher or an idle helper, or may still be importing."""
        job = self._job
        if job.recorder.is_on_disk:
            return True
        if self._silence < self._next_try or any(map(_waits_for_children, visits)):
            return False
        self._next_try = 1.1 * self._silence
        if job.timer.progress or job.clock.driver != "calls" or job.recorder.is_awaited():
            return True
        stack = self._vitals.stack(visits, is_live=True)
        return bool(stack.collective) or stack.phase == "input"

    def _look(self, *, reports: bool) -> None:
        """Again each time that the stall has doubled or moved."""
        job, stacks, earlier = self._job, self._vitals.all_stacks(), self._stall
        if reports and not job.recorder.ensure_part_at_failure(trains=job.clock.driver != "calls"):
            return
        stacks = [replace(each, ranks=[job.recorder.rank]) for each in stacks]
        with self._lock:
            if self._closing.is_set() or self._read_progress() != self._progress:
                return
            if earlier is not None and (stacks[0].handling or not stacks[0].source):  # It is on its way out.
                stacks = earlier.stacks
            self._stall = Stall(earlier.since if earlier else time.time() - self._silence, self._silence, stacks)
            self._next_look = 2 * self._silence
            if reports or self._vitals.vitals.stall is not None:
                self._vitals.update(stall=self._stall)
        if reports:
            job.events.stalled.emit()
            job.recorder.flush(1.0)

    def _tell(self) -> None:
        """The first rank to stall reads the others' records, ever more rarely, until they have all stalled too."""
        job, part = self._job, self._job.recorder.part
        if self._is_told or self._silence < self._next_read:
            return
        if job.ranks.size == 1:
            hang = self._own_hang()
        elif self._next_read or within(
            _DISK_SECONDS, lambda: claim(part, f"stall {job.clock.step} {self._progress[0]}")
        ):
            self._next_read = self._silence + min(self._silence / 8, _LONGEST_PAUSE_BETWEEN_READS)
            hang = within(_DISK_SECONDS, self._hang_of_all_ranks)
        else:
            hang, self._is_told = None, True
        with self._lock:
            if hang is None or self._closing.is_set():
                return
            self._is_told = True
            job.incidents.record(hang)
        key = f"hang {hang.rank} {hang.step} {hang.source and hang.source.line}"
        if job.ranks.size == 1 or within(_DISK_SECONDS, lambda: claim(part, key)):
            print_notice(f"No progress for {words.duration(self._silence)}, in step {hang.step}. {hang.message}")
            lines = stack_lines(hang.stacks, name_ranks=job.ranks.size > 1, is_brief=True)
            print_lines([[(" " * len("traindbg: "), ""), *line] for line in lines])
            self._is_printed = True
        if job.options.on_hang == "halt":
            self.end_if_stalled()

    def _own_hang(self) -> Finding | None:
        return hang_of([Process(self._job.recorder.rank, self._vitals.vitals)])

    def _hang_of_all_ranks(self) -> Finding | None:
        with suppress(TraindbgError):
            found = Run(self._job.recorder.folder).findings
            return next((each for each in found if each.kind == HANG and each.severity == "error"), None)
        return None

    def _end_stall(self) -> None:
        job, stall, self._stall = self._job, self._vitals.vitals.stall, None
        self._next_look = self._next_read = self._next_try = 0.0
        self._is_told = False
        if stall is None:
            return
        ended = [*self._vitals.vitals.ended_stalls, replace(stall, seconds=self._silence)]
        self._vitals.update(stall=None, ended_stalls=sorted(ended, key=lambda each: -each.seconds)[:_MOST_ENDED])
        if job.incidents.get(HANG) is not None and self._is_printed and not self._closing.is_set():
            print_notice(f"The job went on after {words.duration(self._silence)}.")
        self._is_printed = False
        remark = stall_remark([Process(job.recorder.rank, self._vitals.vitals)]) if job.ranks.size == 1 else None
        job.incidents.withdraw(HANG) if remark is None else job.incidents.record(remark)

    def _adopt_native_dump(self) -> None:
        """Python runs again, so the stall that the machine code saw is this class's to follow."""
        if self._native is None:
            return
        with self._lock:
            state = self._native.state
            beats, state.silent_beats = state.silent_beats, 0
            if not 0 < state.most_beats < beats:
                return
            stem = process_file(self._job.recorder.folder, "stuck", os.uname().nodename, os.getpid())
            seen = read_ending(stem)
            stem.with_suffix(".txt").unlink(missing_ok=True)
            if seen is not None:
                if self._job.clock.step == seen.stack.step:  # What progress there was came before the stall.
                    self._progress = self._read_progress()
                self._silence += beats * BEAT_SECONDS
                self._stall = Stall(time.time() - self._silence, self._silence, [seen.stack])
                self._vitals.update(stall=self._stall)
                self._is_told, self._next_look = True, 2 * self._silence


def _waits_for_children(visit: Visit) -> bool:
    return visit.is_in(("multiprocessing/spawn.py", "multiprocessing/process.py"), "join") or visit.is_in(
        "/subprocess.py"
    )
