"""Answers the runtime's questions about a torch job's stacks, loaders, devices and graphs."""

import os
import weakref
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from traindbg.adapters.torch import internals
from traindbg.adapters.torch.health.explanations import Explanations
from traindbg.adapters.torch.health.loading import iterator_among, sample_being_read, worker_patches
from traindbg.adapters.torch.health.phases import Phases, collective_of
from traindbg.adapters.torch.job import TorchJob
from traindbg.adapters.torch.taping.calls import BackwardPass, Batch, Held, calls_of
from traindbg.core import words
from traindbg.core.cells import source_name
from traindbg.core.records import Finding, Phase, Stack
from traindbg.runtime.frames import variables_of
from traindbg.runtime.framework import Cause
from traindbg.runtime.health.introspection import DeviceMemory, Introspection
from traindbg.runtime.health.memory import GROWTH
from traindbg.runtime.health.stacks import Visit
from traindbg.runtime.timer import TIME

_MODULE_METHODS = ("_call_impl", "forward")


class TorchIntrospection(Introspection):
    """Starts torch's half of the split of time, and of the account of a crash."""

    tensor_type = Tensor

    def __init__(self, job: TorchJob) -> None:
        self.patches = worker_patches(job.recorder.folder.absolute())
        self._job, self._explanations = job, Explanations(job)
        self._loader: tuple[str, int] | None = None  # The dataset's class, and the number of workers.
        self._first_new_node = 0
        self._fed: list[weakref.ref[Tensor]] = []
        Phases(job)
        job.torch_events.batch_delivered.subscribe(TIME, self._note_batch)

    def _note_batch(self, _: object, batch: Batch, __: object) -> None:
        if torch.is_grad_enabled():
            dataset = batch.dataset
            self._loader = type(dataset).__name__ if dataset is not None else "data", batch.workers

    @property
    def is_on_device(self) -> bool:
        return bool(self._job.tape.devices)

    def describe(self, stack: Stack, visits: list[Visit], *, is_live: bool) -> Stack:
        job, phase, module = self._job, _phase_of(visits), self._innermost_module(visits)
        model, path = (job.models.of_module(module) if module is not None else None) or (None, None)
        phase = phase or ("forward" if module is not None else None)
        collective, is_routine = collective_of(
            visits, step=stack.step, has_ranks=job.ranks.size > 1, asks_recorder=is_live
        )
        if phase == "forward" and module is not None:
            is_routine = bool(vars(module).get("training")) and bool(vars(internals.unwrapped(module)).get("training"))
        is_routine |= phase in ("backward", "optimizer")
        samples = sample_being_read(visits)
        return replace(
            stack, phase=phase, model=model, module=path, collective=collective, is_routine=is_routine, samples=samples
        )

    def _innermost_module(self, visits: list[Visit]) -> nn.Module | None:
        for visit in reversed(visits):
            if visit.site.code.co_name in _MODULE_METHODS:
                module = variables_of(visit.frame).get("self")
                if issubclass(type(module), nn.Module) and self._job.models.member(module) is not None:
                    return module
        return None

    def workers(self, visits: list[Visit]) -> list[int]:
        return internals.worker_pids(iterator_among(visits))

    def describe_loader(self) -> tuple[str, str] | None:
        if self._loader is None:
            return None
        dataset, workers = self._loader
        name = f"the DataLoader of {dataset}, which has {words.counted(workers, 'worker') if workers else 'no workers'}"
        if workers >= (os.cpu_count() or 1):
            return name, "Make a sample cheaper to read, as by preparing the data once beforehand."
        return name, f"{'Raise' if workers else 'Set'} num_workers, or make a sample cheaper to read."

    def compilations(self) -> int:
        return internals.graphs_compiled()

    def last_recompile(self) -> str | None:
        if not (failed := internals.failed_guards()):
            return None
        code = max(failed, key=lambda each: len(failed[each]))
        reason = failed[code][-1].strip().partition("\n")[0].partition("  #")[0].split(": ", 1)[-1].strip()
        function = f"{code.co_name} of {os.path.basename(source_name(code.co_filename))}"
        return f"Most often it was {function}. The last reason was: {reason[:200]}"

    def explain(self, finding: Finding, error: BaseException, visits: list[Visit]) -> Cause:
        return self._explanations.explain(finding, visits)

    def device_memory(self) -> dict[str, DeviceMemory]:
        found = {}
        for device in self._job.tape.devices:
            module = torch.get_device_module(device)
            # `memory_allocated` would also flatten and sort all of these.
            if hasattr(module, "memory_stats_as_nested_dict") and (stats := module.memory_stats_as_nested_dict(device)):
                allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
                found[str(device)] = DeviceMemory(allocated["current"], allocated["peak"], reserved["current"])
            elif device.type == "mps":
                now = torch.mps.current_allocated_memory()
                found[str(device)] = DeviceMemory(now, now, torch.mps.driver_allocated_memory())
        return found

    def device_capacity(self, device: str) -> int | None:
        describe = getattr(torch.get_device_module(torch.device(device)), "get_device_properties", None)
        return describe and int(describe(device).total_memory)

    def storage_of(self, tensor: Tensor) -> tuple[int, int]:
        with internals.without_torch_function():
            tensor = internals.local_shard(tensor)
            try:
                storage = tensor.untyped_storage()
                return internals.storage_id(tensor), 0 if tensor.is_meta else storage.nbytes()
            except RuntimeError:  # It is sparse, or has no memory of its own.
                return id(tensor), 0

    def weak_reference(self, tensor: Tensor) -> Callable[[], object]:
        # `swap_tensors` refuses a parameter that has one.
        return (
            (lambda: True) if isinstance(tensor, nn.Parameter) else partial(internals.dereference, weakref.ref(tensor))
        )

    def is_dataset(self, kind: type) -> bool:
        return type.__subclasscheck__(Dataset, kind)

    def begin_look(self) -> None:
        self._first_new_node = internals.next_node_number()
        self._job.torch_events.backward_begins.subscribe(GROWTH, self._note_fed)

    def _note_fed(self, backward: BackwardPass, _: object) -> None:
        held = (each for call in calls_of(backward) for each in call.operands if type(each) is Held)
        self._fed += [weakref.ref(each.kept) for each in held if type(each.kept) is Tensor and not each.requires_grad]

    def end_look(self) -> Collection[Tensor]:
        self._job.torch_events.backward_begins.unsubscribe(self._note_fed)
        fed, self._fed = map(internals.dereference, self._fed), []
        return [each for each in fed if each is not None]

    def old_nodes(self, tensor: Tensor, most: int) -> int:
        """It follows the oldest input of each node, and so goes down a running sum and not through each step."""
        with internals.without_torch_function():
            node: Any = internals.node_of(tensor)
        count = 0
        while node is not None and count < most:
            count += internals.node_number(node) < self._first_new_node
            node = min(
                (each for each, _ in node.next_functions if each is not None), key=internals.node_number, default=None
            )
        return count


def _phase_of(visits: list[Visit]) -> Phase | None:
    """The innermost counts, as an optimizer's closure runs a whole step."""
    for visit in reversed(visits):
        name = visit.site.code.co_name
        if visit.is_in((internals.LOADER_FILE, internals.FETCHER_FILE)):
            return "input"
        if name == internals.RUN_BACKWARD:
            return "backward"
        if name == "_call_impl":
            return "forward"
        if (
            name == "step"
            and "torch/optim/" in visit.site.code.co_filename
            and "lr_scheduler" not in visit.site.code.co_filename
        ):
            return "optimizer"
    return None
