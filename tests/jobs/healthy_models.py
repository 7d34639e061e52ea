"""Healthy jobs with unusual models or inputs. The answers are model-labelled."""

import torch
import torch.nn.functional as F
from torch import nn

from .common import (
    Net,
    adam,
    batches,
    cnn,
    digits,
    dropout_mlp,
    fit,
    healthy,
    images,
    mlp,
    regression,
    token_loss,
    tokens,
    update,
)


@healthy
def lora_parameters():
    """A frozen network gets a low-rank update whose second factor starts at zero."""
    model = Net(
        lambda m, x: m.head(F.gelu(m.base(x) + 4 * x @ m.lora_a.T @ m.lora_b.T)),
        base=nn.Linear(64, 48).requires_grad_(False),
        head=nn.Linear(48, 10).requires_grad_(False),
        lora_a=nn.Parameter(torch.randn(8, 64) / 8),
        lora_b=nn.Parameter(torch.zeros(48, 8)),
    )
    return fit(model, batches(digits()), adam(model, lr=1e-2))


@healthy
def rezero():
    """Each residual branch is gated by a scalar that starts at zero, so its first gradients are zero, then tiny."""
    blocks = [
        Net(lambda m, x: x + m.gate * m.branch(x), gate=nn.Parameter(torch.zeros(())), branch=mlp(32, 32, 32))
        for _ in range(4)
    ]
    return fit(nn.Sequential(nn.Linear(64, 32), *blocks, nn.Linear(32, 10)), batches(digits()))


@healthy
def zero_residual_convolution():
    """A residual branch ends in an all-zero convolution, whose units part at the first step."""
    block = Net(
        lambda m, x: x + m.last(F.relu(m.first(x))), first=nn.Conv2d(8, 8, 3, padding=1), last=nn.Conv2d(8, 8, 1)
    )
    nn.init.zeros_(block.last.weight)
    nn.init.zeros_(block.last.bias)
    return fit(nn.Sequential(nn.Conv2d(1, 8, 3), block, nn.Flatten(), nn.Linear(288, 10)), batches(images(), 80))


@healthy
def experts_by_task():
    """Tasks come in blocks, so each task's expert is idle for 30 steps at a time."""
    experts = nn.ModuleList(nn.Linear(32, 10) for _ in range(3))
    model = Net(lambda m, x, task: m.experts[task](F.relu(m.body(x))), body=nn.Linear(64, 32), experts=experts)
    optimizer = adam(model, lr=1e-2)
    for step, (x, y) in enumerate(batches(digits(), 135)):
        task = step // 15 % 3
        update(optimizer, F.cross_entropy(model(x, task), (y + task) % 10))
    return model


@healthy
def late_second_head():
    """A second task's head is first called half way through."""

    def forward(m, x, both):
        hidden = F.relu(m.body(x))
        return m.digit(hidden), m.parity(hidden) if both else None

    model = Net(forward, body=nn.Linear(64, 32), digit=nn.Linear(32, 10), parity=nn.Linear(32, 2))
    optimizer = adam(model)
    for step, (x, y) in enumerate(batches(digits(), 160)):
        digit, parity = model(x, step >= 80)
        update(optimizer, F.cross_entropy(digit, y) + (0 if parity is None else F.cross_entropy(parity, y % 2)))
    return model


@healthy
def monte_carlo_dropout():
    """The model is put in eval and its dropout alone switched back on, to sample predictions."""
    x, y = regression()
    model = fit(dropout_mlp(8, 1), batches((x, y)), loss=F.mse_loss).eval()
    model[2].train()
    with torch.no_grad():
        return [model, torch.stack([model(x[:32]) for _ in range(20)]).std(0)]


@healthy
def confident_sigmoid():
    """The output sigmoid saturates at the right answers as a separable problem converges."""
    x, y = digits()
    model = nn.Sequential(*mlp(64, 32, 1), nn.Sigmoid())
    return fit(model, batches((x[y < 2], y[y < 2, None].float()), 200), adam(model, lr=2e-2), nn.BCELoss())


@healthy
def lstm_language_model():
    """An LSTM with tied embeddings and a padding row that never gets a gradient."""
    model = Net(
        lambda m, x: m.head(m.lstm(m.embed(x))[0]),
        embed=nn.Embedding(21, 16, padding_idx=20),
        lstm=nn.LSTM(16, 16, num_layers=2, batch_first=True),
        head=nn.Linear(16, 21),
    )
    model.head.weight = model.embed.weight
    return fit(model, batches(tokens(), 80, 16), adam(model, lr=1e-2), token_loss)


@healthy
def attention_pooling():
    """A softmax over ten prototypes feeds the head, and the loss gets the head's logits."""
    model = nn.Sequential(nn.Linear(64, 10), nn.Softmax(dim=1), nn.Linear(10, 10))
    return fit(model, batches(digits(), 150), adam(model, lr=3e-2))


@healthy
def batch_norm_first():
    """Features in wildly different units go straight into a batch norm."""
    x, y = regression()
    raw = (x + 3) * torch.logspace(-1, 5, 8)
    return fit(nn.Sequential(nn.BatchNorm1d(8), *mlp(8, 32, 1)), batches((raw, y)), loss=F.mse_loss)


@healthy
def rescaled_in_forward():
    """The model takes pixels up to 255 and divides them itself."""
    x, y = images()
    return fit(Net(lambda m, x: m.body(x / 255), body=cnn(nn.Identity)), batches(((x * 255).round(), y), 80))


@healthy
def one_hot_and_counts():
    """The float inputs are mostly zeros: a one-hot category, a small count and a constant."""
    category, count = torch.randint(100, (1024,)), torch.randint(10, (1024, 1))
    x = torch.cat([F.one_hot(category), count, torch.ones(1024, 1)], 1).float()
    model = mlp(102, 32, 4)
    return fit(model, batches((x, category % 4), 150), adam(model, lr=1e-2))


@healthy
def float_identifiers():
    """One float column holds identifiers up to 5000, which the model looks up in an embedding."""
    x, y = regression()
    table = torch.cat([torch.randint(50, (1024, 1)) * 100.0, x], 1)
    model = Net(
        lambda m, x: m.body(torch.cat([m.embed(x[:, 0].long()), x[:, 1:]], 1)),
        embed=nn.Embedding(5000, 4),
        body=mlp(12, 32, 1),
    )
    return fit(model, batches((table, y)), loss=F.mse_loss)


@healthy
def deep_transformer():
    """Eight pre-norm layers start as copies of one another, with key biases that the softmax cancels."""
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True, norm_first=True)
    encoder = nn.TransformerEncoder(layer, 8, norm=nn.LayerNorm(16), enable_nested_tensor=False)
    model = nn.Sequential(nn.Embedding(20, 16), encoder, nn.Linear(16, 20))
    return fit(model, batches(tokens(length=4), 60, 8), loss=token_loss)
