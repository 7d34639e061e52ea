"""Dumps the modules that the user chose, in the steps that they chose. In any other step, nothing listens."""

from typing import Any

from traindbg.core.records import TensorName
from traindbg.runtime.dumps.coverage import DumpCoverage
from traindbg.runtime.dumps.saver import Saver
from traindbg.runtime.dumps.timeline import Timeline
from traindbg.runtime.dumps.writer import DUMPS
from traindbg.runtime.framework import Tensor
from traindbg.runtime.job import WatchedJob
from traindbg.runtime.models import ModuleInfo
from traindbg.runtime.trees import MAX_TENSORS_PER_CALL


class ChosenModules:
    """Saves the chosen tensors as they get their rows, and modules' inputs, which get none."""

    def __init__(self, job: WatchedJob, timeline: Timeline, saver: Saver) -> None:
        self.is_dumping = False
        self.coverage = DumpCoverage(job)
        self._job, self._properties = job, job.dump_properties
        self._timeline, self._saver = timeline, saver

    def turn(self) -> None:
        """Listens if this step is chosen, and otherwise stops."""
        job, was_dumping = self._job, self.is_dumping
        self.is_dumping = not self._saver.disk.is_stopped and self._timeline.may_be_in(self._properties.wants_step)
        if was_dumping:
            self.coverage.count_models()
        job.buffer.is_recording |= self.is_dumping  # Whatever `record_every` says: tensors come by way of their rows.
        job.events.row_added.subscribe_if(self.is_dumping, DUMPS, self._save_row)
        job.events.module_returned.subscribe_if(self.is_dumping, DUMPS, self._check_outputs)
        saves_inputs = self.is_dumping and self._properties.options.mode != "output"
        job.events.module_called.subscribe_if(saves_inputs, DUMPS, self._save_inputs)

    def saves(self, name: TensorName) -> bool:
        mode = self._properties.options.mode
        is_other_side = name.role in ("input", "output") and mode not in (name.role, "all")
        return self.is_dumping and self.coverage.is_chosen(name) and not is_other_side

    def _save_row(self, name: TensorName, call: int, tensor: Tensor) -> None:
        if name.role != "input":  # Only a model's own inputs have rows.
            self._save(name, call, tensor)

    def _save_inputs(self, member: ModuleInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not member.is_wrapper:
            call = self._job.buffer.calls.get(member.output, 0)
            for number, tensor in enumerate(self._job.framework.tensors_in((args, kwargs))[:MAX_TENSORS_PER_CALL]):
                self._save(member.name("input", number), call, tensor)

    def _check_outputs(self, member: ModuleInfo, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        """One that can't be read gets no row, and would be missing without a word."""
        if not member.is_wrapper and self.saves(member.output):
            for number, tensor in enumerate(self._job.framework.tensors_in(output)[:MAX_TENSORS_PER_CALL]):
                if (reason := self._saver.why_unreadable(tensor)) is not None:
                    self._saver.refuse(member.name("output", number).shown, reason)

    def _save(self, name: TensorName, call: int, tensor: Tensor) -> None:
        if self.saves(name):
            entry = self._timeline.entry(name, call, name.counter, self._properties.wants_step)
            self.coverage.note_saved(entry)
            self._saver.save(entry, tensor, self._saver.scale_of(name))
