"""Each diagnosis, with the parameters that tune it. Importing this loads no NumPy."""

from __future__ import annotations

from typing import NamedTuple


class Description(NamedTuple):
    summary: str
    parameters: dict[str, float]


DIAGNOSES = {
    "exploding": Description("The loss or the gradients grow by orders of magnitude.", {"factor": 100, "steps": 5}),
    "vanishing_gradient": Description(
        "Early layers' gradients are orders of magnitude below later ones'.", {"ratio_lt": 1e-4, "steps": 20}
    ),
    "dead_units": Description("Nearly all of a layer's units never fire.", {"share_ge": 0.9, "steps": 20}),
    "saturated_units": Description("Nearly all of a layer's units sit at a limit.", {"share_ge": 0.9, "steps": 20}),
    "no_gradient": Description("A trainable parameter takes part, and never gets a gradient.", {"steps": 20}),
    "not_in_optimizer": Description("A parameter gets gradients, and nothing updates it.", {"steps": 20}),
    "weight_not_changing": Description("A parameter has gradients and is stepped, but does not move.", {"steps": 32}),
    "gradients_not_cleared": Description("A gradient that was applied is applied again.", {"steps": 3}),
    "bad_initialization": Description(
        "A layer's units start identical and stay so, or its weights are far too large.", {"gain_gt": 4, "steps": 16}
    ),
    "double_softmax": Description("Probabilities enter a loss that expects logits.", {"steps": 3}),
    "loss_broadcast": Description("Prediction and target are broadcast against each other.", {"steps": 3}),
    "wrong_mode": Description("Dropout or batch norm is in the wrong one of train and eval mode.", {"steps": 10}),
    "lr_zero": Description("The learning rate stays at zero while training goes on.", {"steps": 20}),
    "clip_before_unscale": Description("Gradients are clipped while they carry the loss scale.", {"steps": 3}),
    "input_scale": Description(
        "Float inputs are far from unit scale, and nothing normalises them.", {"rms_gt": 30, "steps": 8}
    ),
    "repeated_batches": Description("The same batches come again and again, though there is more data.", {"steps": 20}),
    "loss_spike": Description("The loss jumps far above its recent range (info).", {"factor": 10}),
    "plateau": Description("The loss has stopped falling (info).", {"steps": 500}),
    "overfitting": Description("The evaluation loss rises while the training loss falls (info).", {"rise": 0.2}),
}
