"""The jobs that the benchmarks measure. Each is an ordinary script, which knows nothing of traindbg.

A timed job waits for a line on stdin before each step, and answers with its CPU seconds and the step's wall seconds.
"""

from __future__ import annotations

import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

MICRO_BATCHES = 8


def language_model(vocabulary: int, width: int, layers: int) -> nn.Module:
    blocks = [nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, "gelu", batch_first=True) for _ in range(layers)]
    return nn.Sequential(nn.Embedding(vocabulary, width), *blocks, nn.LayerNorm(width), nn.Linear(width, vocabulary))


def loss_of(model: Callable[[Tensor], Tensor], vocabulary: int, shape: tuple[int, int]) -> Tensor:
    tokens, targets = torch.randint(vocabulary, (2, *shape))
    return F.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1 << (20 if sys.platform == "darwin" else 10))


class Turns:
    def __init__(self) -> None:
        self._began: float | None = None

    def next(self) -> bool:
        """Reports the step that has ended, and says whether another is wanted."""
        if self._began is not None:
            print(time.process_time(), time.perf_counter() - self._began, flush=True)
        is_wanted = bool(sys.stdin.readline())
        self._began = time.perf_counter()
        return is_wanted


def train_in_turns(wrap: Callable[[nn.Module], Callable[[Tensor], Tensor]], next_turn: Callable[[], bool]) -> None:
    model = language_model(1024, 256, 4)
    optimizer, wrapped = torch.optim.AdamW(model.parameters(), lr=1e-4), wrap(model)
    while next_turn():
        optimizer.zero_grad()
        loss_of(wrapped, 1024, (8, 128)).backward()
        optimizer.step()


def compiled() -> None:
    train_in_turns(lambda model: torch.compile(model, fullgraph=True), Turns().next)


def ddp() -> None:
    torch.distributed.init_process_group("gloo")
    turns = Turns()

    def next_turn() -> bool:
        is_wanted = torch.tensor(os.environ["RANK"] == "0" and turns.next(), dtype=torch.int32)
        torch.distributed.broadcast(is_wanted, 0)
        return bool(is_wanted)

    torch.manual_seed(torch.distributed.get_rank())
    train_in_turns(nn.parallel.DistributedDataParallel, next_turn)
    torch.distributed.destroy_process_group()


def trainer() -> None:
    import transformers

    turns = Turns()

    class TakeTurns(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = not turns.next()

    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    data = [{"input_ids": row, "labels": row} for row in torch.randint(50_257, (2048, 128))]
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder, use_cpu=True, per_device_train_batch_size=2, save_strategy="no", logging_strategy="no", report_to=[]
        )
        job = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[TakeTurns])
        job.remove_callback(transformers.ProgressCallback)
        job.train()


def large_vocabulary() -> None:
    """Prints its peak memory in MiB. The logits of one micro-batch are 196 MiB."""
    model = language_model(50_257, 128, 2)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for _ in range(2):
        for _ in range(MICRO_BATCHES):
            (loss_of(model, 50_257, (8, 128)) / MICRO_BATCHES).backward()
        optimizer.step()
        optimizer.zero_grad()
    print(peak_mib())


if __name__ == "__main__":
    torch.manual_seed(0)
    {job.__name__: job for job in (compiled, ddp, trainer, large_vocabulary)}[sys.argv[1]]()
