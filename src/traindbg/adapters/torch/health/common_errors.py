"""Adds the cause to errors of torch's that many jobs meet, and whose own words do not give it."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from traindbg.adapters.torch import internals
from traindbg.adapters.torch.health.failed_ops import FailedOp
from traindbg.adapters.torch.trees import tensors_in
from traindbg.conditions.diagnoses.diagnosis import MAX_NAMED_PARAMETERS, some
from traindbg.core.op_names import node_op_name
from traindbg.core.records import Finding, dtype_name
from traindbg.runtime.frames import variables_of
from traindbg.runtime.health.stacks import Visit

_DTYPES = re.compile(r"dtype|scalar type|Input type")
_BATCH_SIZES = re.compile(r"input batch_size \((\d+)\) to match target batch_size \((\d+)\)")
_BATCH_OF_ONE = "Expected more than 1 value per channel when training"
_UNUSED = re.compile(r"Parameter indices which did not receive grad for rank \d+:((?: \d+)+)")
_MAX_NODES = 1000


def explain_op(finding: Finding, op: FailedOp) -> Finding:
    message, tensors = finding.traceback[-1].message, tensors_in((op.args, op.kwargs))
    advice = None
    if _DTYPES.search(message) and not op.name.startswith("embedding"):
        advice = _dtype_advice(tensors)
    elif (sizes := _BATCH_SIZES.search(message)) and tensors:
        advice = next(_reshape_advice(tensors[0], *map(int, sizes.groups())), None)
    elif _BATCH_OF_ONE in message:
        advice = (
            "Batch norm needs two samples or more. If this is an epoch's last batch, give the loader "
            "`drop_last=True`. If it is an evaluation, call `model.eval()`."
        )
    return replace(finding, advice=advice or finding.advice)


def _dtype_advice(tensors: list[Tensor]) -> str | None:
    weights = {each.dtype for each in tensors if isinstance(each, nn.Parameter)}
    others = [each.dtype for each in tensors if each.dtype not in weights]
    if len(weights) != 1 or not others:
        return None
    wanted, given = dtype_name(*weights), dtype_name(others[0])
    origin = " NumPy and pandas make float64 by default." * (others[0] is torch.float64)
    return f"The input is {given} and the weights are {wanted}, so convert it with `.to(torch.{wanted})`.{origin}"


def _reshape_advice(prediction: Tensor, rows: int, targets: int) -> Iterator[str]:
    """For each reshape behind it that turned the targets' number of rows into its own."""
    for node in islice(internals.nodes_behind([internals.node_of(prediction)]), _MAX_NODES):
        if node_op_name(node.name()) in ("view", "unsafe_view"):
            before, after = list(internals.saved(node, "self_sym_sizes") or ()), internals.node_shape(node)
            if before[:1] == [targets] and after[:1] == [rows]:
                yield (
                    f"A reshape from {before} to {after} changed the number of rows. If each sample should stay one "
                    "row, use `x.flatten(1)` and size the next layer for it. Otherwise flatten the targets too."
                )


def explain_unused_parameters(finding: Finding, visits: list[Visit]) -> Finding | None:
    """DistributedDataParallel gives only their numbers."""
    if not finding.traceback or (found := _UNUSED.search(finding.traceback[-1].message)) is None:
        return None
    owners = (variables_of(each.frame).get("self") for each in reversed(visits))
    if (wrapper := next((each for each in owners if isinstance(each, DistributedDataParallel)), None)) is None:
        return None
    names = [
        name
        for name, parameter in wrapper.module.named_parameters()
        if parameter.requires_grad and name not in wrapper.parameters_to_ignore
    ]
    numbers = list(map(int, found[1].split()))
    if max(numbers) >= len(names):
        return None
    unused = [names[number] for number in numbers]
    return replace(
        finding,
        message=f"{some(unused)} got no gradient in the pass before, and DistributedDataParallel waits for them all.",
        advice="Remove or freeze what the loss does not use. If that varies, pass `find_unused_parameters=True`.",
        parameters=unused[:MAX_NAMED_PARAMETERS],
    )
