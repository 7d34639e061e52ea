"""Compares two runs, from their settings down to their tensors."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import permutations

import numpy as np

from traindbg.compare.causes import explain, explain_loss, place_of
from traindbg.compare.changes import changes_between
from traindbg.compare.history import History
from traindbg.compare.lanes import OUTPUT, WEIGHT, WEIGHT_GRAD, Lane
from traindbg.compare.listing import list_tensors
from traindbg.compare.restarts import histories_of
from traindbg.compare.results import Diff, Difference, Listing
from traindbg.compare.rows import Array
from traindbg.compare.scalars import first_unequal_loss, first_unequal_of, paired
from traindbg.compare.scan import Scan, Spot, scan
from traindbg.compare.shards import WholeWeights, shards_of
from traindbg.compare.surroundings import Surroundings, owner_of
from traindbg.compare.tolerance import Tolerance
from traindbg.core import words
from traindbg.core.errors import TraindbgError
from traindbg.core.records import WEIGHT_ROLES
from traindbg.findings.run import Run
from traindbg.store.fingerprints import DATA_PARALLEL


def lanes_of(a: Run, b: Run, tolerance: Tolerance, notes: list[str]) -> list[Lane]:
    ours, theirs = histories_of(a, b, "A", notes), histories_of(b, a, "B", notes)
    for run, histories in ((a, ours), (b, theirs)):
        if not histories:
            raise TraindbgError(f"{run.path} has recorded nothing{' yet' * (run.state == 'running')}.")
    common = [rank for rank in ours if rank in theirs]
    first_a, first_b = ours[min(ours)], theirs[min(theirs)]
    if len(ours) == len(theirs) == 1 and not any(map(shards_of, (first_a, first_b))):
        return [Lane(first_a, first_b, tolerance)]

    if len(ours) != len(theirs) and (first_a.texts(DATA_PARALLEL) or first_b.texts(DATA_PARALLEL)):
        notes.append(
            f"The number of ranks is {len(ours)} in A and {len(theirs)} in B, so each has other batches. "
            "Only weights and their gradients are compared."
        )
        return [_weights_lane(ours, theirs, tolerance)]
    if not common:
        raise TraindbgError(f"{a.path} and {b.path} have no rank in common.")
    if len(common) < max(len(ours), len(theirs)):
        notes.append("Ranks that only one run has are left out.")
    if all(shards_of(ours[rank]) == shards_of(theirs[rank]) for rank in (common[0], common[-1])):
        return [Lane(ours[rank], theirs[rank], tolerance) for rank in common]
    notes.append("The weights are sharded in different ways, so they are compared as wholes.")
    by_rank = [Lane(ours[rank], theirs[rank], tolerance, ("input", "output", "output_grad")) for rank in common]
    return [*by_rank, _weights_lane(ours, theirs, tolerance)]


def _weights_lane(ours: dict[int, History], theirs: dict[int, History], tolerance: Tolerance) -> Lane:
    a, b = (
        WholeWeights(ranks) if shards_of(ranks[0]) else ranks[0]
        for ranks in (list(ours.values()), list(theirs.values()))
    )
    return Lane(a, b, tolerance, WEIGHT_ROLES)


_BY_DTYPE = Tolerance()


def diff_runs(a: Run, b: Run, tolerance: Tolerance = _BY_DTYPE, *, dump_step: int | None = None) -> Diff:
    """`a` is the reference. `dump_step` chooses the dumps to list. Raises if the runs have nothing in common."""
    notes: list[str] = []
    lanes = lanes_of(a, b, tolerance, notes)
    found = scan(lanes)
    continuation = None if len(found.steps) else _continuation(lanes[0])
    if not (len(found.steps) or continuation or _may_go_by_loss(lanes[0])):
        raise TraindbgError(f"{a.path} and {b.path} have nothing in common: {_why_unrelated(lanes[0])}.")
    spot = _by_learning_rate(lanes, found) or _by_earlier_update(found) or found.parting
    first, differing = _explained(spot, found) if spot else (None, None)
    if (by_loss := _by_loss(lanes, found)) and (first is None or by_loss.place.step < first.place.step):
        first, differing = by_loss, None
    onset = found.inexact
    inexact = place_of(onset, Surroundings(onset.lane, onset.rows), found.steps) if onset else None
    dumped = _dumped(lanes, spot, dump_step)
    steps = found.steps if len(found.steps) else paired(lanes[0], "loss")[0]
    notes += [note for lane in lanes for note in lane.notes]
    notes += [continuation] if continuation else _remarks(lanes[0], has_tensors=bool(len(found.steps)))
    return Diff(
        str(a.path),
        str(b.path),
        _completed(lanes[0], steps) if first is None else int(np.count_nonzero(steps <= first.place.step)),
        first,
        inexact,
        differing,
        dumped,
        *(([], []) if continuation else _unpaired(lanes[0])),
        changes_between(a, b),
        list(dict.fromkeys(notes)),
        (lanes[0].a.attempts[0].start, lanes[0].b.attempts[0].start),
    )


def _continuation(lane: Lane) -> str | None:
    """Of a run that goes on where the other ended, only the loss shows how well they join."""
    for (first, parent), (second, child) in permutations([("A", lane.a), ("B", lane.b)]):
        if child.attempts[0].start >= parent.steps > 0:
            if "loss" not in parent.scalars or "loss" not in child.scalars:
                return f"{second} goes on where {first} ended."
            (steps, losses), (next_steps, next_losses) = parent.scalars["loss"], child.scalars["loss"]
            before, after = losses[steps == steps[-1]].sum(), next_losses[next_steps == next_steps[0]].sum()
            return f"{first} ended with a loss of {before:.4g}, and {second} goes on with {after:.4g}."
    return None


def _completed(lane: Lane, steps: Array) -> int:
    """What a job runs after its last update, such as an evaluation, has the next step's number and is no step."""
    if lane.a.run.is_foreign or lane.b.run.is_foreign:  # Other tools may count from any number.
        return len(steps)
    return int(np.count_nonzero(steps < min(lane.a.steps, lane.b.steps)))


def _explained(spot: Spot, found: Scan) -> tuple[Difference, Listing]:
    rows, row, around = spot.rows, spot.row, Surroundings(spot.lane, spot.rows)
    # All are held to the bound that the first difference was found by.
    bounds = (rows.tolerance, rows.rounding, np.zeros(len(rows.a)))
    tolerances = next((bound for bound in bounds if rows.error[row] > bound[row]), bounds[-1])
    differing = sorted({row, *np.flatnonzero(rows.error > tolerances).tolist()})
    # Where a module's input and output both differ, the output is the one to be named.
    named = next((each for each in around.own_outputs(row) if rows.error[each] > tolerances[each]), row)
    (pair,) = list_tensors(around, [named], tolerances).tensors
    difference = explain(spot, around, pair, found.steps)
    model, module = difference.place.model, difference.place.module or ""
    for link in (each for each in spot.lane.links if each.models[0] == model and module in each.renamed):
        difference = replace(difference, causes=[*difference.causes, f"{module} is {link.renamed[module]} in B."])
    return difference, list_tensors(around, differing, tolerances)


def _by_learning_rate(lanes: list[Lane], found: Scan) -> Spot | None:
    """Another learning rate is a cause, however little it has moved the weights."""
    lane, parting = next(lane for lane in lanes if "weight" in lane.roles), found.parting
    if found.inexact is None or not lane.tolerance.is_default or not (rate := first_unequal_of(lane, "learning_rate")):
        return None
    later = found.steps[found.steps > rate.step]
    rows = lane.step(int(later[0])) if len(later) and not (parting and parting.step < later[0]) else None
    if rows is None:
        return None
    errors = np.where(rows.role == WEIGHT, rows.error, 0)
    # Amid noise, the weight that has moved the most is the one to be sure of.
    has_noise = found.inexact.step < later[0]
    row = int(errors.argmax() if has_noise else (errors > 0).argmax())
    return Spot(lane, rows, row) if errors[row] > has_noise * rows.rounding[row] else None


def _by_earlier_update(found: Scan) -> Spot | None:
    """A model that runs again after its update, as a GAN's critic does, shows new weights before they have a row."""
    spot = found.parting
    if spot is None or found.inexact is None or spot.rows.role[spot.row] != OUTPUT:
        return None
    lane = spot.lane
    gradients = map(lane.name, spot.rows.a.tensor[: spot.row][spot.rows.role[: spot.row] == WEIGHT_GRAD].tolist())
    updated = {(each.model, each.name.removesuffix(":grad")) for each in gradients}
    if not updated or (rows := lane.step(spot.step + 1)) is None:
        return None
    has_noise = found.inexact.when < spot.when
    for row in np.flatnonzero((rows.role == WEIGHT) & (rows.error > has_noise * rows.tolerance)).tolist():
        weight = lane.name(rows.key(row)[0])
        if (weight.model, weight.name) in updated:
            return Spot(lane, rows, row)
    return None


def _by_loss(lanes: list[Lane], found: Scan) -> Difference | None:
    """In steps without statistics, the loss is all there is."""
    losses = []
    for lane in lanes:
        loss = first_unequal_loss(lane)
        if loss and found.inexact and found.inexact.step <= loss.step:
            loss = first_unequal_loss(lane, amid_noise=True)
        losses += [(loss, lane)] if loss else []
    if not losses:
        return None
    loss, lane = min(losses, key=lambda pair: pair[0].step)
    return None if loss.step in found.steps else explain_loss(lane, loss)


def _may_go_by_loss(lane: Lane) -> bool:
    """Where a run has no tensors at all, as a MindSpore summary."""
    return None in (lane.a.reach(0), lane.b.reach(0)) and bool(len(paired(lane, "loss")[0]))


def _why_unrelated(lane: Lane) -> str:
    if not (lane.a.tensors.names and lane.b.tensors.names) or lane.links:
        return "no tensor is recorded in the same step of both"
    ours, theirs = (next(iter(each.tensors.names.values())) for each in (lane.a, lane.b))
    return f"no tensor has the same name in both (A has {ours.shown}, B has {theirs.shown})"


def _dumped(lanes: list[Lane], spot: Spot | None, step: int | None) -> Listing | None:
    """By default those of the step that showed the difference, or else of the nearest one after it, or the last."""
    lane = next((each for each in (*([spot.lane] if spot else []), *lanes) if each.dumped_steps), lanes[0])
    steps = lane.dumped_steps
    if step is not None and step not in steps:
        both = f"Both dumped {len(steps)} steps, from {steps[0]} to {steps[-1]}" if steps else "They share no dumps"
        raise TraindbgError(f"Step {step} was not dumped by both runs. {both}.")
    if not steps:
        return None
    if step is None:
        step = next((each for each in steps if spot and each >= spot.step), steps[-1])
    rows = spot.rows if spot and spot.lane is lane and spot.step == step else lane.step(step)
    if rows is None or not rows.dumps:
        return None
    chosen = [row for row in range(len(rows.a)) if rows.key(row) in rows.dumps]
    return list_tensors(Surroundings(lane, rows), chosen, rows.tolerance)


def _unpaired(lane: Lane) -> tuple[list[str], list[str]]:
    def alone(history: History, side: int) -> list[str]:
        names = history.tensors.names
        linked = {owner_of(names[pair[side]]) for link in lane.links for pair in link.pairs}
        owners = dict.fromkeys(owner_of(name) for name in names.values() if name.role in lane.roles)
        return ["/".join(filter(None, owner)) for owner in owners if owner not in linked and any(owner)]

    return alone(lane.a, 0), alone(lane.b, 1)


def _remarks(lane: Lane, *, has_tensors: bool) -> Iterator[str]:
    if not has_tensors:
        yield "The runs have no tensors to compare, so only their losses are."
    for link in lane.links:
        ours, theirs = ("/".join(filter(None, each)) for each in zip(link.models, link.prefixes, strict=True))
        if ours != theirs:
            yield f"{ours or 'The model'} in A is taken to be {theirs or 'the model'} in B."
        if link.renamed:
            pairs = [f"{own} as {other}" for own, other in link.renamed.items()]
            yield f"Layers are paired by their order and shapes: {words.listed(pairs, 3)}."
    if lane.a.steps != lane.b.steps:
        yield f"The number of steps is {lane.a.steps:,} in A and {lane.b.steps:,} in B."
    for label, history in (("A", lane.a), ("B", lane.b)):
        if history.run.state != "finished":
            yield f"{label} {'is still' if history.run.state == 'running' else 'has ended as'} {history.run.state}."
        yield from (f"{label} lacks {gap.part}: {gap.reason}." for gap in history.run.gaps)
