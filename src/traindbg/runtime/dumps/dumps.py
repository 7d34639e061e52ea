"""Puts the parts of dumping together."""

from traindbg.runtime.dumps.chosen import ChosenModules
from traindbg.runtime.dumps.hits import DumpingWatches
from traindbg.runtime.dumps.saver import Saver
from traindbg.runtime.dumps.timeline import Timeline
from traindbg.runtime.dumps.writer import DUMPS
from traindbg.runtime.framework import Number
from traindbg.runtime.job import WatchedJob
from traindbg.runtime.watches import Watches


class Dumps:
    """Starts the timeline once anything is to be dumped, and has the other parts follow it."""

    def __init__(self, job: WatchedJob, watches: Watches, saver: Saver) -> None:
        self._job, self._saver, disk = job, saver, saver.disk
        self.timeline = timeline = Timeline(job)
        self.chosen = chosen = ChosenModules(job, timeline, saver)
        timeline.step_over.subscribe(DUMPS, DumpingWatches(job, watches, timeline, saver, chosen).flush)
        timeline.step_over.subscribe(DUMPS, saver.flush, order=1)
        timeline.turned.subscribe(DUMPS, chosen.turn)
        for fold in (disk.fold_into_step_zero, chosen.coverage.note_fold):
            timeline.folded.subscribe(DUMPS, fold)
        job.events.dump_selection_changed.subscribe(DUMPS, self._follow_selection)
        job.events.job_closed.subscribe(DUMPS, self._finish)
        job.events.job_closed.subscribe("the last dumps", disk.close)
        if job.dump_properties.options.enabled:
            timeline.start()

    def backward_begins(self, loss_scale: Number | None) -> None:
        self._saver.loss_scale = loss_scale
        if self.timeline.is_running and self.timeline.is_early:  # This pass may have ended that.
            self.timeline.catch_up()

    def _follow_selection(self) -> None:
        """The new selection holds from this moment of the step."""
        self.timeline.start()
        self.timeline.catch_up()
        self.chosen.coverage.selection_changed()
        self.timeline.turned.emit()

    def _finish(self) -> None:
        self.timeline.finish()
        is_wanted = self._job.dump_properties.options.enabled and not self._saver.disk.is_stopped
        if is_wanted and self._job.recorder.ensure_part(trains=False):
            self.chosen.coverage.explain()
