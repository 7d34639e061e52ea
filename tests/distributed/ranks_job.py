"""A DDP job for the tests of launchers: `ranks_job.py HOW [TWIST]`."""

import os
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Net(nn.Linear):
    floor = 1.0

    def forward(self, x):
        return torch.log((super().forward(x).square() + 1) * self.floor)


def train(rank, twist, rendezvous=None):
    torch.manual_seed(0)
    net = Net(4, 3)
    net(torch.ones(1, 4))  # Rows from before the rank is known.
    if rendezvous is not None:
        rank = 1 - rank  # Only the process group tells.
        dist.init_process_group("gloo", rendezvous, rank=rank, world_size=2)
    else:
        # gloo would find an earlier attempt's addresses in torchrun's store.
        store, _, size = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    model = nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0, enabled=twist == "collapse")
    torch.manual_seed(1 + rank)
    data = TensorDataset(torch.randn(160, 4), torch.randint(3, (160,)))
    workers = {"num_workers": 1, "multiprocessing_context": "fork"} if twist == "workers" else {}
    for step, (x, y) in enumerate(DataLoader(data, 8, **workers)):
        if step == 4 and twist == "restart" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            dist.barrier()
            if rank == 1:
                raise RuntimeError("a passing failure")
            time.sleep(600)
        if step == 4 and rank == 1 and twist in ("nan", "collapse"):
            net.floor = 0.0
        optimizer.zero_grad()
        scaler.scale(nn.functional.cross_entropy(model(x), y)).backward()
        scaler.step(optimizer)
        scaler.update()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    how, twist = [*sys.argv[1:], None][:2]
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    if how == "launched":
        train(int(os.environ["RANK"]), twist)
    else:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.start_processes(train, (twist, f"file://{folder}/store"), 2, start_method=how)
