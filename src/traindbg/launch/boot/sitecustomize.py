"""Python runs this as it starts, in each process that a job under `traindbg run` launches.

That may be any Python, so this file keeps to old syntax, and expects nothing to be installed.
"""

import os
import sys


def _start() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    try:
        from traindbg.launch.children import follow_this_process

        follow_this_process()
    except Exception:
        pass

    # Now the one that this file hides. If there is none, `site` expects the ImportError and stays silent.
    del sys.modules["sitecustomize"]
    __import__("sitecustomize")


_start()
