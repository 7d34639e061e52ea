"""One watched job, from its new run folder to its report. Serves both `run` and `watch`."""

from __future__ import annotations

import os
import re
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from traindbg.launch.import_hook import AfterImport
from traindbg.records import Gap, Options, RunState
from traindbg.store.folder import create_run
from traindbg.store.writer import RunWriter

if TYPE_CHECKING:
    from traindbg.capture.attach import Attachment

OLDEST_TORCH = (2, 9)


class Job:
    """Once it has its folder, no failure of its own reaches the user's code."""

    current: ClassVar[Job | None] = None

    def __init__(
        self,
        out: Path | None,
        command: list[str],
        options: Options,
        own_imports: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self.folder = create_run(out, command)
        self.on_stuck: Callable[[], None] | None = None
        self._options = options
        self._own_imports = own_imports
        self._writer = RunWriter(self.folder)
        self._torch_hook = AfterImport("torch", self._attach)
        self._attachment: Attachment | None = None
        self._pid = os.getpid()
        self._closing = threading.RLock()
        self._closed = False

    @property
    def halted(self) -> bool:
        return self._is_starting_process() and self._attachment is not None and self._attachment.halted

    def start(self) -> None:
        """Watches from when torch is imported. We don't import it: the script may first set OMP_NUM_THREADS."""
        Job.current = self
        self._torch_hook.install()

    def close(self, error: BaseException | None) -> None:
        """Removes every hook, closes the run and prints its report. `error` is what the user's code raised."""
        if not self._is_starting_process():
            return
        with self._closing:
            if self._closed:
                return
            self._closed = True
            Job.current = None
            self._torch_hook.remove()
            try:
                with self._own_imports():
                    self._finish(error)
            except Exception as failure:
                with suppress(OSError, ValueError):
                    print(f"traindbg: no report on {self.folder}: {_describe(failure)}", file=sys.__stderr__)

    def _is_starting_process(self) -> bool:
        """Forked children inherit this object, and must leave the run alone."""
        return os.getpid() == self._pid

    def _attach(self) -> None:
        if not self._is_starting_process():
            return
        try:
            with self._own_imports():
                self._writer.start()
                if refusal := _why_torch_is_unfit():
                    self._writer.add_gap(Gap("the whole job", 0, refusal))
                    return
                from traindbg.capture.attach import attach

                self._attachment = attach(self._writer, self._options)
                self._attachment.on_stuck = self.on_stuck
        except Exception as failure:
            self._writer.add_gap(Gap("the whole job", 0, _describe(failure)))

    def _finish(self, error: BaseException | None) -> None:
        try:
            if self._attachment is not None:
                self._attachment.detach(error)
        finally:
            state = self._final_state(error)
            self._writer.close(state)

        from traindbg.report.terminal import print_job_end

        print_job_end(self._writer, state)

    def _final_state(self, error: BaseException | None) -> RunState:
        if self.halted:
            return "halted"
        return "finished" if error is None or isinstance(error, SystemExit) else "failed"


def _why_torch_is_unfit() -> str | None:
    version = str(getattr(sys.modules["torch"], "__version__", "of unknown version"))
    if tuple(map(int, re.findall(r"\d+", version)[:2])) >= OLDEST_TORCH:
        return None
    return "traindbg needs torch {}.{} or newer, and this is torch {}".format(*OLDEST_TORCH, version)


def _describe(failure: Exception) -> str:
    return f"{type(failure).__name__}: {failure}"
