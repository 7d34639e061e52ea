"""Faults of mode, schedule and data order in the training loop. The answers are model-labelled."""

import copy

import torch
import torch.nn.functional as F
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, TensorDataset

from .common import adam, batches, cnn, digits, dropout_mlp, fault, fit, images, mlp


@fault("wrong_mode", step=30, plain_by=30, modules=("1", "4", ""))
def validated_in_train_mode(fixed):
    """Validation runs under no_grad without eval, so the batch norms learn from held-out data."""
    x, y = images()
    model, held_out = cnn(), DataLoader(TensorDataset(x[:256], y[:256]), batch_size=64)
    optimizer = adam(model)
    for _ in range(3):
        fit(model.train(), batches((x[256:], y[256:]), 30), optimizer)
        if fixed:
            model.eval()
        with torch.no_grad():
            sum(F.cross_entropy(model(xb), yb).item() for xb, yb in held_out)
    return model


@fault("wrong_mode", modules=("2", ""))
def loaded_in_eval_mode(fixed):
    """A loader hands the model over in eval, and it is trained with its dropout off from the start."""
    model = dropout_mlp().eval()
    return fit(model.train() if fixed else model, batches(digits()))


@fault("lr_zero", also=("weight_not_changing",))
def warm_up_never_stepped(fixed):
    """A warm-up schedule sets the rate to 0 when it is built, and is never stepped."""
    model = mlp(64, 32, 10)
    optimizer = adam(model)
    schedule = lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 10))
    return fit(model, batches(digits(), 150), optimizer, schedule=schedule if fixed else None)


@fault("lr_zero", step=40, plain_by=40, also=("weight_not_changing",))
def resumed_with_a_spent_rate(fixed):
    """A second stage loads the first one's optimizer state, and with it the rate that had decayed to 0."""
    model = mlp(64, 32, 10)
    first = adam(model)
    fit(model, batches(digits(), 40), first, schedule=lr_scheduler.PolynomialLR(first, total_iters=40))
    second = adam(model)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    if fixed:
        second.param_groups[0]["lr"] = 3e-3
    return fit(model, batches(digits(), 120), second)


@fault("repeated_batches", step=1, plain_by=1)
def sampler_reseeded_every_step(fixed):
    """The function that draws a batch seeds its generator anew on each call."""
    dataset, generator = TensorDataset(*digits()), torch.Generator().manual_seed(0)
    loader = DataLoader(dataset, batch_size=32, shuffle=True, generator=generator)

    def draw():
        if not fixed:
            generator.manual_seed(0)
        return next(iter(loader))

    return fit(mlp(64, 32, 10), (draw() for _ in range(120)))


@fault("repeated_batches", step=3, plain_by=6)
def index_wraps_too_early(fixed):
    """A dataset wraps its index at a limit left over from debugging, so 56 batches an epoch are the same three."""
    x, y = digits()

    class Digits(Dataset):
        def __len__(self):
            return len(x)

        def __getitem__(self, index):
            index %= len(x) if fixed else 96
            return x[index], y[index]

    loader = DataLoader(Digits(), batch_size=32, drop_last=True)
    return fit(mlp(64, 32, 10), (batch for _ in range(2) for batch in loader))
