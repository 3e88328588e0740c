"""Norms of the user's own, and layers whose `forward` has been replaced."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import surefoot

from networks import images, made, params, prune


class FrozenNorm(nn.Module):
    def __init__(self, trained):
        super().__init__()
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, getattr(trained, name).detach().clone())

    def forward(self, x):
        scale = self.weight * (self.running_var + 1e-5).rsqrt()
        return x * scale.view(-1, 1, 1) + (self.bias - self.running_mean * scale).view(-1, 1, 1)


class RMSNorm2d(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(1, width, 1, 1) + 0.5)

    def forward(self, x):
        return self.gain * x / (x.square().mean(1, keepdim=True) + 1e-6).sqrt()


class LayerNorm2d(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.normalized_shape, self.weight = (width,), nn.Parameter(torch.ones(width))

    def forward(self, x):
        return functional.layer_norm(x.movedim(1, -1), self.normalized_shape, self.weight).movedim(
            -1, 1
        )


def network(norm):
    blocks = (
        (nn.Conv2d(a, b, 3, padding=1, bias=False), norm(b), nn.ReLU())
        for a, b in ((3, 8), (8, 24))
    )
    return nn.Sequential(*(layer for block in blocks for layer in block), nn.Conv2d(24, 4, 1))


def test_a_frozen_batchnorm_is_pruned_as_a_plain_one_is():
    plain = made(lambda: network(nn.BatchNorm2d))
    frozen = copy.deepcopy(plain)
    frozen[1], frozen[4] = FrozenNorm(plain[1]), FrozenNorm(plain[4])
    ours, theirs = (
        prune(model, images().split(64), macs=0.5, round_to=1) for model in (frozen, plain)
    )
    assert ours.report.widths == theirs.report.widths
    torch.testing.assert_close(ours.model(images()), theirs.model(images()), atol=2e-3, rtol=0)


@pytest.mark.parametrize("norm", [RMSNorm2d, LayerNorm2d])
def test_a_norm_across_channels_is_pruned_counted_and_loaded(norm):
    model = made(lambda: network(norm))
    result = prune(model, images().split(64), params=0.6)
    assert list(result.report.widths) == ["0", "3"]
    assert 0.55 < params(result.model) / params(model) <= 0.6
    result.save("small")
    assert torch.equal(surefoot.pruning.load("small", model)(images()), result.model(images()))


def test_a_forward_that_closes_over_its_layer_is_refused():
    model = made(lambda: network(nn.BatchNorm2d))
    bound = model[3].forward
    model[3].forward = lambda x: bound(x)
    with pytest.raises(surefoot.SurefootError, match=r"original's 3\.weight, as a forward"):
        prune(model, images().split(64), params=0.6)


def test_a_ruined_model_comes_with_a_warning():
    with pytest.warns(UserWarning, match="has collapsed"):
        result = prune(
            made(lambda: network(nn.BatchNorm2d)),
            images().split(64),
            params=0.05,
            repair="none",
            min_ratio=0.01,
        )
    assert "collapsed" in str(result.report)
