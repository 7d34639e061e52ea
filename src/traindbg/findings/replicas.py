"""Compares data-parallel ranks: their weights should be equal, and their batches should not."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from traindbg.core.records import Finding
from traindbg.store.documents import from_document
from traindbg.store.files import read_json
from traindbg.store.fingerprints import FINGERPRINTS_FILE, REPLICATED, Fingerprints

if TYPE_CHECKING:
    from traindbg.store.reader import Part, StoredRun

TOLERANCE = 1e-5  # Of a weight's root mean square. Unlike processors may round its statistics differently.
FEWEST_EQUAL_BATCHES = 4
_MOST_RANKS_OPENED = 3
_MOST_PARAMETERS = 20
_WINDOW = 64  # Steps whose rows are read at once.
_VALUES = ["min", "max", "mean", "abs_mean", "rms"]


class _Replica(NamedTuple):
    part: Part
    prints: Fingerprints

    @property
    def rank(self) -> int:
        return self.part.status.rank


def compare_replicas(run: StoredRun) -> list[tuple[Part, Finding]]:
    found: dict[str, tuple[Part, Finding]] = {}
    for replicas in _groups(run):
        for part, finding in (*_different_weights(run, replicas), *_same_batches(replicas)):
            found.setdefault(finding.key, (part, finding))
    return list(found.values())


def were_weights_compared(run: StoredRun) -> bool:
    """Whether two replicas have hashes of their weights from the same step."""
    steps = ([{step for step, _ in each.prints.weights} for each in replicas] for replicas in _groups(run))
    return any(first & other for first, *others in steps for other in others)


def _groups(run: StoredRun) -> Iterator[list[_Replica]]:
    """The members of each group that trained together, which those of a restart did not."""
    members: defaultdict[str, list[_Replica]] = defaultdict(list)
    for part in run.parts:
        try:
            prints = from_document(dict[str, Fingerprints], read_json(part.path / FINGERPRINTS_FILE))
        except (OSError, ValueError):
            continue
        for group, each in prints.items():
            if all(len(entry) == 2 for entry in each.weights) and all(len(entry) == 3 for entry in each.batches):
                members[group].append(_Replica(part, each))
    for replicas in members.values():
        for first in (replica for replica in replicas if replica.rank == replicas[0].rank):
            others = [each for each in replicas if each.rank != first.rank and each.part.ran_with(first.part)]
            if others:
                yield [first, *others]


def _different_weights(run: StoredRun, replicas: list[_Replica]) -> Iterator[tuple[Part, Finding]]:
    first, *others = replicas
    suspects = [(span, other) for other in others if (span := _parting_span(first.prints, other.prints))]
    for (agreed, latest), other in sorted(suspects, key=lambda suspect: suspect[0][0])[:_MOST_RANKS_OPENED]:
        pair = _Pair(run, first, other)
        if (parting := pair.parting(agreed, latest)) is None:
            continue
        step, seen_at, names = parting
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        when = f"after the update of step {step}" if seen_at == step + 1 else f"by step {seen_at}"
        when = "from the start" if seen_at == first.prints.first_step else when
        notes = [f"They still differ at step {latest}."] if latest > seen_at else []
        if len(replicas) > 2:
            notes.append(f"{len(suspects):,} of the {len(others):,} other replicas differ from rank {first.rank}.")
        yield (
            other.part,
            Finding(
                f"replicas_differ:{first.prints.model}",
                "replicas_differ",
                "error",
                step,
                f"Ranks {first.rank} and {other.rank} hold different weights {when}: {names[0]}{more}.",
                "Call the DistributedDataParallel wrapper, not its `.module`, so that gradients are averaged. Check "
                "that every rank loads the same weights, uses the same learning rate and skips the same updates.",
                rank=other.rank,
                last_step=latest,
                phase="optimizer",
                model=other.prints.model,
                module=names[0].rpartition(".")[0],
                parameters=names[:_MOST_PARAMETERS],
                notes=notes,
            ),
        )
        return


def _parting_span(ours: Fingerprints, theirs: Fingerprints) -> tuple[int, int] | None:
    """The last step with equal hashes, and the last of all, if they parted and never met again."""
    hashes = {entry[0]: entry[1] for entry in theirs.weights}
    agreements = [(step, digest == hashes[step]) for step, digest in ours.weights if step in hashes]
    equal = [step for step, agrees in agreements if agrees]
    different = [step for step, agrees in agreements if not agrees]
    if not different or (equal and equal[-1] > different[0]):
        return None
    return (equal[-1] if equal else ours.first_step - 1), different[-1]


class _Pair:
    """The recorded rows of two replicas."""

    def __init__(self, run: StoredRun, ours: _Replica, theirs: _Replica) -> None:
        self._run, self._replicas = run, (ours, theirs)
        first = ours.prints.first_step
        facts = run.table("facts", steps=range(first, first + 1), parts=[ours.part], columns=["key", "model", "name"])
        rows = zip(*facts.to_pydict().values(), strict=True)
        self._names = {name for key, model, name in rows if key == REPLICATED and model == ours.prints.model}

    def parting(self, agreed: int, latest: int) -> tuple[int, int, list[str]] | None:
        """The last step at which they agree, the next that was recorded, and the weights that differ there."""
        low, high = agreed + 1, latest + 1  # The first difference lies in this range.
        while high - low > _WINDOW:
            middle = (low + high) // 2
            probe = next(self._compare(middle, high), None)
            if probe is None or probe[1]:
                high = middle
            else:
                agreed, low = probe[0], probe[0] + 1
        parted: tuple[int, list[str]] | None = None
        for step, names in self._compare(low, latest + 1):
            if parted is None and names:
                parted = step, names
            elif parted is None:
                agreed = step
            elif not names:
                return None  # The job averages its weights now and then.
            elif step > parted[0] + 4 * _WINDOW:
                break
        return parted and (max(agreed, self._replicas[0].prints.first_step), *parted)

    def _compare(self, start: int, stop: int) -> Iterator[tuple[int, list[str]]]:
        """Each step that both have recorded, with the weights that differ."""
        for first in range(start, stop, _WINDOW):
            ours, theirs = (self._weights(each, range(first, min(first + _WINDOW, stop))) for each in self._replicas)
            for step in sorted(ours.keys() & theirs.keys()):
                shared = (name for name in ours[step] if name in theirs[step])
                yield step, [name for name in shared if differ(ours[step][name], theirs[step][name])]

    def _weights(self, replica: _Replica, steps: range) -> dict[int, dict[str, list[float]]]:
        columns = ["step", "model", "name", "nan", "pos_inf", *_VALUES]
        table = self._run.table("stats", steps=steps, names=self._names, parts=[replica.part], columns=columns)
        weights: defaultdict[int, dict[str, list[float]]] = defaultdict(dict)
        for step, model, name, nan, pos_inf, *values in zip(*table.to_pydict().values(), strict=True):
            if model == replica.prints.model and not (nan or pos_inf or None in values):
                weights[step].setdefault(name, values)
        return weights


def differ(ours: list[float], theirs: list[float]) -> bool:
    """Compares two replicas' statistics of a weight, which end with its root mean square."""
    gap, size = max(abs(one - other) for one, other in zip(ours, theirs, strict=True)), max(ours[-1], theirs[-1])
    return math.isfinite(gap) and gap > TOLERANCE * size


def _same_batches(replicas: list[_Replica]) -> Iterator[tuple[Part, Finding]]:
    """Inputs whose statistics never change, such as one-hot rows, say nothing of the data."""
    twins: defaultdict[tuple[tuple[int, int], ...], list[_Replica]] = defaultdict(list)
    for replica in replicas:
        # The first step may also hold calls that only one rank made, such as for a summary of the model.
        inputs = tuple((step, digest) for step, digest, _ in replica.prints.batches[1:][: 2 * FEWEST_EQUAL_BATCHES])
        if len({digest for _, digest in inputs}) >= FEWEST_EQUAL_BATCHES:
            twins[inputs].append(replica)
    alike = max(twins.values(), key=len, default=[])
    if len(alike) < 2:
        return
    first, second = alike[:2]
    # Sequence parallelism gives each rank the whole batch on purpose, and slices it inside the model.
    is_certain = first.prints.batches[1] == second.prints.batches[1]
    who = f"Ranks {first.rank} and {second.rank}" if len(alike) == 2 else f"{len(alike):,} ranks, from {first.rank} on,"
    yield (
        second.part,
        Finding(
            f"same_batches:{first.prints.model}",
            "repeated_batches",
            "warning" if is_certain else "info",
            first.prints.batches[0][0],
            f"{who} are fed the same batches" + (", so they only repeat each other's work." if is_certain else "."),
            "Give each rank its own share of the data, with a DistributedSampler or a seed that depends on the rank.",
            rank=second.rank,
            phase="input",
            model=second.prints.model,
        ),
    )
