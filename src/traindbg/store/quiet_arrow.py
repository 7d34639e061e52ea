"""Loads PyArrow into a job's process without its allocators' habits."""

from __future__ import annotations

import os
import sys

# Left alone, mimalloc reserves 1 GiB of address space and jemalloc starts a thread. Arrow reads these only once.
_SETTINGS = {"ARROW_DEFAULT_MEMORY_POOL": "system", "JE_ARROW_MALLOC_CONF": "background_thread:false"}


def import_arrow() -> None:
    """Import PyArrow, unless the job has. The job's own settings win, and its environment ends up as it was."""
    if "pyarrow" in sys.modules:
        return
    added = {name: value for name, value in _SETTINGS.items() if name not in os.environ}
    os.environ.update(added)
    try:
        import pyarrow

        pyarrow.default_memory_pool()
    finally:
        for name in added:
            os.environ.pop(name, None)
