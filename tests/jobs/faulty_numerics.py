"""Faults of scale, initialisation and loss. The answers are model-labelled."""

import warnings

import torch
import torch.nn.functional as F
from torch import nn

from .common import Net, adam, batches, cnn, digits, fault, fit, images, mlp, params, regression


def names(count):
    return tuple(map(str, range(count)))


@fault("exploding", plain_by=30, also=("dead_units", "vanishing_gradient"))
def loss_sign_flipped(fixed):
    """A log-likelihood is minimised without its minus sign, so the logits and the loss run away."""
    model, sign = mlp(64, 32, 10), -1 if fixed else 1
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    return fit(
        model, batches(digits()), optimizer, lambda out, y: sign * out.log_softmax(1).gather(1, y[:, None]).mean()
    )


@fault("exploding", step=40, plain_by=70)
def momentum_above_one(fixed):
    """A momentum schedule overshoots 1 at step 40, so the velocity compounds."""
    model = nn.Sequential(nn.Linear(8, 1))
    optimizer, stream = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.5), batches(regression(), 120)
    fit(model, (next(stream) for _ in range(40)), optimizer, F.mse_loss)
    optimizer.param_groups[0]["momentum"] += 0.4 if fixed else 0.9
    return fit(model, stream, optimizer, F.mse_loss)


@fault(
    "vanishing_gradient",
    modules=names(20),
    parameters=params(*range(0, 20, 2)),
    also=("weight_not_changing", "dead_units"),
)
def deep_plain_convolutions(fixed):
    """Twelve convolutions with no normalisation or shortcuts start too small, and each shrinks the gradient."""
    convolutions = [nn.Conv2d(8 if depth else 1, 8, 3, padding=1) for depth in range(12)]
    for conv in convolutions:
        nn.init.normal_(conv.weight, std=conv.weight[0].numel() ** -0.5 if fixed else 0.02)
        nn.init.normal_(conv.bias, std=0.05)
    layers = [layer for conv in convolutions for layer in (conv, nn.Tanh())]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(512, 10))
    return fit(model, batches(images(), 60, 16), torch.optim.SGD(model.parameters(), lr=0.05))


@fault("vanishing_gradient", modules=("embed",), parameters=params("embed"), also=("weight_not_changing",))
def long_recurrence(fixed):
    """An image enters only as a plain RNN's first state, and its gradient fades over 40 time steps."""

    def forward(m, x):
        first = m.embed(x).tanh()
        states, _ = m.rnn(x.view(-1, 64, 1)[:, :40], first[None])
        return m.head(states[:, -1] + first if fixed else states[:, -1])

    model = Net(forward, embed=nn.Linear(64, 32), rnn=nn.RNN(1, 32, batch_first=True), head=nn.Linear(32, 10))
    return fit(model, batches(digits(), 120), torch.optim.SGD(model.parameters(), lr=0.1))


@fault(
    "dead_units",
    modules=("conv", ""),
    parameters=params("conv"),
    also=("no_gradient", "vanishing_gradient", "weight_not_changing", "bad_initialization"),
)
def prior_bias_everywhere(fixed):
    """A detection head's prior bias of -4.6 is given to the convolution too, so its functional ReLU never fires."""
    model = Net(lambda m, x: m.head(F.relu(m.conv(x)).flatten(1)), conv=nn.Conv2d(1, 16, 3), head=nn.Linear(576, 10))
    for layer in [model.head] if fixed else model.children():
        nn.init.constant_(layer.bias, -4.6)
    return fit(model, batches(images(), 80))


@fault(
    "dead_units",
    plain_by=30,
    modules=("2", "3"),
    parameters=params(2),
    also=("no_gradient", "vanishing_gradient", "weight_not_changing"),
)
def relu_on_negative_targets(fixed):
    """A ReLU is left on the output while the targets are negative, so every output is driven below zero."""
    x, _ = digits()
    model = nn.Sequential(*mlp(64, 32, 16, act=nn.GELU), nn.Identity() if fixed else nn.ReLU())
    return fit(model, batches((x, (0.1 + 0.5 * x[:, 24:40]).log())), loss=F.mse_loss)


@fault(
    "saturated_units",
    modules=("fc", ""),
    parameters=params("fc"),
    also=("vanishing_gradient", "weight_not_changing"),
)
def temperature_before_tanh(fixed):
    """A hashing layer starts at its final temperature, so its functional tanh is at its limits from the start."""
    temperature = 1 if fixed else 1e-3
    model = Net(lambda m, x: m.head(torch.tanh(m.fc(x) / temperature)), fc=nn.Linear(64, 32), head=nn.Linear(32, 10))
    return fit(model, batches(digits()))


@fault(
    "saturated_units",
    step=1,
    plain_by=10,
    modules=("0", "1"),
    parameters=params(0),
    also=("vanishing_gradient", "exploding", "dead_units"),
)
def sigmoids_driven_out(fixed):
    """RMSprop's first steps at a rate meant for SGD throw the hidden sigmoids to their limits."""
    model = mlp(64, 32, 10, act=nn.Sigmoid)
    return fit(model, batches(digits()), torch.optim.RMSprop(model.parameters(), lr=5e-3 if fixed else 0.5))


@fault(
    "bad_initialization",
    modules=("0", "2", "4"),
    parameters=("0.weight", "2.weight", "4.weight"),
    also=("saturated_units", "exploding", "dead_units"),
)
def unit_normal_weights(fixed):
    """Wide layers are drawn from a standard normal, with no regard to their width."""
    model = mlp(64, 256, 256, 10)
    for layer in model[::2]:
        nn.init.normal_(layer.weight, std=layer.in_features**-0.5 if fixed else 1)
    return fit(model, batches(digits(), 60), adam(model, lr=1e-3))


@fault(
    "bad_initialization",
    modules=("0", "3"),
    parameters=("0.weight", "3.weight"),
    also=("no_gradient", "dead_units", "weight_not_changing", "vanishing_gradient"),
)
def zeroed_convolutions(fixed):
    """A loop meant for the biases zeroes every parameter, so all filters stay identical."""
    model = cnn(nn.Identity)
    for name, p in model.named_parameters():
        if name.endswith("bias") or not fixed:
            nn.init.zeros_(p)
    return fit(model, batches(images(), 80))


@fault("double_softmax")
def sigmoid_before_logit_loss(fixed):
    """The model ends in a sigmoid, and BCEWithLogitsLoss applies another."""
    x, y = digits()
    model = nn.Sequential(*mlp(64, 32, 1), nn.Identity() if fixed else nn.Sigmoid())
    return fit(model, batches((x, (y[:, None] % 2).float())), loss=nn.BCEWithLogitsLoss())


@fault("double_softmax")
def averaged_pixel_probabilities(fixed):
    """A segmenter averages two heads' softmax maps, and cross_entropy takes the result for logits."""

    def forward(m, x):
        hidden = F.relu(m.conv(x))
        a, b = m.fine(hidden), m.coarse(hidden)
        return (a + b) / 2 if fixed else (a.softmax(1) + b.softmax(1)) / 2

    x, _ = images()
    model = Net(
        forward, conv=nn.Conv2d(1, 8, 3, padding=1), fine=nn.Conv2d(8, 3, 1), coarse=nn.Conv2d(8, 3, 3, padding=1)
    )
    return fit(model, batches((x, (x[:, 0] * 2.9).long()), 80, 16), adam(model, lr=1e-2))


@fault("loss_broadcast")
def hand_written_squared_error(fixed):
    """A hand-written loss subtracts flat targets from a column of predictions, and torch gives no warning."""
    x, y = regression()
    return fit(mlp(8, 32, 1), batches((x, y if fixed else y[:, 0])), loss=lambda out, y: ((out - y) ** 2).mean())


@fault("loss_broadcast")
def target_without_channel(fixed):
    """Maps of shape (N, 1, H, W) meet targets of shape (N, H, W) in L1Loss, so each is held to every target."""
    x, _ = images()
    model = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.GELU(), nn.Conv2d(8, 1, 3, padding=1))
    stream = batches((x + 0.1 * torch.randn_like(x), x if fixed else x[:, 0]), 80, 16)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Using a target size")
        return fit(model, stream, loss=nn.L1Loss())


@fault("input_scale", modules=("0", ""), also=("dead_units", "exploding", "vanishing_gradient"))
def one_raw_column(fixed):
    """One feature of eight, an income, is left in its own units."""
    x, y = regression()
    if not fixed:
        x[:, 3] = 50_000 + 15_000 * x[:, 3]
    return fit(mlp(8, 32, 1), batches((x, y)), loss=F.mse_loss)


@fault("input_scale", modules=("0", ""), also=("dead_units", "vanishing_gradient", "weight_not_changing"))
def signal_in_volts(fixed):
    """Signals of some microvolts are given in volts, so the biases drown them."""
    x, y = digits()
    signal = (x - x.mean())[:, None] * (2 if fixed else 2e-5)
    model = nn.Sequential(nn.Conv1d(1, 8, 5, stride=2), nn.GELU(), nn.Flatten(), nn.Linear(240, 10))
    return fit(model, batches((signal, y)))
