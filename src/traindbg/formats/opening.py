"""Opens whatever folder a user names as a run."""

from __future__ import annotations

from pathlib import Path

from traindbg.store.folder import RUN_FILE
from traindbg.store.reader import Run


def open_folder(path: Path) -> Run:
    return Run(path)


def is_run(path: Path) -> bool:
    """Whether `open_folder` knows this kind of folder. It is quick, and builds nothing."""
    return (path / RUN_FILE).is_file()
