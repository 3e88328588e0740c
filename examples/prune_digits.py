"""Train a small CNN on the digits that scikit-learn ships, and prune it to a fifth.

Needs the prune extra and scikit-learn, and downloads nothing. The digits are Alpaydin and Kaynak's.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import surefoot


def network():
    def stage(inputs, outputs, stride):
        conv = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        return conv, nn.BatchNorm2d(outputs), nn.ReLU()

    layers = *stage(1, 32, 1), *stage(32, 64, 2), *stage(64, 64, 1)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def train(model, loader):
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(12):
        for images, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()


if __name__ == "__main__":
    torch.manual_seed(0)
    pixels, digits = load_digits(return_X_y=True)
    images = torch.tensor(pixels / 16, dtype=torch.float32).reshape(-1, 1, 8, 8)
    splits = random_split(TensorDataset(images, torch.tensor(digits)), [0.8, 0.2])
    loader, validation = (DataLoader(split, 64, shuffle=True) for split in splits)
    model = network()
    train(model, loader)

    result = surefoot.pruning.prune(
        model, loader, params=0.2, validation=validation, seconds=20, finetune_seconds=5
    )
    print(result.report)
    result.save("digits.safetensors")
    print(surefoot.pruning.load("digits.safetensors", network()))
