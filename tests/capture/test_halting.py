"""What a halt leaves behind, and what can't stop it."""

import subprocess
import sys

import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader
from watching import batches, fingerprint, log_first, mlp, train, watched

SCRIPT = """\
from safetensors.torch import load_file
import torch

class Net(torch.nn.Linear):
    def forward(self, x):
        floor = x.min()
        return super().forward(x.log())

net = Net(2, 1)
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
while True:
    try:
        net(torch.zeros(3, 2)).sum().backward()
        optimizer.step()
    except BaseException:
        pass
"""


def test_the_batch_and_the_last_clean_weights_are_saved(folder):
    def build():
        torch.manual_seed(1)
        return log_first(mlp(nn.BatchNorm1d(8)))

    data = torch.cat(list(batches(4, 3)))
    outcome = watched(lambda: train(build(), DataLoader(data, batch_size=6)), folder)
    saved = {name: load_file(outcome.run.path / file) for name, file in outcome.fault.saved.items()}
    assert torch.equal(saved["batch"]["batch"], data[18:])
    expected, restored = train(build(), data[:18].split(6)), build()
    restored.load_state_dict(saved["weights"])
    restored[1][1].num_batches_tracked -= 1
    assert fingerprint(restored.state_dict()) == fingerprint(expected.state_dict())


def test_pdb_stops_at_the_guilty_line_and_a_swallowed_halt_still_ends_the_job(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "traindbg", "run", "--pdb", "train.py"]
    typed = "p floor, op_outputs[0].min()\ncontinue\n"
    job = subprocess.run(command, input=typed, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert job.returncode == 3, job.stderr
    assert "train.py(7)forward()" in job.stdout
    assert "(tensor(0.), tensor(-inf))" in job.stdout
