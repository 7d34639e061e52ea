"""What piles up is named with its line, and what is bounded or meant is not."""

import random
import re
import sys
import weakref
from collections import defaultdict, deque
from types import SimpleNamespace

import pytest
import torch
from health.failing import failed, is_guilty, said
from torch import nn
from torch.utils.data import DataLoader, Dataset
from watching import batches, mlp, train, unchanged, watched

from traindbg.runtime.frames import variable_name, variables_of
from traindbg.runtime.health import memory
from traindbg.runtime.health.host import PAGE_BYTES, Counters, HostMemory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")
STEPS, ROWS = 80, 1 << 16  # An output takes 512 KiB.


@pytest.fixture
def rising(monkeypatch):
    """Memory rises in every step, whatever earlier tests have left in the heap. Only the variables can tell why."""
    readings = iter(range(1 << 30, 1 << 40, 1 << 20))
    monkeypatch.setattr(Counters, "second", lambda _: next(readings) // PAGE_BYTES)
    monkeypatch.setattr(memory, "FRESH_SECONDS", -1)
    monkeypatch.setattr(memory.MemoryWatch, "_note_shortage", lambda _: None)


def loop(after_step, next_batch=lambda step: torch.rand(ROWS, 1)):
    model = nn.Sequential(nn.Linear(1, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(STEPS):
        output = model(next_batch(step))
        loss = (output - step % 3).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        after_step(step, output, loss)
    return model


def a_list_for_each_layer():
    by_layer = {name: [] for name in "abcd"}

    def keep(step, output, loss):
        for name in by_layer:
            by_layer[name].append(output.detach()[: ROWS // 4].clone())  # guilty

    return loop(keep)


def a_list():
    outputs = []
    return loop(lambda step, output, loss: outputs.append(output.detach()))  # guilty


def large_tensors_with_graphs():
    outputs = []
    return loop(lambda step, output, loss: outputs.append(output.repeat(2, 1)))  # guilty


def arrays_in_a_dictionary():
    history = defaultdict(list)

    def keep(step, output, loss):
        history["loss"].append(loss.item())
        history["outputs"].append(output.detach().numpy())  # guilty

    return loop(keep)


class Meter:
    __slots__ = ("total",)

    def __init__(self):
        self.total = 0.0

    def update(self, step, output, loss):
        self.total = self.total + loss if step % 60 else 0.0  # guilty


def a_logger_of_the_jobs_own():
    logger = type("Logger", (), {"__module__": "logging_utils"})()
    logger.outputs = []
    return loop(lambda step, output, loss: logger.outputs.append(output.detach()))  # guilty


def a_growing_tensor():
    state = SimpleNamespace(seen=torch.empty(0, 2))

    def keep(step, output, loss):
        state.seen = torch.cat([state.seen, output.detach()])  # guilty

    return loop(keep)


@pytest.mark.parametrize(
    ("job", "says"),
    [
        (a_list, "outputs` keeps"),
        (a_list_for_each_layer, "']` keeps"),
        (arrays_in_a_dictionary, "history['outputs']` keeps"),
        (lambda: loop(Meter().update), "total` keeps the autograd graphs"),
        (a_logger_of_the_jobs_own, "logger.outputs` keeps"),
        (a_growing_tensor, "state.seen` keeps"),
        (large_tensors_with_graphs, "MiB of finished steps, and their graphs"),
    ],
)
def test_what_piles_up_is_named(folder, rising, job, says):
    (finding,) = unchanged(job, folder).alarms
    assert (finding.kind, is_guilty(finding)) == ("memory_growth", True)
    assert says in finding.message and "run out near step" in said(finding)


def a_bounded_queue():
    queue = deque(maxlen=10_000)
    loop(lambda step, output, loss: queue.append(output.detach()))


def a_replay_buffer_that_is_still_filling():
    replay = []

    def next_batch(step):
        replay.append((torch.rand(2 * ROWS, 1), step))
        return torch.cat([x[:64] for x, _ in random.Random(step).choices(replay, k=4)])

    loop(lambda *_: None, next_batch)


def collected_for_each_epoch():
    outputs = []
    loop(lambda step, output, loss: outputs.clear() if step == 72 else outputs.append(output.detach()))


def a_cache_that_fills():
    cache = {}
    loop(lambda step, output, loss: cache.setdefault(step % 55, output.detach()))


def a_dataset_that_caches():
    class Cached(Dataset):
        def __init__(self):
            self.cache = {}

        def __len__(self):
            return STEPS

        def __getitem__(self, index):
            return self.cache.setdefault(index, torch.rand(2 * ROWS, 1))[:8]

    loader = iter(DataLoader(Cached()))
    loop(lambda *_: None, lambda step: next(loader))


def losses_beside_a_large_tensor():
    state = {"table": torch.empty(1 << 23), "losses": []}
    loop(lambda step, output, loss: state["losses"].append(loss.detach()))


def inputs_that_grow():
    latest = {}

    def next_batch(step):
        latest["scan"] = torch.empty(2 * ROWS * (step + 1), 1)
        return torch.rand(8, 1)

    loop(lambda *_: None, next_batch)


@pytest.mark.parametrize(
    "job",
    [
        a_bounded_queue,
        a_replay_buffer_that_is_still_filling,
        collected_for_each_epoch,
        a_cache_that_fills,
        a_dataset_that_caches,
        losses_beside_a_large_tensor,
        inputs_that_grow,
    ],
)
def test_what_is_bounded_or_meant_is_no_finding(folder, rising, job):
    assert [each.message for each in watched(job, folder).run.findings if each.kind == "memory_growth"] == []


def test_a_failed_allocation_tells_that_memory_had_been_growing(folder, rising):
    def job():
        outputs = []

        def keep(step, output, loss):
            outputs.append(output.detach())
            torch.empty(1 << 58 if step == 75 else 1)

        loop(keep)

    assert re.search(r"had been growing since step [01]: `outputs` keeps", said(failed(job, folder, "out_of_memory")))


def test_each_step_has_the_hosts_and_the_devices_memory(folder, monkeypatch):
    stats = {"allocated_bytes": {"all": {"current": 5, "peak": 7}}, "reserved_bytes": {"all": {"current": 9}}}
    monkeypatch.setattr(torch.cpu, "memory_stats_as_nested_dict", lambda _: stats, raising=False)
    monkeypatch.setattr(torch.cpu, "get_rng_state", lambda _: None, raising=False)

    def job():
        from traindbg.launch.job import Job

        Job.current._watched.tape.devices.add(torch.device("cpu", 0))
        train(mlp(), batches(3))

    outcome = watched(job, folder)
    assert outcome.steps_of("memory/host", "scalars") == [0, 1, 2]
    assert outcome.rows("memory/host", "scalars")[0]["value"] > 50 << 20
    values = [outcome.rows(f"memory/cpu:0{part}", "scalars")[2]["value"] for part in ("", "/peak", "/reserved")]
    assert values == [5, 7, 9]


@pytest.mark.parametrize(
    ("line", "folder_name", "limit", "use"),
    [
        ("0::/job/step", "", "memory.max", "memory.current"),
        ("4:memory:/job/step", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes"),
    ],
)
def test_the_tightest_limit_counts(tmp_path, line, folder_name, limit, use):
    files = {
        "proc/self/cgroup": f"9:cpu:/\n{line}\n",
        "proc/meminfo": "MemTotal: 900 kB\nMemAvailable: 800 kB\nSwapTotal: 0 kB\nSwapFree: 0 kB\n",
        f"sys/fs/cgroup/{folder_name}/job/step/{limit}": "max\n",
        f"sys/fs/cgroup/{folder_name}/job/{limit}": "5000\n",
        f"sys/fs/cgroup/{folder_name}/job/{use}": "4000\n",
        f"sys/fs/cgroup/{folder_name}/job/memory.stat": "inactive_file 300\nactive_file 200\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert HostMemory(tmp_path).room() == (1500, 5000)


def test_reading_a_frames_variables_keeps_none_alive():
    tensor = torch.ones(1)
    reference = weakref.ref(tensor)
    assert "tensor" in variables_of(sys._getframe())
    assert variable_name(tensor, sys._getframe()) == "tensor"
    del tensor
    assert reference() is None
