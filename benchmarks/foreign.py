"""Times `traindbg report` on MindSpore dumps that have no index yet, and exits 1 past a target.

Each time is the whole command's, Python's start included, with an empty cache folder, so no compiled kernel either.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

ARCHIVE = Path(__file__).parents[2] / "shared/data/mindspore.tar.gz"
OPS, FEW_FILES, MANY_FILES = 1000, 20_000, 100_000
TRIES = 3
MOST_SECONDS, MOST_MIB = 1.5, 1024
MOST_GROWTH = 1.25  # Of the CPU time for each file, from the small dump to the large one.


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    mib: float
    report: Any


def cold_report(dump: Path) -> Cost:
    with tempfile.TemporaryDirectory(prefix="traindbg-cache-") as cache:
        start = perf_counter()
        command = [sys.executable, "-m", "traindbg", "report", str(dump), "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"XDG_CACHE_HOME": cache}) as process:
            assert process.stdout is not None
            printed = process.stdout.read()
            usage = os.wait4(process.pid, 0)[2]
        mib = usage.ru_maxrss / (1 << (20 if sys.platform == "darwin" else 10))
        return Cost(perf_counter() - start, usage.ru_utime + usage.ru_stime, mib, json.loads(printed))


def add_iterations(dump: Path, iterations: range) -> None:
    """Each op has an input and an output. They are links to one file, which is far quicker than writing each."""
    for iteration in iterations:
        folder = dump / f"rank_0/Net/0/{iteration}"
        folder.mkdir(parents=True)
        tensor = dump.with_name(f"tensor{iteration}.npy")
        np.save(tensor, np.random.default_rng(iteration).normal(size=(8, 16)).astype(np.float32))
        for number in range(2 * OPS):
            op, side = f"Default_network-Net_{number // 20}-Block_Mul-op{number // 2}", ("input", "output")[number % 2]
            name = f"Mul.{op}.0.0.{10**15 + iteration * 10**6 + number}.{side}.0.DefaultFormat.Float32.npy"
            os.link(tensor, folder / name)


def real_dump(scratch: Path) -> bool:
    if not ARCHIVE.exists():
        print(f"report on a real dump: skipped, as there is no {ARCHIVE}")
        return False
    with tarfile.open(ARCHIVE) as tar:
        tar.extractall(scratch, filter="data")
    best = min((cold_report(scratch / "mindspore/dump_nan") for _ in range(TRIES)), key=lambda cost: cost.seconds)
    print(f"report on dump_nan, cold: {best.seconds:.2f} s (target {MOST_SECONDS} s), {best.cpu_seconds:.2f} s of CPU")
    return best.seconds > MOST_SECONDS or [finding["op"] for finding in best.report["findings"]] != ["log"]


def large_dump(dump: Path) -> bool:
    missed, done, costs = False, 0, []
    for files in (2 * OPS, FEW_FILES, MANY_FILES):
        add_iterations(dump, range(done, done := files // (2 * OPS)))
        costs.append(cost := cold_report(dump))
        print(f"report on {files:,} files, cold: {cost.seconds:.1f} s, {cost.mib:.0f} MiB (target {MOST_MIB} MiB)")
        missed |= cost.mib > MOST_MIB or cost.report["run"]["steps"] != done or bool(cost.report["gaps"])
    start, few, many = (cost.cpu_seconds for cost in costs)
    each = (few - start) / (FEW_FILES - 2 * OPS), (many - start) / (MANY_FILES - 2 * OPS)
    growth = each[1] / each[0]
    print(f"each further file: {each[0] * 1e6:.0f}, then {each[1] * 1e6:.0f} us: {growth:.2f}x (target {MOST_GROWTH}x)")
    return missed or growth > MOST_GROWTH


def main() -> int:
    with tempfile.TemporaryDirectory(prefix="traindbg-bench-") as scratch:
        return int(real_dump(Path(scratch)) | large_dump(Path(scratch, "large")))


if __name__ == "__main__":
    sys.exit(main())
