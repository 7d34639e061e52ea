"""Healthy fine-tuning of pretrained models from the Hugging Face hub. The answers are model-labelled."""

import torch
import torch.nn.functional as F

from .common import batches, images, pretrained, update


@pretrained
def distilgpt2():
    """All but the tied token table is tuned on short sentences; some activations are huge by nature."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name).train()
    ids = torch.tensor(tokenizer([f"The number after {n} is {n + 1}." for n in range(10, 90)])["input_ids"])
    model.get_input_embeddings().requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    for (x,) in batches((ids,), 25, 2):
        update(optimizer, model(input_ids=x, labels=x).loss)
    return model


@pretrained
def resnet50():
    """Every weight is tuned under a new head, on enlarged digits; some pretrained channels never fire."""
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained(
        "microsoft/resnet-50", num_labels=2, ignore_mismatched_sizes=True
    ).train()
    x, y = images()
    pixels = (F.interpolate(x[y < 2], size=64, mode="bilinear").repeat(1, 3, 1, 1) - 0.45) / 0.225
    groups = [{"params": model.resnet.parameters()}, {"params": model.classifier.parameters(), "lr": 5e-3}]
    optimizer = torch.optim.AdamW(groups, lr=5e-4, fused=True)
    for xb, yb in batches((pixels, y[y < 2]), 25, 6):
        update(optimizer, model(pixel_values=xb, labels=yb).loss)
    return model
