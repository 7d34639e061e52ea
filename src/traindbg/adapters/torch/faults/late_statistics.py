"""Gives a faulty step the statistics that a budget left out, from a rerun."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from traindbg.adapters.torch import internals
from traindbg.adapters.torch.job import TorchJob
from traindbg.adapters.torch.replay.player import TapedStep
from traindbg.adapters.torch.trees import MAX_TENSORS_PER_CALL, tensors_in
from traindbg.core.patching import patch
from traindbg.core.records import RowLabel, Rows, Stats, TensorName
from traindbg.runtime.models import weights_of
from traindbg.runtime.step_buffer import shape_of


def fill_in_statistics(job: TorchJob, step: TapedStep, number: int, parameters: Sequence[Tensor]) -> None:
    """Only for a job that is over. With no `parameters`, only the forward pass runs."""
    rows: dict[RowLabel, Stats] = {}
    calls = Counter[TensorName]()

    def add(name: TensorName, call: int, tensor: Tensor | None) -> None:
        with internals.isolated():
            if tensor is not None and (stats := job.framework.measure(tensor)) is not None:
                rows.setdefault((name, call, tensor.dtype, shape_of(tensor)), stats)

    def measuring(original: Callable[..., Any]) -> Callable[..., Any]:
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            member = job.models.member(module)
            if member is None or member.is_wrapper or internals.running_node() is not None:
                return original(module, *args, **kwargs)
            count = calls[member.output]
            calls[member.output] += 1
            for position, tensor in enumerate(() if member.path else tensors_in((args, kwargs))[:MAX_TENSORS_PER_CALL]):
                add(member.name("input", position), count, tensor)
            output = original(module, *args, **kwargs)
            for position, tensor in enumerate(tensors_in(output)[:MAX_TENSORS_PER_CALL]):
                add(member.name("output", position), count, tensor)
                if (node := internals.node_of(tensor)) is not None:
                    hook = partial(add, member.name("output_grad", position), count)
                    internals.hook_gradient(node, tensor.output_nr, hook)
            return output

        return call

    for model in job.models:
        for weight, tensor in weights_of(model):
            add(weight.name, 0, tensor)
    with ExitStack() as cleanup:
        patch(cleanup, nn.Module, "__call__", measuring)
        step.rerun(gradients_of=parameters)
    job.buffer.wait_for_sent_rows()
    values = np.array(list(rows.values()), np.float64).reshape(-1, len(Stats._fields))
    job.recorder.add_rows(Rows(number, list(rows), values, [], False))
