"""Records memory at each step, and names the variable in which tensors or graphs of finished steps pile up."""

import re
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

from traindbg.core import words
from traindbg.core.records import Check, Finding, Severity
from traindbg.findings.endings import MEMORY_GROWTH, OUT_OF_MEMORY, STILL_GROWING
from traindbg.runtime.health.holders import Holder, Path, Search
from traindbg.runtime.health.host import PAGE_BYTES, Counters, HostMemory
from traindbg.runtime.health.introspection import Introspection
from traindbg.runtime.health.stacks import Visit, visits_of
from traindbg.runtime.health.statements import Statement, statements_about
from traindbg.runtime.health.vitals import VitalsRecorder
from traindbg.runtime.health.watchdog import Watchdog
from traindbg.runtime.job import WatchedJob
from traindbg.store.vitals import MemoryState

MEMORY, GROWTH = "the record of memory", "the search for growing memory"
HOST = "memory/host"
FRESH_SECONDS = 0.01  # Steps that are shorter share a reading.
FIRST_STEP = 3  # By then the optimizer has its state.
FIRST_RISE, LARGEST_RISE = 8 << 20, 512 << 20  # That leads to a look. It doubles after each look that finds nothing.
LEAST_BYTES = 24 << 20  # Of tensors that pile up.
LEAST_RISE = 16 << 20  # Of the memory in use, while graphs pile up.
FEWEST_LOOKS = 3
_SHORTEST_GAP, _FIRST_GAP = 4, 2
_SHORT_SHARE = 0.25  # Of the limit. With less available, the vitals have the state of memory.
_READS_A_NUMBER = re.compile(r"\.(item|tolist)\(|\bfloat\(")


class _Look(NamedTuple):
    """One holder at one step."""

    step: int
    time: float
    used: dict[str, float]  # The bytes in use, by scalar.
    holder: Holder


class MemoryWatch:
    """Searches the job's variables only while memory rises, and at ever longer intervals."""

    def __init__(
        self, job: WatchedJob, introspection: Introspection, vitals: VitalsRecorder, watchdog: Watchdog
    ) -> None:
        self._job, self._introspection, self._vitals = job, introspection, vitals
        self._pages = job.cleanup.enter_context(closing(Counters("/proc/self/statm")))
        self._host = HostMemory()
        self._read_at = 0.0
        self._scalars: list[tuple[str, float]] = []
        self._used: dict[str, float] = {}
        self._next_step, self._is_looking = FIRST_STEP, False
        self._floor, self._rise = float("inf"), FIRST_RISE
        self._series: dict[Path, list[_Look]] = {}  # For each holder, the looks through which it has grown.
        self._released: set[Path] = set()
        self._guilty: Holder | None = None  # Of the finding that may yet be withdrawn.
        self._finding: Finding | None = None
        self._room: tuple[float, int] | None = None  # When it was last read, and the bytes.
        job.events.step_may_end.subscribe(MEMORY, self._record)
        watchdog.tick.subscribe(MEMORY, self._note_shortage)
        if MEMORY_GROWTH not in job.options.ignore:
            job.events.step_began.subscribe(GROWTH, self._step_began)
            job.recorder.tick.subscribe(GROWTH, self._announce)
            job.events.job_ended.subscribe(GROWTH, self._job_ended)
            job.incidents.set_check(
                Check(MEMORY_GROWTH, "not_run", "The job took too few steps, or memory can't be read.")
            )

    def _record(self) -> None:
        if (now := time.perf_counter()) - self._read_at > FRESH_SECONDS:
            resident = float(self._pages.second() * PAGE_BYTES)
            self._read_at, self._used = now, {HOST: resident} if resident else {}
            self._scalars = list(self._used.items())
            for device, memory in self._introspection.device_memory().items():
                self._used[name := f"memory/{device}"] = float(memory.allocated)
                self._scalars += zip((name, f"{name}/peak", f"{name}/reserved"), map(float, memory), strict=True)
        for name, value in self._scalars:
            self._job.buffer.add_scalar(name, value)

    def _note_shortage(self) -> None:
        """The system gives no warning before it kills, so the record must be there beforehand."""
        now, before = time.monotonic(), self._room
        is_short = self._vitals.vitals.memory is not None
        if (before is not None and now - before[0] < 1.0 and not is_short) or (room := self._host.room()) is None:
            return
        available, limit = room
        self._room, rate = (now, available), (before[1] - available) / (now - before[0]) if before else 0.0
        if available - 4 * max(rate, 0) < _SHORT_SHARE * limit:
            self._vitals.update(memory=MemoryState(self._pages.second() * PAGE_BYTES, available, limit, rate))
        elif is_short:
            self._vitals.update(memory=None)

    def _step_began(self) -> None:
        if (guilty := self._guilty) is not None and guilty.first is not None and guilty.first() is None:
            self._released.add(guilty.path)
            self._set_finding(None, None)
        step = self._job.clock.step
        if step < self._next_step or not self._used:
            return
        used = sum(self._used.values())
        self._floor = min(self._floor, used)
        if self._is_looking:
            self._is_looking = False
            self._look(step)
            streaks = [step - looks[0].step for looks in self._series.values() if len(looks) > 1]
            self._next_step = step + max(_SHORTEST_GAP, max(streaks, default=0) // 6)
        elif used - self._floor >= self._rise or self._series:
            self._is_looking, self._next_step = True, step + _FIRST_GAP
            self._introspection.begin_look()
        else:
            self._next_step = step + (_SHORTEST_GAP if step < 64 else 16)
        if step >= 5 * FIRST_STEP:
            self._job.incidents.set_check(Check(MEMORY_GROWTH, "passed"))

    def _look(self, step: int) -> None:
        visits, earlier, now = visits_of(sys._getframe()), self._series, time.monotonic()
        search = Search(self._introspection, self._introspection.end_look()).run(visits)
        self._series, has_grown = {}, False
        for path, holder in search.holders.items():
            looks = earlier.get(path, [])
            if looks and (first := looks[-1].holder.first) is not None and first() is None:
                self._released.add(path)
            grew = bool(looks) and _has_grown(looks[-1].holder, holder, is_counted=not search.ran_out_of_nodes)
            holder.feeds_training |= grew and looks[-1].holder.feeds_training
            self._series[path] = [*looks[:1], *looks[1:][-1:]] * grew + [_Look(step, now, self._used, holder)]
            has_grown |= grew and (path not in self._released or holder.nodes > 0)
        self._judge(visits)
        if earlier and not has_grown:
            self._series, self._floor = {}, sum(self._used.values())
            self._rise = min(2 * self._rise, LARGEST_RISE)

    def _judge(self, visits: list[Visit]) -> None:
        growing = {path: looks for path, looks in self._series.items() if len(looks) >= FEWEST_LOOKS}
        outer = {path[:-1] for path in growing}
        files = {each.site.code.co_filename for each in visits}
        innermost = [looks for path, looks in growing.items() if path not in outer]
        if self._finding is not None and self._guilty is None:  # Graphs have piled up, which no later look undoes.
            innermost = [looks for looks in innermost if looks[-1].holder.nodes > looks[0].holder.nodes]
        for looks in sorted(innermost, key=lambda each: (-_nodes_gained(each), -each[-1].holder.bytes)):
            if (finding := self._finding_of(looks, self._bytes_alike(looks[-1].holder, growing), files)) is not None:
                self._set_finding(finding, None if _nodes_gained(looks) else looks[-1].holder)
                return
        if self._guilty is not None:
            self._set_finding(None, None)

    def _bytes_alike(self, holder: Holder, growing: dict[Path, list[_Look]]) -> float:
        """With the other growing lists of one dictionary, as when a hook has one for each layer."""
        if holder.path[:-1] not in growing or not holder.path[-1].startswith("["):
            return holder.bytes
        return sum(looks[-1].holder.bytes for path, looks in growing.items() if path[:-1] == holder.path[:-1])

    def _finding_of(self, looks: list[_Look], held: float, files: set[str]) -> Finding | None:
        first, last = looks[0], looks[-1]
        holder, steps = last.holder, last.step - first.step
        place, rise = max(
            ((name, used - first.used.get(name, used)) for name, used in last.used.items()), key=lambda pair: pair[1]
        )
        has_graphs = _nodes_gained(looks) >= steps / 8
        if has_graphs and (rise < LEAST_RISE or holder.is_bounded):
            return None
        if not has_graphs:
            is_meant = holder.is_bounded or holder.feeds_training or holder.path in self._released
            if is_meant or held < LEAST_BYTES or rise < (holder.bytes - first.holder.bytes) / 2:
                return None
        statement = _keeping_statement(holder, files, has_graphs=has_graphs)
        if holder.is_tensor and not has_graphs and not (statement and statement.joins_tensors):
            return None  # The step's own tensors grow with its inputs.
        new_bytes = holder.bytes - first.holder.bytes
        if has_graphs and new_bytes < rise / 2:  # Otherwise `detach` would free little.
            what, gained, whole = "the autograd graphs of finished steps", _nodes_gained(looks), holder.nodes
            advice = "Keep a number (`.item()`) or a tensor without its graph (`.detach()`)."
        else:
            count = "" if holder.is_tensor else f"{words.counted(holder.tensors, 'tensor')} with "
            what = f"{count}{words.size(holder.bytes)} of finished steps{', and their graphs' * has_graphs}"
            gained, whole = new_bytes, holder.bytes
            advice = "Keep only what is needed, such as a running sum, or clear it once it has been used."
            advice += " Detach what is kept." * has_graphs
        where = "The host's memory" if place == HOST else f"The memory of {place.removeprefix('memory/')}"
        message = f"`{holder.name}` keeps {what}. {where} grows by {words.size(rise / steps)} a step."
        room = self._room_of(place)
        notes = [] if room is None or rise <= 0 else [_forecast(room, rise, first, last)]
        is_urgent = has_graphs or (room is not None and room < held)
        began = max(round(last.step - steps * whole / gained), 0) if gained > 0 else first.step
        severity: Severity = "warning" if is_urgent else "info"
        return Finding(
            STILL_GROWING,
            MEMORY_GROWTH,
            severity,
            min(began, first.step),
            message,
            advice,
            last_step=last.step,
            source=statement.source if statement else None,
            notes=notes,
        )

    def _room_of(self, place: str) -> float | None:
        if place == HOST:
            return (self._host.room() or [None])[0]
        capacity = self._introspection.device_capacity(device := place.removeprefix("memory/"))
        return capacity and max(capacity - self._introspection.device_memory()[device].peak, 0)

    def _set_finding(self, finding: Finding | None, guilty: Holder | None) -> None:
        if finding is not None and self._finding is not None and finding.source == self._finding.source:
            finding = replace(finding, step=min(finding.step, self._finding.step))
        self._finding, self._guilty = finding, guilty
        self._job.incidents.withdraw(STILL_GROWING) if finding is None else self._job.incidents.record(finding)

    def _announce(self) -> None:
        """On the recorder's thread, where only the first rank to find it prints it."""
        if (finding := self._finding) is not None and finding.severity == "warning":
            self._job.incidents.announce(finding)

    def _job_ended(self, error: BaseException | None) -> None:
        """A job that was cut short might yet have freed them."""
        if self._finding is not None and not (isinstance(error, Exception) or self._job.incidents.halted):
            self._job.incidents.record(replace(self._finding, severity="warning"))

    def explain(self, finding: Finding, visits: list[Visit]) -> Finding:
        """Adds, to a failed allocation, whether memory had been growing, and the variables that hold the most."""
        if finding.kind != OUT_OF_MEMORY:
            return finding
        notes, advice = [], finding.advice
        if (growth := self._finding) is not None:
            self._job.incidents.record(replace(growth, severity="warning"))
            notes.append(f"Memory had been growing since step {growth.step}: {growth.message}")
            advice = growth.advice
        elif self._job.clock.step > 5 * FIRST_STEP and MEMORY_GROWTH not in self._job.options.ignore:
            notes.append("No variable was seen to pile up tensors in earlier steps.")
        holders = Search(self._introspection).run(visits).holders.values()
        largest = sorted((each for each in holders if each.parent is None), key=lambda each: -each.bytes)[:3]
        if shown := [f"`{each.name}` {words.size(each.bytes)}" for each in largest if each.bytes >= 1 << 20]:
            notes.append(f"The variables that hold the most in tensors: {', '.join(shown)}.")
        return replace(finding, notes=[*finding.notes, *notes], advice=advice)


def _has_grown(before: Holder, now: Holder, *, is_counted: bool) -> bool:
    has_more_nodes = now.nodes > before.nodes if is_counted else now.nodes > 0
    return (
        has_more_nodes
        or now.tensors > before.tensors
        or (now.bytes > before.bytes + 4096 and now.tensors == before.tensors)
    )


def _nodes_gained(looks: list[_Look]) -> float:
    return max(looks[-1].holder.nodes - looks[0].holder.nodes, 0.0)


def _forecast(room: float, rise: float, first: _Look, last: _Look) -> str:
    step, seconds = last.step + room / rise * (last.step - first.step), room / rise * (last.time - first.time)
    when = f"near step {float(f'{step:.2g}'):,.0f}, in {words.duration(seconds)}"
    return f"At this rate, the {words.size(room)} that are left run out {when}."


def _keeping_statement(holder: Holder, files: set[str], *, has_graphs: bool) -> Statement | None:
    """One that adds to the holder itself, or else one that calls what holds it, such as a library's metric."""
    for level, (names, owner) in enumerate(_names_outwards(holder)):
        found = [each for each in statements_about(names, files) if each.use != "assigns" or has_graphs]

        def likelihood(each: Statement, owner: str = owner) -> tuple[bool, ...]:
            drops = _READS_A_NUMBER.search(each.text) or (has_graphs and ".detach(" in each.text)
            return (
                each.use in ("adds", "accumulates"),
                owner in (each.owner, each.function),
                not drops,
                holder.path[-1][1:-1] in each.text,
            )

        if found := [each for each in found if not level or each.use in ("adds", "calls")]:
            return max(found, key=likelihood)
    return None


def _names_outwards(holder: Holder | None) -> Iterator[tuple[set[str], str]]:
    """The names of each attribute and variable on its path, with the class or the function that has it."""
    aliases: list[str] = []
    while holder is not None:
        aliases += holder.aliases
        if not holder.path[-1].startswith("["):
            names = {name.lstrip(".") for name in (holder.path[-1], *aliases) if not name.startswith("[")}
            yield names - {"self"}, holder.owner or holder.path[0].partition(" ")[0]
            aliases = []
        holder = holder.parent
