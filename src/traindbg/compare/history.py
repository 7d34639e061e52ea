"""Reads one rank's rows, a few files at a time."""

import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from traindbg.compare.rows import Array, Window, joined, without_stats
from traindbg.compare.tolerance import precision_of
from traindbg.conditions.diagnoses.evidence import EvaluatingLine
from traindbg.core.records import SOME, WEIGHT_ROLES, Dumped, Source, Stats, TensorName, owner_and_role
from traindbg.findings.run import Run
from traindbg.store import arrays
from traindbg.store.blocks import STATS_COLUMNS, Tensors
from traindbg.store.dumps import read_index
from traindbg.store.fact_keys import HOLDS
from traindbg.store.part import Segment
from traindbg.store.reader import Part
from traindbg.store.recorded_blocks import RecordedBlocks, column_values
from traindbg.store.scan import open_columns

NO_END = sys.maxsize // 2
_FILES_AT_ONCE = 2
_SCALARS = ("loss", "learning_rate", "skipped")


@dataclass(frozen=True)
class Attempt:
    """The steps from `start` to `stop` of a rank's history. The part's own count begins at `start`."""

    part: Part
    start: int = 0
    stop: int = NO_END

    def own(self, start: int, stop: int) -> range:
        return range(max(start, self.start) - self.start, min(stop, self.stop) - self.start)


class History:
    """One rank's rows over its attempts, read forward in windows of steps."""

    def __init__(self, run: Run, attempts: list[Attempt], table: str = "stats", tensors: Tensors | None = None) -> None:
        self.run, self.attempts, self.rank = run, attempts, attempts[0].part.status.rank
        self.tensors = Tensors() if tensors is None else tensors
        self._table = table
        self._blocks = {each.part.path: RecordedBlocks(run, each.part, self.tensors) for each in attempts}
        self._files: dict[Path, Window] = {}  # Those of the latest window, whose last one is in the next too.

    @property
    def steps(self) -> int:
        """How many were completed."""
        last = self.attempts[-1]
        return last.start + last.part.status.steps

    @property
    def has_finished(self) -> bool:
        return self.attempts[-1].part.status.state == "finished"

    @property
    def has_modules(self) -> bool:
        """Whether its rows are those of modules, in the order in which they ran."""
        return self._table == "stats" and not self.run.is_foreign

    def reach(self, start: int) -> range | None:
        """The steps of the next few files, from `start` or from where there are rows again."""
        spans = [span for span in self._spans() if span.stop > start][:_FILES_AT_ONCE]
        return range(max(start, spans[0].start), max(span.stop for span in spans)) if spans else None

    def window(self, start: int, stop: int) -> Window:
        kept, self._files = self._files, {}
        pieces = []
        for attempt in self.attempts:
            if steps := attempt.own(start, stop):
                read = partial(self._read, self._blocks[attempt.part.path], kept)
                files = self.run.map_segments(self._table, read, steps=steps, parts=[attempt.part])
                pieces += [file.between(steps.start, steps.stop).shifted(attempt.start) for file in files]
        return joined(pieces)

    def close(self) -> None:
        self._files = {}

    @cached_property
    def dumps(self) -> dict[int, list[Dumped]]:
        """By step, in rising order."""
        found: dict[int, list[Dumped]] = {}
        for attempt in self.attempts:
            for dumped in read_index(attempt.part.path, self.rank, attempt.own(0, NO_END), self.run.note_damage):
                found.setdefault(dumped.step + attempt.start, []).append(dumped)
        return dict(sorted(found.items()))

    def with_dumps(self, window: Window, step: int) -> tuple[Window, dict[tuple[int, int], Dumped]]:
        """Adds rows for what was dumped and has none, such as an inner module's input. Keys are tensor and call."""
        keys = zip(window.tensor.tolist(), window.call.tolist(), strict=True)
        orders = dict(zip(keys, window.order.tolist(), strict=True))
        dumps, added, order = {}, [], -1.0
        for dumped in self.dumps[step]:
            key = self.tensors.number(dumped.model, dumped.name), dumped.call
            if key in orders:
                order = orders[key]
            elif self._table == "stats" and (name := _tensor_name(dumped)) is not None:
                output = self.tensors.number(dumped.model, f"{name.module}:output"), dumped.call
                order = orders[output] - 0.5 if output in orders and name.role == "input" else order + 1e-6
                added.append((self.tensors.add(name), dumped.call, precision_of(dumped.dtype), order))
            dumps[key] = dumped
        whole = joined([window, without_stats(step, added)])
        return whole[np.argsort(whole.order, kind="stable")], dumps

    @cached_property
    def scalars(self) -> dict[str, tuple[Array, Array]]:
        """Each one's steps and values."""
        pieces: dict[str, list[tuple[Array, Array]]] = {}
        for attempt in self.attempts:
            for file in self.run.map_segments("scalars", _read_scalars, parts=[attempt.part]):
                for name, (steps, values) in file.items():
                    kept = steps < attempt.stop - attempt.start
                    pieces.setdefault(name, []).append((steps[kept] + attempt.start, values[kept]))
        return {
            name: (np.concatenate([steps for steps, _ in each]), np.concatenate([values for _, values in each]))
            for name, each in pieces.items()
        }

    def texts(self, key: str) -> dict[tuple[str | None, str | None, str | None], None]:
        """The distinct models, names and texts of the facts with this key."""
        found = (fact for blocks in self._blocks.values() for fact in blocks.facts(key))
        return dict.fromkeys((fact.model, fact.name, fact.text) for fact in found)

    def evaluating_line(self, model: str | None, step: int, call: int) -> Source | None:
        """The line that made this call under `no_grad`."""
        attempt = self._attempt_at(step)
        facts = self._blocks[attempt.part.path].facts(EvaluatingLine.key)
        until = [
            each for each in facts if each.model == model and (each.value, each.call) <= (step - attempt.start, call)
        ]
        return EvaluatingLine.from_fact(until[-1]).source if until else None

    def look_up(
        self, step: int, names: Collection[str], columns: list[str]
    ) -> dict[tuple[int, int], tuple[object, ...]]:
        """Further columns for a few of one step's rows, by tensor and call."""
        attempt = self._attempt_at(step)
        steps, wanted = attempt.own(step, step + 1), ["model", "name", "call", *columns]
        rows = self.run.few_rows(self._table, attempt.part, steps=steps, names=names, columns=wanted)
        return {(self.tensors.number(model, name), call): tuple(rest) for model, name, call, *rest in rows}

    def _attempt_at(self, step: int) -> Attempt:
        return next((each for each in reversed(self.attempts) if each.start <= step), self.attempts[0])

    def _spans(self) -> Iterator[range]:
        for attempt in self.attempts:
            for segment in attempt.part.status.tables.get(self._table, []):
                stop = min(segment.last_step + attempt.start + 1, attempt.stop, NO_END)
                if span := range(segment.first_step + attempt.start, stop):
                    yield span

    def _read(self, blocks: RecordedBlocks, kept: dict[Path, Window], path: Path, segment: Segment) -> Window:
        window = kept.get(path)
        if window is None:
            with open_columns(path, segment) as columns:
                block = blocks.block(columns)
                dtypes, codes = arrays.read_codes(columns("dtype"))
                precisions = np.array([precision_of(dtype or "") for dtype in dtypes], np.int8).take(codes)
                steps, calls, order, *stats = map(block.column, ("step", "call", "seq", *STATS_COLUMNS))
            window = Window(steps, block.tensors, calls, precisions, order, tuple(stats))
            if (steps[1:] < steps[:-1]).any():
                raise ValueError("The steps are out of order.")
            _mark_uncounted(window, blocks)
        self._files[path] = window
        return window


def _mark_uncounted(window: Window, blocks: RecordedBlocks) -> None:
    for column, key in HOLDS.items():
        counts = window.stats[Stats._fields.index(column)]
        if counts.dtype.kind == "f" and (facts := blocks.measured(key)) is not None:
            near = (facts.steps >= window.step[0]) & (facts.steps <= window.step[-1])
            held = set(zip(*(each[near].tolist() for each in facts[:3]), strict=True))
            rows = np.flatnonzero(np.isnan(counts))
            keys = zip(*(each[rows].tolist() for each in (window.step, window.tensor, window.call)), strict=True)
            counts[rows[np.array([each in held for each in keys], bool)]] = SOME


def _read_scalars(path: Path, segment: Segment) -> dict[str, tuple[Array, Array]]:
    with open_columns(path, segment) as columns:
        names, codes = arrays.read_codes(columns("name"))
        steps, values = column_values(columns, "step"), column_values(columns, "value")
    wanted = ((name, codes == code) for code, name in enumerate(names) if name and name.startswith(_SCALARS))
    return {name: (steps[rows], values[rows]) for name, rows in wanted}


def _tensor_name(dumped: Dumped) -> TensorName | None:
    """None for an op's tensor."""
    owner, role = owner_and_role(dumped.name)
    return None if role not in WEIGHT_ROLES and "@" in owner else TensorName(dumped.model, dumped.name, owner, role)
