"""Background threads that a job does not see, and how they may look at the job's own."""

import _thread
import gc
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def reading_frames() -> Iterator[None]:
    """Holds off the garbage collector, for a look at a thread that is running.

    Before Python 3.12 it may start while a frame object is made. A finalizer then lets that thread run on and leave
    the frame, and the process dies of SIGSEGV. The threshold is used since jobs save and restore `gc.isenabled()`.
    """
    threshold = gc.get_threshold()[0] if sys.version_info < (3, 12) else 0
    if threshold:
        gc.set_threshold(0)
    try:
        yield
    finally:
        if threshold and not gc.get_threshold()[0]:
            gc.set_threshold(threshold)


def current_frames() -> dict[int, FrameType]:
    """Each thread's innermost frame. Follow `f_back` only within `reading_frames`."""
    with reading_frames():
        return sys._current_frames()


class HiddenThread:
    """A daemon thread that `threading` does not list, so a script that joins or counts all threads still ends."""

    def __init__(self, target: Callable[[], object]) -> None:
        self._target = target
        self._ended = threading.Event()
        self.ident: int | None = None

    def start(self) -> "HiddenThread":
        """Raises `RuntimeError` if Python is exiting, or the system has no room for a thread."""
        self.ident = _thread.start_new_thread(self._run, ())
        return self

    def is_alive(self) -> bool:
        return self.ident is not None and not self._ended.is_set()

    def join(self, seconds: float | None = None) -> None:
        """Returns at once on the thread itself."""
        if self.ident not in (None, threading.get_ident()):
            self._ended.wait(seconds)

    def _run(self) -> None:
        sys.settrace(threading.gettrace())  # As `threading` does, for coverage tools and debuggers.
        try:
            self._target()
        finally:
            self._ended.set()
