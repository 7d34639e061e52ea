"""`python -m traindbg`."""

import os
import sys

if __name__ == "__main__":
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        # As under the `traindbg` command, so that no file in the working directory stands in for one of our libraries.
        sys.path[0] = os.path.dirname(sys.executable)

    from traindbg.cli.main import main

    sys.exit(main())
