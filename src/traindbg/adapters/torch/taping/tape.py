"""Records the calls of a step, so that they can be replayed.

Nothing lists the calls: each lives for as long as a tensor or a backward pass descends from it.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import Parameter

from traindbg.adapters.torch import internals
from traindbg.adapters.torch.taping.ambient import autocast_now
from traindbg.adapters.torch.taping.calls import BatchPart, Call, Held, Operand, Result
from traindbg.adapters.torch.trees import PLAIN_TYPES, swap_leaves, tensors_in
from traindbg.runtime.frames import Place

MAX_CALLS = 100_000  # In one step. Past it the tape starts afresh.
MAX_CALLS_WITHOUT_GRAD = 2048  # Past it, or past the bytes below, those calls are forgotten.
MAX_BYTES_WITHOUT_GRAD = 64 << 20
LARGEST_KEPT_WITHOUT_GRAD = 16 << 20  # A larger operand of such a call may be a whole dataset.
_VIEW_DEPTH = 8
_CHEAP_COPY_BYTES = 64 << 10


class Tape:
    """Knows the call that made each of the current step's tensors, and which tensors are parts of batches."""

    def __init__(self) -> None:
        self.devices: set[torch.device] = set()  # The accelerators in use.
        self.held_bytes = 0  # By calls that take part in backward passes.
        self._results: dict[int, Result] = {}
        self._parts: dict[int, tuple[weakref.ref[Tensor], BatchPart]] = {}
        self._number = 0
        self._step_began_at = 0
        self._cleared_at = 0
        self._loose_calls = 0
        self._loose_bytes = 0

    def tag(self, tensor: Tensor, part: BatchPart) -> None:
        self._parts[id(tensor)] = (weakref.ref(tensor, partial(self._parts.pop, id(tensor))), part)

    def part_of(self, tensor: Tensor) -> BatchPart | None:
        tagged = self._parts.get(id(tensor))
        return tagged[1] if tagged else None

    def result_of(self, tensor: Tensor) -> Result | None:
        result = self._results.get(id(tensor))
        return result if result is not None and result.version == internals.version(tensor) else None

    def live_results(self) -> list[Result]:
        return list(self._results.values())

    def note_device(self, tensor: Tensor) -> None:
        """A replay restores the generator and the autocast of each device that was noted."""
        if not (tensor.is_cpu or tensor.is_meta) and type(tensor := internals.local_shard(tensor)) in (
            Tensor,
            Parameter,
        ):
            self.devices.add(tensor.device)

    def operand(self, tensor: Tensor) -> Operand:
        result = self.result_of(tensor)
        # After `requires_grad_()` a result is a leaf of its own, such as a weight that is updated functionally.
        if result is None or (tensor.requires_grad and not result.requires_grad):
            self.note_device(tensor)
            return Held(tensor, internals.version(tensor), tensor.requires_grad, _shape(tensor), self.part_of(tensor))
        return result

    def begin(
        self,
        kind: Literal["op", "model", "function"],
        name: str,
        function: Callable[..., Any] | weakref.ref[nn.Module],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        place: Place,
    ) -> Call:
        operands: list[Operand] = []

        def note(tensor: Tensor) -> Operand:
            operand = self.operand(tensor)
            operands.append(operand)
            return operand

        args = tuple(
            [
                note(each)
                if type(each) is Tensor
                else each
                if type(each) in PLAIN_TYPES
                else swap_leaves(each, Tensor, note)
                for each in args
            ]
        )
        if not PLAIN_TYPES.issuperset(map(type, kwargs.values())):
            kwargs = swap_leaves(kwargs, Tensor, note)
        self._number += 1
        grad_enabled, autocast = torch.is_grad_enabled(), autocast_now(self.devices)
        return Call(self._number, kind, name, function, args, kwargs, operands, place, grad_enabled, autocast, None)

    def end(self, call: Call, returned: Any) -> None:
        for index, tensor in enumerate(tensors_in(returned)):
            if type(tensor) is Tensor or not isinstance(tensor, Parameter):  # That check runs Python code.
                self._bind(tensor, call, index)
                call.requires_grad |= tensor.requires_grad
        call.nodes_end = internals.next_node_number()
        call.is_scalar = isinstance(returned, Tensor) and returned.numel() == 1
        for operand in call.operands:
            if type(operand) is Held and type(operand.kept) is Tensor:
                size = operand.kept.numel() * operand.kept.itemsize
                if call.requires_grad:
                    self.held_bytes += size
                elif size > LARGEST_KEPT_WITHOUT_GRAD and not operand.is_copy:
                    operand.kept = weakref.ref(operand.kept)
                else:
                    self._loose_bytes += size
                    if _is_borrowed(operand.kept) and _outweighs_a_copy(call, returned, size):
                        self.copy_held(operand)
        self._loose_calls += not call.requires_grad
        if self._number - self._cleared_at > MAX_CALLS:
            self._keep_only(lambda result: False)
            self._cleared_at = self._number
        elif self._loose_calls > MAX_CALLS_WITHOUT_GRAD or self._loose_bytes > MAX_BYTES_WITHOUT_GRAD:
            self._keep_only(lambda result: result.requires_grad)

    def copy_held(self, operand: Operand) -> None:
        """For a tensor that is about to be changed in place."""
        if isinstance(operand, Held) and not operand.is_copy and (tensor := operand.tensor) is not None:
            with internals.hidden():
                operand.kept = tensor.detach().clone()
            operand.version, operand.is_copy = internals.version(operand.kept), True

    def operand_for_base(self, view: Result, base: Tensor) -> Operand | None:
        """The operand from which this view of `base` was taken."""
        operand: Operand = view
        for _ in range(_VIEW_DEPTH):
            if isinstance(operand, Held):
                return operand if operand.tensor is base else None
            if not operand.call.operands:
                break
            operand = operand.call.operands[0]
        return None

    def changed_through_view(self, base: Tensor, before: Operand, write: Call, view: Tensor) -> None:
        """From here on, `base` depends on what was written to its view."""
        self._number += 1
        operands = [before, self._results[id(view)]] if id(view) in self._results else [before]
        call = Call(
            self._number, "op", write.name, _first, tuple(operands), {}, operands, write.place, True, None, None
        )
        call.requires_grad = base.requires_grad
        self._bind(base, call, 0)

    def forget(self, tensor: Tensor) -> None:
        """Drops our weak references to a tensor, as `torch.utils.swap_tensors` demands."""
        self._parts.pop(id(tensor), None)
        result = self._results.pop(id(tensor), None)
        if result is not None:
            result.original = weakref.ref(torch.empty(0))

    def end_step(self) -> None:
        """Keeps this step's calls that still await their backward pass, such as a GAN's generator."""
        began_at, self._step_began_at = self._step_began_at, self._number
        self._keep_only(
            lambda result: (
                result.call.requires_grad
                and not result.call.backpropagated
                and result.call.number > began_at
                and result.call.kind != "op"
            )
        )
        self._cleared_at = self._number
        self.held_bytes = 0

    def clear(self) -> None:
        self._results.clear()
        self._parts.clear()

    def _bind(self, tensor: Tensor, call: Call, index: int) -> None:
        if not tensor.is_cpu:
            self.note_device(tensor)
        reference = weakref.ref(tensor, partial(self._results.pop, id(tensor)))
        self._results[id(tensor)] = Result(
            call, index, reference, internals.version(tensor), tensor.requires_grad, _shape(tensor)
        )

    def _keep_only(self, wanted: Callable[[Result], bool]) -> None:
        # Listing the items may start the garbage collector, whose callbacks remove some.
        for key, result in self._results.copy().items():
            if not wanted(result):
                self._results.pop(key, None)
        self._loose_calls = self._loose_bytes = 0


def _shape(tensor: Tensor) -> tuple[int, ...]:
    return () if tensor.is_nested else tensor.shape


def _is_borrowed(tensor: Tensor) -> bool:
    """A memory map can't be closed while a tensor views it, and the job may keep a result for longer than that."""
    try:
        storage = tensor.untyped_storage()
        return tensor.is_cpu and not (storage.resizable() or storage.is_shared())
    except RuntimeError:  # It has no single storage.
        return False


def _outweighs_a_copy(call: Call, returned: Any, size: int) -> bool:
    """Whether the call did so much work that copying `size` bytes adds little. A view does none."""
    if call.kind != "op":
        return True
    is_new = type(returned) is Tensor and not _is_borrowed(returned)
    return is_new and size <= max(_CHEAP_COPY_BYTES, 8 * returned.numel() * returned.itemsize)


def _first(base: Tensor, *_: Tensor) -> Tensor:
    return base
