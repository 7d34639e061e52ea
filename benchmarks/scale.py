"""Ten times the usual size: memory must stay flat, and time grow linearly. Exits 1 if either does not.

Each case runs in a process of its own. The million steps take about ten minutes, so they are left out unless named.
"""

from __future__ import annotations

import argparse
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor, nn
from workloads import peak_mib

import traindbg

MOST_TIMES_AS_SLOW = 1.5  # For each unit of work, at full size beside a tenth of it.
MOST_GROWTH_MIB = 64
STEPS = 12


class Cost(NamedTuple):
    cpu_seconds: float
    peak_mib: float


class Recurrent(nn.Module):
    def __init__(self, times: int) -> None:
        super().__init__()
        self.cell, self.times = nn.Linear(4, 4), times

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.stack([self.cell(inputs) for _ in range(self.times)]).mean(0)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.linear, self.activation = nn.LayerNorm(4), nn.Linear(4, 4), nn.Tanh()

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs + 0.01 * self.activation(self.linear(self.norm(inputs)))


def train(model: nn.Module, steps: int) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        (model(torch.randn(2, 4)) - torch.randn(2, 4)).square().mean().backward()
        optimizer.step()


def evaluate(batches: int) -> None:
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    train(model, 2)
    total = torch.zeros(())
    with torch.no_grad():
        for _ in range(batches):
            total = total + model(torch.randn(2, 4)).square().mean()


CASES: dict[str, tuple[int, Callable[[int, int], None]]] = {
    "modules": (5_000, lambda size, steps: train(nn.Sequential(*(Block() for _ in range(size // 4))), steps)),
    "calls": (10_000, lambda size, steps: train(Recurrent(size), steps)),
    "batches": (100_000, lambda size, _: evaluate(size)),
    "steps": (1_000_000, lambda size, _: train(nn.Linear(4, 4), size)),
}


def carry_out(case: str, size: int, steps: int, is_watched: bool) -> Cost:
    torch.set_num_threads(1)
    job = CASES[case][1]
    with tempfile.TemporaryDirectory() as folder:
        with traindbg.watch(f"{folder}/imports"):
            job(8, 2)
        began = time.process_time()
        if is_watched:
            with traindbg.watch(f"{folder}/run"):
                job(size, steps)
        else:
            job(size, steps)
        seconds = time.process_time() - began
    return Cost(seconds, peak_mib())


def cost_of(case: str, size: int, steps: int = STEPS, *, is_watched: bool = True) -> Cost:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(carry_out, case, size, steps, is_watched).result()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=[case for case in CASES if case != "steps"])
    missed = False
    for case in parser.parse_args().cases:
        size = CASES[case][0]
        tenth, whole = (cost_of(case, each) for each in (size // 10, size))
        slowdown, growth = whole.cpu_seconds / tenth.cpu_seconds / 10, whole.peak_mib - tenth.peak_mib
        if case in ("modules", "calls"):  # A larger step takes more memory, but more such steps must not.
            growth = cost_of(case, size, 3 * STEPS).peak_mib - whole.peak_mib
            added = whole.peak_mib - cost_of(case, size, is_watched=False).peak_mib
            print(f"{size:,} {case} take {added:.0f} MiB beyond the job's own and the libraries")
        is_met = slowdown <= MOST_TIMES_AS_SLOW and growth <= MOST_GROWTH_MIB
        missed |= not is_met
        print(
            "met: " if is_met else "MISSED:",
            f"{size:,} {case} beside a tenth: {slowdown:.2f} times as slow for each (at most {MOST_TIMES_AS_SLOW}),",
            f"{growth:+.0f} MiB (at most {MOST_GROWTH_MIB}); {whole.cpu_seconds:.1f} s in all",
            flush=True,
        )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
