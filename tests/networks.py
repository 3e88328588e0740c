"""Small PyTorch networks of many shapes, and data for them."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import surefoot
from surefoot.pruning.api import new_spec
from surefoot.pruning.clock import Clock
from surefoot.pruning.context import PruningContext
from surefoot.pruning.spec import PruneSpec
from surefoot.pruning.task import Task

torch.set_num_threads(1)  # Tests run side by side, and PyTorch's threads wait by spinning.


def conv(inputs, outputs, size=3, **options):
    layer = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False, **options)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def head(inputs):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 4))


class Net(nn.Module):
    """Layers by name, wired by a function of the network and its input."""

    def __init__(self, wiring, **layers):
        super().__init__()
        self.wiring = wiring
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.wiring(self, x)


def plain():
    return nn.Sequential(conv(3, 16), conv(16, 16, stride=2), conv(16, 16), head(16))


def residual():
    def wiring(n, x):
        x = n.stem(x)
        y = n.second(n.first(x))
        y += n.shortcut(x)  # In place, and computed last, as in torchvision.
        return n.head(y.relu())

    second, shortcut = conv(12, 16)[:2], conv(8, 16, 1)[:2]
    return Net(
        wiring, stem=conv(3, 8), first=conv(8, 12), second=second, shortcut=shortcut, head=head(16)
    )


def between(middle, inputs=8, outputs=8):
    """`middle` is a layer or a function, after a layer `a` and before a layer `b`."""
    layers = {"a": conv(3, inputs), "middle": middle, "b": conv(outputs, 8), "head": head(8)}
    return Net(lambda n, x: n.head(n.b(n.middle(n.a(x)))), **layers)


def concatenated():
    def wiring(n, x):
        x = n.a(x)
        return n.head(n.c(n.depthwise(torch.cat([n.b(x), x], 1))))

    layers = {"a": conv(3, 8), "b": conv(8, 6), "depthwise": conv(14, 14, groups=14)}
    return Net(wiring, **layers, c=conv(14, 8), head=head(8))


def excited():
    gate = nn.Conv2d(8, 4, 1), nn.SiLU(), nn.Conv2d(4, 8, 1), nn.Sigmoid()
    gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), *gate)
    return between(Net(lambda n, x: x * n.gate(x), gate=gate))


def scaled():
    """A block in the manner of ConvNeXt: LayerNorm, linear layers and a loose scale."""

    def wiring(n, x):
        return x + (n.mlp(n.norm(x.permute(0, 2, 3, 1))) * n.scale).permute(0, 3, 1, 2)

    mlp = nn.Sequential(nn.Linear(8, 12), nn.GELU(), nn.Linear(12, 8))
    return between(Net(wiring, norm=nn.LayerNorm(8), mlp=mlp, scale=nn.Parameter(torch.rand(8))))


def flattened():
    tail = nn.Flatten(), nn.Linear(128, 12), nn.BatchNorm1d(12), nn.PReLU(12), nn.Dropout()
    return nn.Sequential(conv(3, 8, stride=2), *tail, nn.Linear(12, 4))


PRUNABLE = {
    "plain": plain,
    "residual": residual,
    "concatenated": concatenated,
    "grouped": lambda: between(conv(16, 16, groups=4), 16, 16),
    "group norm": lambda: between(nn.GroupNorm(2, 8)),
    "transposed": lambda: between(nn.ConvTranspose2d(8, 8, 2, 2)),
    "excited": excited,
    "scaled": scaled,
    "flattened": flattened,
}


@dataclass
class Maps:
    classes: torch.Tensor
    depth: torch.Tensor


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.deep = conv(3, 16), conv(16, 24, stride=2)
        self.up, self.merge = nn.ConvTranspose2d(24, 16, 2, 2), conv(32, 16)
        self.classes, self.depth = nn.Conv2d(16, 2, 1), nn.Conv2d(16, 1, 1)

    def forward(self, *, image):
        skip = self.down(image)
        x = self.merge(torch.cat([skip, self.up(self.deep(skip))], 1))
        return Maps(self.classes(x), self.depth(x))


def made(factory):
    """With weights and statistics that let a signal through."""
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = factory()
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.momentum = 1.0
                layer.weight.uniform_(0.5, 1.5)
                layer.bias.normal_(0, 0.3)
        model(images(128))
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.momentum = 0.1
    return model.eval()


def fixed():
    return made(plain)


def images(count=256, seed=0):
    coarse = torch.randn(count, 3, 3, 3, generator=torch.Generator().manual_seed(seed))
    return functional.interpolate(coarse, size=8, mode="bilinear")


def classes(x):
    means = x.mean((2, 3))
    return 2 * (means[:, 0] > 0) + (means[:, 1] > means[:, 2])


def batches(count=256, seed=0):
    return [(x, classes(x)) for x in images(count, seed).split(64)]


def fit(model, loss, steps=200):
    optimizer = torch.optim.Adam(model.train().parameters(), 0.01)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 0.02 * (1 - step / steps)
        optimizer.zero_grad()
        loss(images(64, 100 + step)).backward()
        optimizer.step()
    optimizer.zero_grad()
    return model.eval()


@cache
def trained():
    model = made(plain)
    return fit(model, lambda x: functional.cross_entropy(model(x), classes(x)))


def make_context(model, data=None, **settings):
    config = surefoot.pruning.PruneConfig(**{"params": 0.999} | settings)
    spec = new_spec(config, 0, [], None, dict.fromkeys(PruneSpec.code))
    with torch.no_grad(), torch.random.fork_rng():
        torch.manual_seed(0)
        context = PruningContext(spec, model, Task(), data or batches(), None, Clock())
        assert context.rankings  # They are lazy, and draw from the seeded generator.
    return context


def prune(model, data=None, **settings):
    quick = {"search": "uniform", "curve": 0, "progress": False}
    return surefoot.pruning.prune(model, batches() if data is None else data, **quick | settings)


def params(model):
    return sum(p.numel() for p in model.parameters())


def macs(model):
    """By PyTorch's own counter."""
    with torch.enable_grad(), FlopCounterMode(display=False) as counter:
        model(images(1))
    return counter.get_total_flops() // 2


def same_weights(a, b):
    a, b = a.state_dict(), b.state_dict()
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)
