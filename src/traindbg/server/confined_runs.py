"""Runs for code that loads whichever dumps it needs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from traindbg.records import Dumped
from traindbg.server.root import Root
from traindbg.store.reader import Run

if TYPE_CHECKING:
    from numpy.typing import NDArray


def open_confined(root: Root, name: str) -> Run:
    """A dump outside the root is refused only when it is loaded, so that the run's statistics stay of use."""
    run = root.open(name)
    load_anywhere = run.load

    def load(dumped: Dumped) -> NDArray[Any]:
        root.confine(run.path / dumped.file, f"The file of {dumped.name}")
        return load_anywhere(dumped)

    run.load = load  # type: ignore[method-assign]
    return run
