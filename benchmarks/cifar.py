"""The CIFAR-10 ResNets of He et al. (2016), with the tensor names of the shared weights."""

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

from harness import DATA

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Block(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        self.padding = (width - inputs) // 2
        self.conv1 = nn.Conv2d(
            inputs, width, 3, stride=2 if self.padding else 1, padding=1, bias=False
        )
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.shortcut = None

    def forward(self, x):
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        if self.shortcut is not None:
            x = self.shortcut(x)
        elif self.padding:
            x = functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.padding, self.padding))
        return (y + x).relu()


class ResNet(nn.Module):
    def __init__(self, depth=20):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 16, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(16)
        self.layer1, self.layer2, self.layer3 = (
            nn.Sequential(
                Block(inputs, width), *(Block(width, width) for _ in range(depth // 6 - 1))
            )
            for inputs, width in ((16, 16), (16, 32), (32, 64))
        )
        self.linear = nn.Linear(64, 10)

    def forward(self, x):
        x = self.layer3(self.layer2(self.layer1(self.bn1(self.conv1(x)).relu())))
        return self.linear(x.mean((2, 3)))


def trained(depth, streams=False):
    """With `streams`, 1×1 convolutions replace the padding, so residual streams can be pruned."""
    model = ResNet(depth)
    model.load_state_dict(load_file(DATA / "pruning" / f"resnet{depth}_cifar10.safetensors"))
    if not streams:
        return model.eval()
    for block in (model.layer2[0], model.layer3[0]):
        inputs = 2 * block.padding
        block.shortcut = nn.Conv2d(inputs, 2 * inputs, 1, stride=2, bias=False)
        weight = functional.pad(torch.eye(inputs), (0, 0, block.padding, block.padding))
        block.shortcut.weight.data = weight[:, :, None, None]
    return model.eval()


def normalized(pixels):
    images = (torch.from_numpy(pixels) / 255 - torch.tensor(MEAN)) / torch.tensor(STD)
    return images.permute(0, 3, 1, 2)


def images(split):
    name = {"train": "cifar10_train_10k.npz", "test": "cifar10_test_5k.npz"}[split]
    with np.load(DATA / "pruning" / name) as file:
        return normalized(file["images"]), torch.from_numpy(file["labels"]).long()
