"""Says what a guilty op got and gave, and what to try."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from traindbg.kernels.table import measure
from traindbg.records import Stats
from traindbg.replay.events import Event, Evidence, non_finite

_LOG = "Keep its input above zero with `x.clamp(min=1e-8)`, or stay in log space, as `log_softmax` and `logsigmoid` do."
_DIVISION = "Keep the divisor away from zero: add an epsilon, or clamp a count with `.clamp(min=1)`."
_ROOT = "Keep its input positive, with `softplus` or `x.clamp(min=1e-8)`."
_ARC = "Rounding can push a cosine past 1. Clamp the input to (-1 + 1e-6, 1 - 1e-6)."
_FORWARD_ADVICE = {
    **dict.fromkeys(("log", "log2", "log10", "log1p", "xlogy", "logit"), _LOG),
    **dict.fromkeys(("div", "reciprocal", "normalize"), _DIVISION),
    **dict.fromkeys(("sqrt", "rsqrt"), _ROOT),
    **dict.fromkeys(("acos", "asin", "atanh"), _ARC),
    "exp": "Subtract the maximum first, clamp the input, or use `logsumexp`, `softmax` or `softplus`.",
    "ctc_loss": "An input is too short to be aligned with its target. Drop such samples, or pass `zero_infinity=True`.",
    "kl_div": "The target must be probabilities. For log-probabilities, pass `log_target=True`.",
    "logdet": "A matrix is singular, or its determinant negative. Add a small multiple of the identity.",
    "pow": "A negative base has no fractional power, and zero has no negative one. Clamp the base.",
}
_AT_ZERO = "Its slope is infinite at zero. Add an epsilon inside it, as in `(x + 1e-12).sqrt()`."
_BACKWARD_ADVICE = {
    **dict.fromkeys(("sqrt", "pow", "std", "rsqrt"), _AT_ZERO),
    **dict.fromkeys(("acos", "asin", "atanh"), _ARC),
}
_MASK_THE_INPUT = (
    "Discarding a bad result, with `torch.where` or a mask, does not keep it out of the backward pass, where 0 times "
    "NaN or Inf is NaN. Make the op's input safe instead."
)
_LARGE = 1e4  # Below it, an Inf in float32 is no overflow.
_GENERAL = "Check the values that reach this line; `--pdb` stops here with them in scope."


class Wording(NamedTuple):
    message: str
    advice: str


def number(value: float) -> str:
    text = f"{value:.4g}"
    if abs(float(text)) == 1 and abs(value) != 1:  # Just past 1 is what breaks `acos` and its kin.
        text = f"{value:.9g}"
    return f"{text}.0" if text.lstrip("-").isdigit() else text


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def kinds(stats: Stats) -> str:
    """`nan`, or `inf and -inf`."""
    return " and ".join(
        name for name, count in (("nan", stats.nan), ("inf", stats.pos_inf), ("-inf", stats.neg_inf)) if count
    )


def share(count: float, total: float, unit: str = "elements") -> str:
    return f" in {count:,.0f} of {total:,.0f} {unit}" if total > 1 else ""


def _values(stats: Stats | None) -> str:
    if stats is None or not stats.size:
        return "an empty tensor"
    if non_finite(stats) == stats.size:
        return kinds(stats)
    low, high = number(stats.min), number(stats.max)
    finite = low if low == high else f"values from {low} to {high}"
    return f"{finite} with {kinds(stats)} among them" if non_finite(stats) else finite


def _arguments_at(evidence: Evidence, mask: Tensor) -> str:
    """What an elementwise op got where it failed."""
    texts = []
    for argument in evidence.args:
        if isinstance(argument, Tensor) and argument.dtype is not torch.bool:
            texts.append(_values(measure(argument.to(mask.device).broadcast_to(mask.shape)[mask])))
        elif type(argument) in (int, float):
            texts.append(number(argument))
    return " and ".join(texts)


def _overflow_advice(dtype: torch.dtype) -> str:
    if dtype is torch.float16:
        return "Scale the values down before this op rather than after it, run it in float32, or train in bfloat16."
    return "Values grew without bound. Lower the learning rate, clip the gradients, or normalise what goes in."


def forward(op: str, event: Event, evidence: Evidence | None) -> Wording:
    """`op` is the name to show, which outside a model is the one that the user wrote."""
    inner = event.where.op
    advice = _FORWARD_ADVICE.get(op) or _FORWARD_ADVICE.get(inner, _GENERAL)
    gave = kinds(event.stats)
    mask, result = (None, None) if evidence is None else (evidence.spoilt(), evidence.result)
    if evidence is None or mask is None or result is None:
        return Wording(f"{op} returned {gave}{share(non_finite(event.stats), event.stats.size)}.", advice)
    if (special := _special_case(op, event, evidence)) is not None:
        return special
    extent = share(int(mask.sum()), mask.numel())
    floats = [
        stats
        for tensor in evidence.inputs
        if tensor.is_floating_point() and tensor.numel() and (stats := measure(tensor))
    ]
    is_fed_well = (inner == "pow" or inner not in _FORWARD_ADVICE) and not any(map(non_finite, floats))
    size = max((max(-stats.min, stats.max) for stats in floats if stats.size), default=0.0) if is_fed_well else 0.0
    # Inside a sum of products, an overflow often ends as Inf minus Inf.
    is_large = size > (1 if result.dtype is torch.float16 else _LARGE)
    if is_large and (not result.isnan().any() or (inner != "pow" and size > torch.finfo(result.dtype).max ** 0.5)):
        largest = number(size)
        limit = f"{dtype_name(result.dtype)}, which ends at {torch.finfo(result.dtype).max:.5g},"
        message = f"{op} got values as large as {largest} and overflowed {limit if extent else limit[:-1]}{extent}."
        return Wording(message, _overflow_advice(result.dtype))
    if any(map(non_finite, floats)) and inner not in _FORWARD_ADVICE:
        advice = "Inf times 0, and Inf minus Inf, are NaN. Mask with `masked_fill`, or with a large finite number."
    if evidence.elementwise:
        subject = op if op == inner else f"The {inner} inside {op}"
        gave = _values(measure(result[mask]))
        return Wording(f"{subject} got {_arguments_at(evidence, mask)}{extent} and returned {gave}.", advice)
    got = _values(next((stats for stats in floats if non_finite(stats)), floats[0] if floats else None))
    return Wording(f"{op} got {got} and returned {gave}{extent}.", advice)


def _special_case(op: str, event: Event, evidence: Evidence) -> Wording | None:
    inner, gave, inputs = event.where.op, kinds(event.stats), evidence.inputs
    if not inputs:
        return None
    first = inputs[0]
    if inner in ("softmax", "log_softmax") and (masked := first.isneginf().all(evidence.args[1])).any():
        return Wording(
            f"{op} got nothing but -inf{share(int(masked.sum()), masked.numel(), 'rows')} and returned {gave}.",
            "Every position of those rows is masked, as with an empty sequence. Drop such samples, or leave one "
            "position unmasked.",
        )
    if inner == "nll_loss" and (inputs[1] == evidence.args[4]).all():
        return Wording(
            f"{op} got {inputs[1].numel():,} targets that are all ignored, and returned {gave}, the mean of nothing.",
            "Drop samples that have no target, or sum the loss and divide by a count that is clamped to 1.",
        )
    if inner == "nll_loss" and first.isneginf().any() and not event.stats.nan:
        return Wording(
            f"{op} got a target whose class is masked with -inf, and returned {gave}.",
            "Keep the mask off the targets' classes. With label smoothing, mask with a large finite number.",
        )
    if op == "cross_entropy" and not event.stats.nan and non_finite(measure(first)):
        return Wording(
            f"{op} got logits that are masked with -inf where its targets give weight, and returned {gave}.",
            "Label smoothing and soft targets give weight to every class. Mask with a large finite number.",
        )
    if all(tensor.numel() == 0 for tensor in inputs):
        return Wording(
            f"{op} got an empty tensor and returned {gave}.",
            "A mask or filter selected nothing. Skip this term then, or divide a sum by a count clamped to 1.",
        )
    if inner in ("std", "var", "std_mean", "var_mean") and first.numel() == event.stats.size:
        return Wording(
            f"{op} got a single element and returned {gave}.",
            "The spread of one value is undefined. Use `drop_last=True`, skip batches of one, or pass `correction=0`.",
        )
    return None


def backward(op: str, event: Event, evidence: Evidence | None, forward_evidence: Evidence | None) -> Wording:
    """`evidence` is of the op within the derivative that failed, and `forward_evidence` of the op itself."""
    stats = event.stats
    message = f"The derivative of {op} gave {kinds(stats)}{share(non_finite(stats), stats.size)}"
    advice = _BACKWARD_ADVICE.get(op, _FORWARD_ADVICE.get(op, _GENERAL))
    mask = None if evidence is None else evidence.spoilt()
    if forward_evidence is not None and forward_evidence.result is not None:
        advice = _MASK_THE_INPUT
    elif evidence is not None and evidence.outputs[0].dtype is torch.float16 and not stats.nan:
        advice = "The gradient overflowed float16. Use a `GradScaler`, a smaller loss scale, or bfloat16."
    if mask is None or forward_evidence is None:
        return Wording(f"{message}.", advice)
    if forward_evidence.elementwise and forward_evidence.outputs[0].shape == mask.shape:
        return Wording(f"{message}, where {op} got {_arguments_at(forward_evidence, mask)}.", advice)
    inputs = forward_evidence.inputs
    return Wording(f"{message}; {op} got {_values(measure(inputs[0]) if inputs else None)}.", advice)


def custom_backward(op: str, event: Event, evidence: Evidence | None) -> Wording:
    inner = forward(event.where.op, event, evidence)
    return Wording(f"In the backward of {op}, {inner.message}", inner.advice)


def given(event: Event) -> Wording:
    assert event.given is not None
    kind, name = event.given.kind, event.given.name
    holds = f"{kinds(event.stats)}{share(non_finite(event.stats), event.stats.size)}"
    if kind == "data":
        return Wording(
            f"The input {name + ' ' if name else ''}already held {holds} when {event.where.op} read it.",
            "Fix or drop the data at its source, or fill the gaps with `torch.nan_to_num` before they are used.",
        )
    if kind == "parameter":
        return Wording(
            f"The weight {name} already held {holds} when {event.where.op} read it.",
            "Check how it is initialised or loaded (`torch.empty` leaves garbage), and what else writes to it.",
        )
    return Wording(
        f"{name[0].upper()}{name[1:]} already held {holds} when {event.where.op} read it.",
        "It was spoilt before this step. Check how it is initialised, and what updates it.",
    )
