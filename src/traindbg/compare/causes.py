"""Words the first difference, and what is likely to have caused it."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

from traindbg.compare.history import History
from traindbg.compare.lanes import INPUT, OUTPUT, WEIGHT_GRAD, Compared, Lane
from traindbg.compare.results import Difference, Place, TensorPair
from traindbg.compare.rows import Array
from traindbg.compare.scalars import Unequal, first_unequal_loss, first_unequal_of
from traindbg.compare.scan import Spot, scan_lane
from traindbg.compare.surroundings import Surroundings, owner_of
from traindbg.conditions.diagnoses.evidence import OptimizerStarted
from traindbg.core.records import SOME, Node, Source, shown_name

_VALUES = {"rms": "root mean square", "max": "maximum", "min": "minimum", "mean": "mean", "abs_mean": "mean size"}
_COUNTS = {"nan": "NaN", "pos_inf": "+Inf", "neg_inf": "-Inf"}


def in_each(a: float, b: float) -> str:
    """With enough digits to tell them apart."""

    def differ(digits: int) -> bool:
        return f"{a:.{digits}g}" != f"{b:.{digits}g}"

    # Rounding can part two numbers at one length, and join them again at the next.
    digits = next((digits for digits in range(3, 17) if differ(digits - 1) and differ(digits)), 17)
    return f"{a:.{digits}g} in A and {b:.{digits}g} in B"


def how_it_differs(pair: TensorPair) -> str:
    name, ours, theirs = shown_name(pair.place.model, pair.place.tensor), pair.a.stats, pair.b.stats
    if pair.a.shape != pair.b.shape and pair.error == math.inf:
        return f"{name} has the shape {list(pair.a.shape or ())} in A and {list(pair.b.shape or ())} in B."
    if abs(ours.size - theirs.size) > 0:
        return f"{name} has {ours.size:,.0f} elements in A and {theirs.size:,.0f} in B."
    for column, word in _COUNTS.items():
        counts = getattr(ours, column), getattr(theirs, column)
        if abs(counts[0] - counts[1]) > 0:
            first, second = ("some" if count == SOME else f"{count:,.0f}" if count else "no" for count in counts)
            return f"{name} has {first} {word} in A and {second} in B."
    if pair.metrics is not None and pair.metrics.max_abs_error:
        cosine = "" if pair.metrics.cosine is None else f", with a cosine of {pair.metrics.cosine:.6g}"
        return f"The elements of {name} differ by up to {pair.metrics.max_abs_error:.3g}{cosine}."
    gaps = {column: abs(getattr(ours, column) - getattr(theirs, column)) for column in _VALUES}
    if gaps := {column: gap for column, gap in gaps.items() if gap > 0}:
        column = max(gaps, key=lambda column: gaps[column] * (4 if column == "rms" else 1))
        return f"The {_VALUES[column]} of {name} is {in_each(getattr(ours, column), getattr(theirs, column))}."
    return f"{name} differs{f': {pair.reasons[0]}' if pair.reasons else ''}."


def explain(spot: Spot, around: Surroundings, pair: TensorPair, steps: Array) -> Difference:
    place, message, node = pair.place, how_it_differs(pair), around.node(spot.row)
    if spot.is_weight:
        return _explain_weight(spot, around, pair, steps)
    history, call = spot.lane.a, _outer_call(spot, around)
    source, evaluates = _users_source(node), _evaluates(history, place.model, spot.step, call)
    if source == _users_source(around.nodes.get((place.model, ""))):
        # The graph has the line of the model's first call, and this call may come from another.
        first = source if evaluates == _evaluates(history, place.model) else None
        source = (history.evaluating_line(place.model, spot.step, call or 0) if evaluates else None) or first
    if evaluates:
        message += " No backward pass goes through that call, as in an evaluation."
    if around.is_drift(spot.row):
        cause = "No one module made this: the tensors before it were already nearly as far apart."
        return Difference(place, "drift", message, [cause], source)
    if place.phase == "input":
        cause = "The data differ: check the dataset, the batch size, and the seeds of the sampler and the transforms."
        return Difference(place, "data", message, [cause], source)
    causes = list(_backward_causes(spot, around) if place.phase == "backward" else _forward_causes(spot, around, pair))
    difference = Difference(place, "computation", message, causes, source)
    return difference if place.op else _with_op(difference, spot)


def _outer_call(spot: Spot, around: Surroundings) -> int | None:
    """The call of its model that a row of the forward pass belongs to."""
    model = around.names[spot.row].model
    if spot.rows.role[spot.row] not in (INPUT, OUTPUT):
        return None
    ends = (row for row in range(spot.row, len(around.names)) if around.names[row][:2] == (model, ":output"))
    return next((int(spot.rows.a.call[row]) for row in ends), None)


def _evaluates(history: History, model: str | None, step: int | None = None, call: int | None = 0) -> bool:
    """Whether that call of a model that trains got no gradient. By default, the very first call."""
    if call is None or history.run.is_foreign:
        return False
    tensors = history.tensors
    gradients = [
        each.name
        for each in tensors.names.values()
        if (each.model, each.module, each.role) == (model, "", "output_grad")
    ]
    step = history.attempts[0].start if step is None else step
    # In the step that a job broke off in, a training call may lack its gradient too.
    if not gradients or (step >= history.steps and not history.has_finished):
        return False
    trained = history.look_up(step, gradients, [])
    return not any((tensors.number(model, name), call) in trained for name in gradients)


def explain_loss(lane: Lane, loss: Unequal) -> Difference:
    cause = (
        "The runs have no tensors in common in this step, so the cause may be anywhere since the last that they have."
    )
    place = Place(loss.step, lane.a.rank, "forward", None, None, "loss")
    return Difference(place, "loss", f"The loss is {in_each(loss.a, loss.b)}.", [cause])


def place_of(spot: Spot, around: Surroundings, steps: Array) -> Place:
    """A weight counts against the update that can have changed it."""
    place = around.place(spot.row)
    before = _last_weighed(spot) if spot.is_weight else None
    return place if before is None else _update_place(spot, place, int(before.a.step[0]), steps)


def _update_place(spot: Spot, place: Place, agreed: int, steps: Array) -> Place:
    rate = first_unequal_of(spot.lane, "learning_rate", agreed)
    # A recorded step without a row for this weight did not update it.
    between = steps[(steps > agreed) & (steps < spot.step)]
    step = agreed if len(between) == spot.step - agreed - 1 else spot.step - 1
    kinds = _optimizers(spot.lane.a)
    step, op = rate.step if rate and rate.step < spot.step else step, kinds[0].lower() if len(kinds) == 1 else None
    return replace(place, step=step, phase="optimizer", op=op)


def _explain_weight(spot: Spot, around: Surroundings, pair: TensorPair, steps: Array) -> Difference:
    message = how_it_differs(pair)
    if (before := _last_weighed(spot)) is None:
        cause = (
            "The weights differ when first seen: check the seed, the initialization, and any checkpoint that is loaded."
        )
        return Difference(pair.place, "initialization", message, [cause])
    agreed = int(before.a.step[0])
    place = _update_place(spot, pair.place, agreed, steps)
    causes = list(_update_causes(spot, around, before))
    apart = before.a.tensor[(before.role == WEIGHT_GRAD) & (before.error > before.rounding)].tolist()
    if not causes and any(spot.lane.name(tensor).model == place.model for tensor in apart):
        cause = "The gradients were already further apart than one rounding, and the update has added to that."
        return Difference(place, "drift", message, [cause])
    causes = causes or [
        "The gradients and learning rates agree. Check the optimizer's other settings and its state, "
        "and any code that changes the weights."
    ]
    if agreed < spot.step - 1:
        causes.append(f"The weight last agreed in step {agreed}, and has no row between that and step {spot.step}.")
    clause = f"the {message[4:]}" if message.startswith("The ") else message  # A name keeps its capital.
    return Difference(place, "update", f"After the update, {clause}", causes)


def _update_causes(spot: Spot, around: Surroundings, before: Compared) -> Iterator[str]:
    lane, agreed, weight = spot.lane, int(before.a.step[0]), around.names[spot.row]
    if (rate := first_unequal_of(lane, "learning_rate", agreed)) and rate.step < spot.step:
        yield f"{rate.name} is {in_each(rate.a, rate.b)}."
    if (ours := _optimizers(lane.a)) and (theirs := _optimizers(lane.b)) and ours != theirs:
        yield f"The optimizer is {' and '.join(ours)} in A, and {' and '.join(theirs)} in B."
    if (skip := first_unequal_of(lane, "skipped", agreed)) and skip.step < spot.step:
        yield f"The loss scaler skipped step {skip.step} only in {'A' if skip.a else 'B'}."
    has_gradient = []
    for history, window in ((lane.a, spot.rows.a), (lane.b, spot.rows.b)):
        own = history.tensors.names[window.tensor[spot.row]]
        has_gradient.append(bool(history.look_up(agreed, [f"{own.name}:grad"], [])))
    if has_gradient[0] != has_gradient[1]:
        yield f"An optimizer got a gradient for {weight.name} only in {'A' if has_gradient[0] else 'B'}."


def _optimizers(history: History) -> list[str]:
    return [text for _, _, text in history.texts(OptimizerStarted.key) if text]


def _last_weighed(spot: Spot) -> Compared | None:
    """The latest earlier step in which both runs have this weight."""
    tensor, stop, reach = spot.rows.a.tensor[spot.row], spot.step, 1
    while stop > 0:
        latest = None
        for compared in spot.lane.windows(max(stop - reach, 0), stop):
            if len(steps := compared.a.step[compared.a.tensor == tensor]):
                latest = compared.of_step(int(steps[-1]))
        if latest is not None:
            return latest
        stop, reach = stop - reach, reach * 8
    return None


def _forward_causes(spot: Spot, around: Surroundings, pair: TensorPair) -> Iterator[str]:
    node, (model, owner) = around.node(spot.row), owner_of(around.names[spot.row])
    subject, inputs = owner or model or "the model", around.own_inputs(spot.row)
    agreeing = dict.fromkeys(shown_name(model, around.names[row].name) for row in around.feeders(spot.row))
    fed_by = f" ({', '.join(list(agreeing)[-3:])})" if agreeing else ""
    if spot.rows.role[spot.row] == INPUT:
        yield f"Its input differs, though all before that agrees{fed_by}, so the cause is in the code between."
    elif inputs:
        yield f"Its inputs agree, so the cause is in {subject} itself."
    else:
        yield f"All before it agrees{fed_by}, so the cause is in {subject} or in the code that leads up to it."
    if node is not None and "drop" in (node.op or node.kind).lower():
        yield "It draws random numbers: check the seed, its rate, and whether both runs are in the same mode."
    if pair.a.dtype and pair.b.dtype and pair.a.dtype != pair.b.dtype:
        yield f"It is {pair.a.dtype} in A and {pair.b.dtype} in B."


def _backward_causes(spot: Spot, around: Surroundings) -> Iterator[str]:
    node, (model, owner) = around.node(spot.row), owner_of(around.names[spot.row])
    if (loss := first_unequal_loss(spot.lane, spot.step)) and loss.step == spot.step:
        yield f"The outputs agree, but the loss is {in_each(loss.a, loss.b)}: check the loss function and its targets."
    elif node is not None and node.op:
        yield f"All before it agrees, so the cause is in the derivative of {node.op}."
    elif spot.rows.role[spot.row] == WEIGHT_GRAD:
        yield "All before it agrees. Check how gradients are clipped, accumulated, cleared and averaged over ranks."
    else:
        users = [
            each.name or each.kind for each in around.nodes.values() if each.model == model and owner in each.inputs
        ]
        after = ", ".join(users[:3]) or "the loss"
        yield f"All before it agrees, so the cause is in the derivative of what uses this output ({after})."


def _with_op(difference: Difference, spot: Spot) -> Difference:
    """Names the step's first op whose result differs, if both runs have statistics of ops."""
    a, b = (History(each.run, each.attempts, "ops") for each in (spot.lane.a, spot.lane.b))
    lane = Lane(a, b, spot.lane.tolerance)
    found = scan_lane(lane, spot.step, spot.step + 1)
    is_slight = spot.rows.error[spot.row] <= spot.rows.tolerance[spot.row]
    first = found.beyond_rounding if is_slight else found.beyond_tolerance
    if first is None:
        return difference
    name = lane.name(first.rows.key(first.row)[0])
    described = a.look_up(spot.step, [name.name], ["op", "phase", "file", "line"]).get(first.rows.key(first.row))
    op, phase, file, line = cast(Any, described or (None,) * 4)
    if op is None or (phase == "backward" and difference.place.phase != "backward"):
        return difference
    where = f" in {name.module or name.model}" if name.model else ", outside any model"
    cause = f"The first op whose result differs is {'the derivative of ' * (phase == 'backward')}{op}{where}."
    return replace(
        difference,
        place=replace(difference.place, op=op),
        causes=[cause, *difference.causes],
        source=Source(file, line) if file and line else difference.source,
    )


def _users_source(node: Node | None) -> Source | None:
    stack = node.stack if node else []
    return next((each for each in stack if "-packages" not in each.file), next(iter(stack), None))
