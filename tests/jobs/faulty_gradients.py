"""Faults in how gradients reach the weights. The answers are model-labelled."""

import copy
import warnings

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from .common import Net, adam, batches, cnn, digits, fault, fit, images, mlp, params, token_loss, tokens


@fault(
    "no_gradient", modules=("encode",), parameters=params("encode"), also=("weight_not_changing", "vanishing_gradient")
)
def rounding_without_straight_through(fixed):
    """Rounding a code has a zero derivative, so the encoder's gradients are all exactly zero."""

    def forward(m, x):
        code = 4 * m.encode(x)
        return m.head(code + (code.round() - code).detach() if fixed else code.round())

    return fit(Net(forward, encode=nn.Linear(64, 16), head=nn.Linear(16, 10)), batches(digits()))


@fault("no_gradient", modules=("conv",), parameters=params("conv"), also=("weight_not_changing",))
def reentrant_checkpoint(fixed):
    """A reentrant checkpoint whose input needs no gradient cuts off the convolution inside it."""

    def forward(m, x):
        hidden = checkpoint(m.conv, x, use_reentrant=not fixed)
        return m.head(F.gelu(hidden).flatten(1))

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "None of the inputs have requires_grad")
        return fit(Net(forward, conv=nn.Conv2d(1, 8, 3), head=nn.Linear(288, 10)), batches(images(), 80))


@fault(
    "not_in_optimizer",
    step=40,
    plain_by=40,
    modules=("0",),
    parameters=params(0),
    also=("gradients_not_cleared", "weight_not_changing"),
)
def unfrozen_but_not_added(fixed):
    """The optimizer was built from the trainable parameters, and never hears of the layer unfrozen at step 40."""
    model = cnn(nn.Identity)
    model[0].requires_grad_(False)
    optimizer = torch.optim.Adam([p for p in model.parameters() if fixed or p.requires_grad], lr=3e-3)
    fit(model, batches(images(), 40), optimizer)
    return fit(model.requires_grad_(), batches(images(), 80), optimizer)


@fault(
    "not_in_optimizer",
    modules=("1",),
    parameters=params(1),
    also=("gradients_not_cleared", "weight_not_changing"),
)
def decay_groups_miss_the_norm(fixed):
    """The weight-decay groups are gathered from linear layers only, which leaves the layer norm out."""
    model = nn.Sequential(nn.Linear(64, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 10))
    linear = [m for m in model if isinstance(m, nn.Linear)]
    plain = [m.bias for m in linear] + (list(model[1].parameters()) if fixed else [])
    optimizer = torch.optim.AdamW([{"params": [m.weight for m in linear]}, {"params": plain, "weight_decay": 0}], 3e-3)
    for x, y in batches(digits()):
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        model.zero_grad()
    return model


@fault("weight_not_changing", modules=("0",), parameters=params(0))
def rate_below_rounding(fixed):
    """A layer-wise decay is applied as 0.1 for 0.9, so the first layer's updates round away in float32."""
    model = mlp(64, 32, 10)
    groups = [
        {"params": model[0].parameters(), "lr": 0.2 * (0.9 if fixed else 0.1) ** 12},
        {"params": model[2].parameters()},
    ]
    return fit(model, batches(digits()), torch.optim.SGD(groups, lr=0.2, momentum=0.5))


@fault("weight_not_changing", modules=("0", "2", ""), parameters=params(0, 2))
def restored_after_every_step(fixed):
    """A perturbation in the style of SAM is undone after the optimizer's step, which undoes the step too."""
    model = mlp(64, 32, 10)
    optimizer = adam(model)
    for x, y in batches(digits()):
        saved = copy.deepcopy(model.state_dict())
        for p in model.parameters():
            p.data.add_(torch.randn_like(p), alpha=1e-3)
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        if fixed:
            model.load_state_dict(saved)
        optimizer.step()
        if not fixed:
            model.load_state_dict(saved)
    return model


@fault("gradients_not_cleared", step=1, plain_by=1, also=("exploding", "dead_units"))
def cleared_once_an_epoch(fixed):
    """zero_grad sits in the epoch loop, not the batch loop."""
    model = cnn()
    optimizer = adam(model)
    for _ in range(4):
        optimizer.zero_grad()
        for x, y in batches(images(), 20):
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            if fixed:
                optimizer.zero_grad()
    return model


@fault(
    "gradients_not_cleared", step=1, plain_by=1, modules=("2",), parameters=params(2), also=("exploding", "dead_units")
)
def second_optimizer_never_cleared(fixed):
    """Of two optimizers, the first is cleared twice and the head's never."""
    model = mlp(64, 32, 10)
    body, head = adam(model[0]), adam(model[2])
    for x, y in batches(digits()):
        body.zero_grad()
        (head if fixed else body).zero_grad()
        F.cross_entropy(model(x), y).backward()
        body.step()
        head.step()
    return model


@fault("clip_before_unscale", also=("vanishing_gradient", "weight_not_changing"))
def values_clipped_while_scaled(fixed):
    """clip_grad_value_ runs just before unscale_, not just after."""
    model = mlp(64, 32, 10)
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.3), torch.amp.GradScaler("cpu")
    for x, y in batches(digits()):
        optimizer.zero_grad()
        scaler.scale(F.cross_entropy(model(x), y)).backward()
        if fixed:
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_value_(model.parameters(), 0.5)
        if not fixed:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    return model


@fault("clip_before_unscale", also=("vanishing_gradient", "weight_not_changing"))
def one_of_two_unscaled(fixed):
    """Only the head's optimizer is unscaled before the whole model's norm is clipped."""
    model, scaler = cnn(nn.Identity), torch.amp.GradScaler("cpu")
    optimizers = [torch.optim.SGD(part.parameters(), lr=0.1, momentum=0.9) for part in (model[7:], model[:7])]
    for x, y in batches(images(), 80):
        model.zero_grad()
        scaler.scale(F.cross_entropy(model(x), y)).backward()
        for optimizer in optimizers if fixed else optimizers[:1]:
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
    return model


@fault("no_gradient", modules=("pooler",), parameters=params("pooler"))
def unused_pooler(fixed):
    """A trainable pooler is computed and returned, and never enters the loss."""

    def forward(m, x):
        hidden = F.gelu(m.mix(m.embed(x)))
        return m.head(hidden), m.pooler(hidden[:, 0]).tanh()

    model = Net(
        forward, embed=nn.Embedding(20, 16), mix=nn.Linear(16, 16), head=nn.Linear(16, 20), pooler=nn.Linear(16, 16)
    )
    model.pooler.requires_grad_(not fixed)
    return fit(model, batches(tokens()), loss=lambda outputs, y: token_loss(outputs[0], y))
