"""The flight recorder: keeps the batches of the last backward passes, and saves them at a fault."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress

from torch import Tensor

from traindbg import torch_internals as internals
from traindbg.capture.context import Context
from traindbg.capture.dumps.copies import content_of, dense_parts, host_copy
from traindbg.endpoints.endpoint import Endpoint
from traindbg.kernels.contents import REFUSALS
from traindbg.records import Gap
from traindbg.replay.calls import Call, Held, Operand, Pass
from traindbg.store.dumps_writer import Content, write_safetensors
from traindbg.store.files import whole_file

RECENT = "the recent batches"
MAX_PARTS = 64
_DEVICE_WEIGHT = 4  # A device's memory is the scarcer, so each of its bytes counts as this many.

# The name of what it was given to, its position there (None if that name is its own), the tensor and its version.
_Part = tuple[str, int | None, Tensor, int]


class FlightRecorder:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._recent: Endpoint[tuple[int, list[_Part]]] = context.writer.endpoints.open("recent")
        self._latest: list[_Part] = []
        self._copies = False  # The job has been seen to fill the same memory with its next batch.

    def record(self, backward: Pass) -> None:
        """Keeps the data that this pass's loss was computed from."""
        if not self._copies:
            for _, _, tensor, version in self._latest:
                self._copies |= internals.version(tensor) != version
        parts: list[_Part] = []
        room, weight, seen = self._recent.byte_budget, 0, set()
        for call, position, operand in _data_behind(backward)[:MAX_PARTS]:
            tensor = operand.tensor if type(operand) is Held else internals.dereference(operand.original)  # type: ignore[union-attr]
            if type(tensor) is not Tensor or id(tensor) in seen or internals.version(tensor) != operand.version:
                continue
            seen.add(id(tensor))
            try:
                size, storage = tensor.nbytes, tensor.untyped_storage()
            except RuntimeError:  # It is sparse, or has no memory of its own.
                continue
            is_cpu = tensor.is_cpu
            if weight + (cost := size if is_cpu else _DEVICE_WEIGHT * size) > room:
                continue
            weight += cost
            # A slice would keep its whole tensor alive, and a worker's batch would take up scarce shared memory.
            if self._copies or storage.nbytes() > size or (is_cpu and storage.is_shared()):
                with internals.isolated():
                    tensor = tensor.clone()
            part = operand.part if type(operand) is Held else None
            name, place = (call.name, position) if part is None else (part.name, None)
            parts.append((name, place, tensor, internals.version(tensor)))
        self._latest = parts
        if parts:
            self._recent.put((self._context.clock.step, parts), weight)

    def save(self) -> dict[str, str]:
        """Returns what a finding lists as saved."""
        writer, contents, passes = self._context.writer, dict[str, Content](), Counter[int]()
        for step, parts in self._recent.peek_all():
            prefix = f"step{step}" + (f".pass{passes[step]}" if passes[step] else "")
            passes[step] += 1
            for name, position, tensor, version in parts:
                key = f"{prefix}.{name}" + ("" if position is None else f".input.{position}")
                while key in contents:
                    key += "+"
                if internals.version(tensor) != version:
                    writer.add_gap(Gap(RECENT, step, "A batch was left out, as the job had since changed it in place"))
                    continue
                with suppress(*REFUSALS), internals.isolated():
                    contents |= {key + end: content_of(host_copy(each)) for end, each in dense_parts(tensor).items()}
        if not contents:
            return {}
        path = writer.tensor_path(f"recent-step{self._context.clock.step}")
        with whole_file(path) as unfinished:
            write_safetensors(unfinished, contents)
        return {"recent batches": path.relative_to(writer.folder).as_posix()}

    def clear(self) -> None:
        self._latest = []
        self._recent.take_all()


def _data_behind(backward: Pass) -> list[tuple[Call, int, Operand]]:
    """What needs no gradient, and was given to a call that does: inputs and targets."""
    if backward.enclosing is not None:
        pending = [backward.enclosing]
    else:
        pending = [root.call for root in backward.roots if type(root) is not Held]  # type: ignore[union-attr]
    seen, data = set(pending), []
    while pending:
        call = pending.pop()
        for position, operand in enumerate(call.operands):
            if not operand.requires_grad:
                if operand.shape:
                    data.append((call, position, operand))
            elif not isinstance(operand, Held) and operand.call not in seen:
                seen.add(operand.call)
                pending.append(operand.call)
    return data[::-1]
