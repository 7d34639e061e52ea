"""Trains a small classifier on scikit-learn's handwritten digits. One of the 1,797 images breaks it.

traindbg run examples/digits.py            # halts, and names the line and the image
traindbg run examples/digits.py --fixed    # trains to the end
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

TRAINING_IMAGES = 1600


class Lean(nn.Module):
    """A hand-made feature: how far the lower half of a digit leans to the left."""

    def __init__(self, extra_ink: float) -> None:
        super().__init__()
        self.extra_ink = extra_ink

    def forward(self, images: Tensor) -> Tensor:
        left = images[:, 0, 4:, :4].sum(dim=(1, 2)) + self.extra_ink
        right = images[:, 0, 4:, 4:].sum(dim=(1, 2)) + self.extra_ink
        return (left / right).unsqueeze(1)


class DigitNet(nn.Module):
    def __init__(self, extra_ink: float) -> None:
        super().__init__()
        self.strokes = nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten())
        self.lean = Lean(extra_ink)
        self.head = nn.Sequential(nn.Linear(16 * 4 * 4 + 1, 64), nn.ReLU(), nn.Linear(64, 10))

    def forward(self, images: Tensor) -> Tensor:
        features = torch.cat([self.strokes(images), self.lean(images)], dim=1)
        return self.head(features)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--fixed", action="store_true", help="add a little ink to both sides, so that none is blank")
    args = parser.parse_args()

    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    labels = torch.tensor(digits.target)
    training_set = TensorDataset(images[:TRAINING_IMAGES], labels[:TRAINING_IMAGES])
    loader = DataLoader(training_set, batch_size=16, shuffle=True, generator=torch.Generator().manual_seed(2))

    torch.manual_seed(0)
    model = DigitNet(extra_ink=1.0 if args.fixed else 0.0)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

    for epoch in range(3):
        for index, (batch, targets) in enumerate(loader):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(batch), targets)
            loss.backward()
            optimizer.step()
            if index % 20 == 0:
                print(f"epoch {epoch}  batch {index:2}  loss {loss.item():.3f}")

    with torch.no_grad():
        guesses = model(images[TRAINING_IMAGES:]).argmax(dim=1)
    print(f"accuracy on unseen digits: {(guesses == labels[TRAINING_IMAGES:]).float().mean():.1%}")


if __name__ == "__main__":
    main()
