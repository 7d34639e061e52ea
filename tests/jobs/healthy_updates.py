"""Healthy jobs with unusual optimizers, schedules, precision or batches. The answers are model-labelled."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler

from .common import Net, adam, batches, cnn, digits, fit, follow, healthy, images, mlp, regression, update


@healthy
def uneven_accumulation():
    """Gradients add up over two to four batches, and are zeroed in place after each step."""
    model = mlp(64, 32, 10)
    optimizer, stream = adam(model), batches(digits(), 240, 8)
    for count in [2, 3, 4] * 26:
        for _ in range(count):
            x, y = next(stream)
            (F.cross_entropy(model(x), y) / count).backward()
        optimizer.step()
        model.zero_grad(set_to_none=False)
    return model


@healthy
def gradual_unfreezing():
    """Frozen layers join the optimizer one at a time, from the top."""
    model = mlp(64, 48, 32, 10).requires_grad_(False)
    optimizer = adam(model[4].requires_grad_())
    for step, (x, y) in enumerate(batches(digits(), 150)):
        if layer := {40: model[2], 80: model[0]}.get(step):
            optimizer.add_param_group({"params": layer.requires_grad_().parameters()})
        update(optimizer, F.cross_entropy(model(x), y))
    return model


@healthy
def long_warm_up():
    """The rate climbs quadratically from exactly 0 over most of the run."""
    model = mlp(64, 32, 10)
    optimizer = adam(model, lr=1e-2)
    schedule = lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 150) ** 2)
    return fit(model, batches(digits(), 200), optimizer, schedule=schedule)


@healthy
def decay_to_zero():
    """A cubic decay makes the last updates tiny, and the last two exactly 0."""
    model = mlp(64, 32, 10)
    optimizer = adam(model, lr=2e-2)
    schedule = lr_scheduler.PolynomialLR(optimizer, total_iters=148, power=3)
    return fit(model, batches(digits(), 150), optimizer, schedule=schedule)


@healthy
def cyclic_rate():
    """The rate touches 0 every 20 steps and comes back."""
    model = mlp(64, 32, 10)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
    schedule = lr_scheduler.CyclicLR(optimizer, 0.0, 0.2, step_size_up=10)
    return fit(model, batches(digits(), 140), optimizer, schedule=schedule)


@healthy
def full_batch_graph():
    """A graph network sees its one whole graph at every step."""
    x, y = (part[:200] for part in digits())
    edges = torch.zeros(200, 200).scatter(1, torch.cdist(x, x).topk(5, largest=False).indices, 0.2)
    model = Net(lambda m, x: edges @ m.out(F.relu(edges @ m.fc(x))), fc=nn.Linear(64, 32), out=nn.Linear(32, 10))
    return fit(model, [(x, y)] * 100, adam(model, lr=1e-2), lambda logits, y: F.cross_entropy(logits[:120], y[:120]))


@healthy
def overfit_tiny_dataset():
    """The loader's only two batches are memorised on purpose, so the logits grow as the loss nears 0."""
    x, y = digits()
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x[:16], y[:16]), batch_size=8)
    model = mlp(64, 64, 10)
    return fit(model, (batch for _ in range(120) for batch in loader), adam(model, lr=1e-2))


@healthy
def scaled_and_clipped():
    """Gradients are unscaled before clipping; the scale starts too high, so the first steps are skipped."""
    model = mlp(64, 32, 10)
    optimizer, scaler = adam(model), torch.amp.GradScaler("cpu", init_scale=2.0**22, growth_interval=30)
    for x, y in batches(digits()):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = F.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
    return model


@healthy
def bfloat16_weights():
    """The weights are stored in bfloat16, and the rate is large enough to move them."""
    x, y = digits()
    model = mlp(64, 32, 10).bfloat16()
    return fit(model, batches((x.bfloat16(), y)), adam(model, lr=1e-2))


@healthy
def hand_written_sgd():
    """No optimizer holds the parameters: the loop updates and clears them itself."""
    model = mlp(64, 32, 10)
    for x, y in batches(digits(), 120):
        F.cross_entropy(model(x), y).backward()
        with torch.no_grad():
            for p in model.parameters():
                p -= 0.3 * p.grad
                p.grad.zero_()
    return model


@healthy
def hand_updated_head():
    """An optimizer holds the body, and the loop updates the head through `.data`."""
    model = mlp(64, 32, 10)
    optimizer = adam(model[0])
    for x, y in batches(digits()):
        model.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        for p in model[2].parameters():
            p.data.add_(p.grad, alpha=-0.2)
    return model


@healthy
def frozen_batch_norm():
    """After a first stage, the batch norms are frozen and kept in eval while the rest is fine-tuned."""
    model = fit(cnn(), batches(images(), 30))
    for norm in (model[1], model[4]):
        norm.eval().requires_grad_(False)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    return fit(model, batches(images(), 70), optimizer)


@healthy
def averaged_copy():
    """A moving average of the model is in no optimizer, and is evaluated on the same held-out batch."""
    x, y = regression()
    model = mlp(8, 32, 1)
    average, optimizer = copy.deepcopy(model).eval(), adam(model)
    for step, (xb, yb) in enumerate(batches((x[64:], y[64:]), 120)):
        update(optimizer, F.mse_loss(model(xb), yb))
        follow(average, model)
        if step % 5 == 4:
            with torch.no_grad():
                F.mse_loss(average(x[:64]), y[:64])
    return [model, average]


@healthy
def sparse_factorisation():
    """Each step touches a few rows of two large sparse tables."""
    users, items = torch.randint(40, (2, 1024)) * 25
    ratings = (users / 100).sin() + (items / 100).cos()
    model = Net(
        lambda m, pairs: (m.users(pairs[:, 0]) * m.items(pairs[:, 1])).mean(1),
        users=nn.Embedding(1000, 8, sparse=True),
        items=nn.Embedding(1000, 8, sparse=True),
    )
    optimizer = torch.optim.SparseAdam(model.parameters(), lr=0.1)
    return fit(model, batches((torch.stack([users, items], 1), ratings), 150), optimizer, F.mse_loss)
