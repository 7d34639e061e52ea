"""The peak memory that traindbg adds to a language model with a large vocabulary. Exits 1 over the target."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from pathlib import Path

MOST_ADDED_MIB = 200
JOB = [str(Path(__file__).with_name("workloads.py")), "large_vocabulary"]


def peak_mib(*launcher: str) -> float:
    return float(subprocess.run([sys.executable, *launcher, *JOB], capture_output=True, check=True).stdout)


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        plain, watched = peak_mib(), peak_mib("-m", "traindbg", "run", "--out", folder)
    added = watched - plain
    print(f"50,257 words, 8 micro-batches: {plain:.0f} MiB plain, {watched:.0f} MiB watched")
    print("met: " if added <= MOST_ADDED_MIB else "MISSED:", f"{added:+.0f} MiB, at most {MOST_ADDED_MIB}")
    return int(added > MOST_ADDED_MIB)


if __name__ == "__main__":
    sys.exit(main())
