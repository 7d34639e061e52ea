"""Holds watches against a recorded run."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from traindbg.conditions.diagnoses.registry import DIAGNOSES
from traindbg.conditions.formulas import Error, OwnConditionError
from traindbg.conditions.from_dumps import DumpMeasurer
from traindbg.conditions.hits import hit_documents
from traindbg.conditions.judging import Coverage, Hits, Judge
from traindbg.conditions.measurements import OPERATOR_OVERFLOW, RangeShare, measurement_for
from traindbg.conditions.selection import Activations, unmatched
from traindbg.conditions.tally import Tally
from traindbg.conditions.watches import Watch, parse_watches, tuning_of
from traindbg.core.errors import TraindbgError
from traindbg.core.near_names import either
from traindbg.core.records import Finding
from traindbg.findings.run import Run
from traindbg.store import fact_keys
from traindbg.store.blocks import Block, Tensors
from traindbg.store.files import reason_of
from traindbg.store.reader import Part
from traindbg.store.recorded_blocks import RecordedBlocks

Row = tuple[int, int, str | None, str, int]  # Rank, step, model, name and call.


@dataclass
class Outcome:
    """Of one watch on one part."""

    rank: int
    tally: Tally
    hits: list[Hits]


@dataclass
class Recheck:
    tensors: Tensors = field(default_factory=Tensors)
    outcomes: list[Outcome] = field(default_factory=list)
    diagnosed: list[Finding] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)  # Whole sentences on what could not be judged.
    is_complete: bool = True

    @property
    def findings(self) -> list[Finding]:
        hit = [replace(finding, rank=each.rank) for each in self.outcomes if (finding := each.tally.finding)]
        return hit + self.diagnosed

    def hit_documents(self) -> list[dict[str, Any]]:
        hits = [hit for outcome in self.outcomes for hit in _outcome_documents(outcome, self.tensors)]
        hits += [
            {"condition": each.kind, "step": each.step, "rank": each.rank, "tensor": None, "values": {}}
            | {"model": each.model, "module": each.module, "message": each.message}
            for each in self.diagnosed
        ]
        return sorted(hits, key=lambda hit: (hit["step"], hit["rank"]))

    def unjudged_documents(self) -> list[dict[str, Any]]:
        return [
            {"condition": each.tally.watch.condition.id, "watch": each.tally.watch.name, "rank": each.rank}
            | {"model": self.tensors.names[number].model, "tensor": self.tensors.names[number].name}
            | {**rows._asdict(), "error_code": int(error), "error_list": error.names}
            for each in self.outcomes
            for (number, error), rows in each.tally.coverage.unjudged.items()
        ]


def recheck(run: Run, texts: Sequence[str], only: Collection[Row] | None = None) -> Recheck:
    """Raises `TraindbgError` for a watch that the record can tell nothing about.

    With `only`, a condition is held against just those rows, whatever kind of tensor it is meant for.
    """
    watches, tuning = parse_watches(texts), tuning_of(texts)
    if only is not None:
        if tuning:
            raise TraindbgError(f"{next(iter(tuning))} is a diagnosis: it covers the whole job, not chosen tensors.")
        watches = [
            each if each.is_recommended else replace(each, condition=replace(each.condition, target="tensor"))
            for each in watches
        ]
    result, activations = Recheck(), Activations()
    for part in run.parts if watches else ():
        result.outcomes += _judge_part(run, part, watches, result.tensors, activations, only)
    missed = unmatched(watches, result.tensors.names.values(), activations)
    for text in dict.fromkeys(watch.text for watch in watches):
        _refuse_if_untold(text, [each.tally for each in result.outcomes if each.tally.watch.text == text], missed, run)
    result.caveats += [f"In the watch `{text}`: {why}" for text, why in missed.items()]
    result.is_complete = not missed
    for outcome in result.outcomes:
        _add_caveats(result, outcome, name_rank=len(run.parts) > 1)
    for part in run.parts if tuning else ():
        _add_diagnoses(result, _diagnose(run, part, tuning), tuning)
    result.is_complete &= not run.gaps
    return result


def _judge_part(
    run: Run,
    part: Part,
    watches: Sequence[Watch],
    tensors: Tensors,
    activations: Activations,
    only: Collection[Row] | None,
) -> list[Outcome]:
    blocks = RecordedBlocks(run, part, tensors)
    if any(watch.condition.target == "activation" for watch in watches):
        activations.learn(blocks.facts(fact_keys.ACTIVATION))
    # A recommended watch that no chip of this run supports is passed over, as it is in a live job.
    usable = [each for each in watches if not each.is_recommended or _has_evidence(each, blocks)]
    judges = [Judge(watch, tensors, activations) for watch in usable]
    measurer = DumpMeasurer(run, part, usable, tensors, activations)
    chosen = {
        (step, tensors.number(model, name), call)
        for rank, step, model, name, call in only or ()
        if rank == part.status.rank
    }

    def judge_block(block: Block) -> list[tuple[Hits | None, Coverage]]:
        block = measurer.completed(block if only is None else _narrowed(block, chosen))
        return [judge.judge(block) for judge in judges]

    try:
        by_block = blocks.map(judge_block)
    except OwnConditionError as error:
        raise TraindbgError(f"The condition {error.condition} failed: {error}") from error
    outcomes = [Outcome(part.status.rank, Tally(watch, tensors), []) for watch in usable]
    for verdicts in by_block:
        for outcome, (hits, coverage) in zip(outcomes, verdicts, strict=True):
            outcome.tally.add(hits, coverage)
            outcome.hits += [] if hits is None else [hits]
    return outcomes


def _narrowed(block: Block, chosen: Collection[tuple[int, int, int]]) -> Block:
    """`chosen` holds steps, tensors' numbers and calls."""
    columns = block.column("step"), block.tensors, block.column("call")
    near = np.isin(columns[0], [place[0] for place in chosen]) & np.isin(columns[1], [place[1] for place in chosen])
    rows = np.flatnonzero(near)
    places = zip(*(column[rows].tolist() for column in columns), strict=True)
    rows = rows[np.array([place in chosen for place in places], bool)]
    return Block(block.tensors[rows], lambda name: block.column(name)[rows], block.measured)


def _has_evidence(watch: Watch, blocks: RecordedBlocks) -> bool:
    return watch.condition.is_available("CPU") or blocks.measured(OPERATOR_OVERFLOW) is not None


def _refuse_if_untold(text: str, tallies: Sequence[Tally], missed: dict[str, str], run: Run) -> None:
    rows = sum(tally.coverage.rows for tally in tallies)
    unjudged = [item for tally in tallies for item in tally.coverage.unjudged.items()]
    if not rows:
        damage = f"{next(iter(run.damaged.values()))}." if run.damaged else None
        why = damage or missed.get(text, "Nothing that it is about was recorded at the steps that it covers.")
        raise TraindbgError(f"The watch `{text}` matches nothing. {why}")
    if rows == sum(each.rows for _, each in unjudged) and any(error & Error.NO_VALUE for (_, error), _ in unjudged):
        raise TraindbgError(f"The record lacks what `{text}` needs. {_remedy(tallies[0].watch)}")


def _add_caveats(result: Recheck, outcome: Outcome, *, name_rank: bool) -> None:
    watch = outcome.tally.watch
    subject = f"On rank {outcome.rank}, the watch" if name_rank else "The watch"
    for reason, _, sentence in outcome.tally.unjudged_sentences():
        judged_later = outcome.tally.coverage.rows > len(outcome.tally.coverage.unjudged)
        if reason == Error.NO_PREV_TENSOR and judged_later:  # Every weight has a first step.
            continue
        remedy = f" {_remedy(watch)}" if reason & Error.NO_VALUE else ""
        result.caveats.append(f"{subject} `{watch.name}` {sentence}{remedy}")
        result.is_complete = False


def _remedy(watch: Watch) -> str:
    if watch.condition.flag == OPERATOR_OVERFLOW:
        return "It has no evidence on single ops. Try tensor_overflow."
    if measurement_for(watch) is None:
        return "Its files do not hold that statistic."
    dumps = "those tensors" if isinstance(measurement_for(watch), RangeShare) else "those tensors in consecutive steps"
    return (
        f"That is measured only while a watch asks for it, so record the job with --watch '{watch.text}', "
        f"or dump {dumps}."
    )


def _diagnose(run: Run, part: Part, tuning: dict[str, dict[str, float]]) -> list[Finding]:
    from traindbg.conditions.diagnoses.runner import DiagnosisRunner
    from traindbg.store.playback import read_rows

    if not (part.status.tables.get("stats") and part.status.tables.get("facts")):
        raise TraindbgError(f"The record of rank {part.status.rank} lacks the rows and facts that diagnoses need.")

    runner = DiagnosisRunner(tuning)
    try:
        runner.feed(read_rows(run, part))
        runner.finish()
    except (ValueError, TypeError, LookupError, ArithmeticError) as error:  # A damaged fact, or a senseless setting.
        raise TraindbgError(f"The diagnoses failed on rank {part.status.rank}: {reason_of(error)}") from error
    return [replace(finding, rank=part.status.rank) for finding in runner.findings]


def _add_diagnoses(result: Recheck, findings: list[Finding], asked: Collection[str]) -> None:
    result.diagnosed += [finding for finding in findings if finding.kind in asked]
    silent = [kind for kind in asked if all(finding.kind != kind for finding in findings)]
    # A cause tells of what it explains in its notes.
    for cause in dict.fromkeys(finding.kind for finding in findings if finding.severity != "info" and finding.notes):
        if hidden := [kind for kind in silent if kind in DIAGNOSES[cause].explains]:
            result.caveats.append(f"A cause hides its consequences, so {cause} may be hiding {either(hidden)}.")
            result.is_complete = False


def _outcome_documents(outcome: Outcome, tensors: Tensors) -> Iterator[dict[str, Any]]:
    for hits in outcome.hits:
        yield from hit_documents(outcome.tally.watch, hits, tensors, outcome.rank)
