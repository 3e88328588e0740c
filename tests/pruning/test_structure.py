"""Groups, costs and budgets."""

import re
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import surefoot

import networks
from networks import PRUNABLE, Net, batches, between, conv, head, images, made, make_context, prune

GROUPS = {
    "plain": {"0.0": 16, "1.0": 16, "2.0": 16},
    "residual": {"stem.0": 8, "first.0": 12, "second.0": 16},
    "concatenated": {"a.0": 8, "b.0": 6, "c.0": 8},
    "grouped": {"a.0": 16, "middle.0": 16, "b.0": 8},
    "group norm": {"a.0": 8, "b.0": 8},
    "transposed": {"a.0": 8, "middle": 8, "b.0": 8},
    "excited": {"a.0": 8, "middle.gate.1": 4, "b.0": 8},
    "scaled": {"a.0": 8, "middle.mlp.0": 12, "b.0": 8},
    "flattened": {"0.0": 8, "2": 12},
}


@pytest.mark.parametrize("name", PRUNABLE)
def test_every_group_is_found_in_order_and_its_cost_predicted(name):
    context = make_context(made(PRUNABLE[name]))
    assert [(group.name, group.size) for group in context.groups] == list(GROUPS[name].items())
    assert list(context.skipped.values()) == ["its channels are part of the output"]
    rng, budget = np.random.default_rng(0), context.budget
    for _ in range(4):
        blocks = np.array([group.num_parts for group in context.groups])
        widths = rng.integers(1, budget.sizes // blocks + 1) * blocks
        small = context.prune(widths)
        assert budget.costs(widths).tolist() == [networks.params(small), networks.macs(small)]


@pytest.mark.parametrize("name", ["plain", "residual", "concatenated", "grouped", "flattened"])
def test_channels_that_nothing_reads_go_first_and_change_no_output(name):
    model = made(PRUNABLE[name])
    first = next(layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d))
    dead = [0, 5, 10, 15] if name == "grouped" else [0, 5]  # Another place in each group.
    first.weight.data[dead] = first.bias.data[dead] = 0
    context = make_context(model)
    assert sorted(context.rankings[0][-len(dead) :].tolist()) == dead
    widths = context.budget.sizes - np.eye(len(context.groups), dtype=int)[0] * len(dead)
    small = context.prune_and_repair(widths, full=True)
    torch.testing.assert_close(small(images(8, 1)), model(images(8, 1)), atol=2e-2, rtol=0)


def shuffle(x):
    return x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)


def padded_shortcut():
    def wiring(n, x):
        x = n.a(x)
        return n.head(n.c(n.b(x)) + functional.pad(x, (0, 0, 0, 0, 4, 4)))

    return Net(wiring, a=conv(3, 8), b=conv(8, 8), c=conv(8, 16), head=head(16))


def tied():
    model = between(nn.Sequential(conv(8, 8), conv(8, 8)))
    model.middle[1][0].weight = model.middle[0][0].weight
    return model


@pytest.mark.parametrize(
    ("factory", "why"),
    [
        (lambda: between(shuffle), "differs from the masked|raises|only some"),
        (lambda: between(lambda x: x.flip(1)), "differs from the masked"),
        (lambda: between(lambda x: x.softmax(1)), "differs from the masked"),
        (lambda: between(lambda x: x.chunk(2, 1)[0] * x.chunk(2, 1)[1], 16), "."),
        (lambda: between(lambda x: x[:, 2:10], 16), "."),
        (lambda: between(nn.PixelShuffle(2), 32), "."),
        (lambda: between(conv(8, 16, groups=8), 8, 16), "no channel to spare"),
        (lambda: between(lambda x: x.contiguous().view(-1, 8, 8, 8)), "raises|output"),
        (lambda: between(nn.utils.parametrizations.weight_norm(nn.Conv2d(8, 8, 1))), "computed"),
        (padded_shortcut, "padded shortcut|raises"),
        (tied, "shared"),
    ],
)
def test_a_group_that_cannot_be_pruned_safely_is_left_alone_with_a_reason(factory, why):
    model = made(factory)
    result = prune(model, params=0.95, repair="none")
    assert re.search(why, result.report.left_alone["a.0"])
    assert result.model.a[0].out_channels == model.a[0].out_channels
    assert result.model.b[0].out_channels < 8
    assert "Left alone: a.0" in str(result.report)
    assert result.model(images(5)).shape == (5, 4)


def test_the_cost_of_the_research_codes_chain_is_the_true_one():
    """Its own formula gave 0.251, 0.251 and 0.435. The true fractions are of the kernels alone."""
    sizes = [3, 64, 64, 128, 128, 128, 192, 192, 192]
    chain = (nn.Conv2d(a, b, 3, padding=1, bias=False) for a, b in pairwise(sizes))
    model = nn.Sequential(*chain, head(192))
    costs = make_context(model, batches(8), importance="magnitude").budget.costs
    for ratios, fraction in (
        ([0.5] * 7 + [0.1], 0.199),
        ([0.5] * 7 + [1], 0.315),
        ([0.1, 1] * 4, 0.1),
    ):
        widths = np.multiply(ratios, sizes[1:])
        kernels = costs(widths)[0] - 4 * widths[-1] - 4
        assert kernels / 1_291_968 == pytest.approx(fraction, abs=6e-4)


def test_any_ratios_become_widths_that_fill_the_budget_and_never_pass_it():
    budget = make_context(made(networks.residual), params=0.4, macs=0.5, round_to=2).budget
    for ratios in np.random.default_rng(0).uniform(-0.5, 1.5, (200, 3)):
        widths = budget.fit(ratios)
        assert budget.usage(widths) <= 1
        assert not (widths % 2).any()
        wider = (widths + 2 * np.eye(3))[widths < budget.sizes]
        assert (budget.usage(wider) > 1).all()


@pytest.mark.parametrize(
    "budget", [{"params": 0.3}, {"macs": 0.3}, {"params": 2000, "macs": 0.6}, {"macs": 50_000}]
)
def test_the_budget_holds_on_the_real_model(budget):
    model = made(networks.residual)
    result = prune(model, **budget, repair="none")
    for name, limit in budget.items():
        count = getattr(networks, name)
        assert count(result.model) <= (limit * count(model) if limit < 1 else limit)
        assert getattr(result.report, name) == count(result.model) / count(model)


def test_rounding_goes_to_a_multiple_and_not_down_to_half():
    widths = prune(made(networks.plain), params=0.95, round_to=4).report.widths
    assert sorted(row[2] for row in widths.values()) == [12, 16, 16]


def test_a_budget_for_speed_gets_widths_that_suit_a_processor_while_it_can():
    model, ratios = (
        made(lambda: between(conv(32, 32), 32, 32)),
        np.random.default_rng(0).random((99, 3)),
    )
    assert set(make_context(model, macs=0.4).budget.fit_many(ratios).flat) == {4, 8, 16, 32}
    assert len(set(make_context(model, params=0.4).budget.fit_many(ratios).flat)) > 20
    assert make_context(model, macs=0.02, min_ratio=0).budget.min_widths.max() < 4


def test_a_budget_out_of_reach_names_the_smallest_model():
    """Two channels each: 54 + 36 + 36 in kernels, 12 in BatchNorms and 12 in the head."""
    with pytest.raises(surefoot.SurefootError, match="smallest reachable model has 150 param"):
        prune(made(networks.plain), params=149)
    assert networks.params(prune(made(networks.plain), params=150).model) == 150


def test_a_users_cost_is_held_to_its_limit():
    def channels(model):
        return sum(layer.out_channels for layer in model.modules() if isinstance(layer, nn.Conv2d))

    options = {"cost": channels, "search": "random", "candidates": 4, "round_to": 1}
    result = prune(made(networks.plain), cost_share=0.5, **options)
    assert 20 <= channels(result.model) == result.report.pruned.cost <= 24
    assert channels(prune(made(networks.plain), cost_limit=10, **options).model) <= 10
    with pytest.raises(ValueError, match="costs 6 against 5"):
        prune(made(networks.plain), cost_limit=5, **options)
