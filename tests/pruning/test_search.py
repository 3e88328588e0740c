import dataclasses

import jax
import numpy as np
import pytest
import torch
from torch import nn

from surefoot.pruning.agent import (
    AgentSearch,
    LossScale,
    budget_penalty,
    paired_rewards,
    range_penalty,
    worst_if_not_finite,
)
from surefoot.pruning.masks import MaskedModel
from surefoot.pruning.pipeline import Pipeline
from surefoot.pruning.scores import Score
from surefoot.pruning.search import Allocator, WidthSearch, lamp_ratios
from surefoot.pruning.targets import Candidate

import networks
from networks import PRUNABLE, made, make_context, prune, trained


def test_the_loss_scale_is_a_plain_mean_and_then_a_running_one():
    scale = LossScale().updated(1).updated(1)
    assert scale.value == 1
    losses = np.random.default_rng(0).random(198)
    for loss in losses:
        scale = scale.updated(loss)
    assert scale.value == pytest.approx((2 + losses.sum()) / 200)
    assert scale.updated(9).value == pytest.approx(0.995 * scale.value + 0.045)


def test_the_budget_penalty_is_bounded():
    at, over, far = budget_penalty(np.array([1, 1.2, 1e6]))
    assert -1 <= far < over < at == 0


def test_a_samples_difficulty_is_not_in_its_reward():
    rewards = paired_rewards(np.array([1.0, 3, 101, 103]), LossScale(2, 1), np.ones(4))
    assert rewards.tolist() == [0.5, -0.5, 0.5, -0.5]


def test_the_range_penalty_pulls_only_from_outside():
    gradients = jax.grad(range_penalty)(np.array([-0.1, 0.5, 1.3, 9], np.float32), 0.1)
    np.testing.assert_allclose(4 * gradients, [-0.2, 0, 0.3, 1], atol=1e-6)


@pytest.mark.parametrize("name", ["residual", "concatenated", "grouped", "flattened"])
@torch.no_grad()
def test_each_sample_gets_the_loss_of_its_own_narrower_model(name):
    context = make_context(made(PRUNABLE[name]), repair="none", params=0.5)
    samples = context.search_set.first(5)
    masks = MaskedModel(context)
    widths = context.budget.fit_many(np.random.default_rng(0).random((5, len(context.groups))))
    expected = [
        context.task.sample_losses(context.prune(row)(samples.inputs), samples)[index]
        for index, row in enumerate(widths)
    ]
    np.testing.assert_allclose(masks.losses(samples, widths), expected, rtol=1e-2, atol=1e-5)


def lopsided():
    """The first layer's 24 channels copy 4, so the best allocation spends nothing more there."""
    layers = nn.Linear(12, 24), nn.ReLU(), nn.Linear(24, 24), nn.ReLU(), nn.Linear(24, 24)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for layer in layers[::2]:
            nn.init.orthogonal_(layer.weight, 2)
        for tensor in layers[0].parameters():
            tensor.data = tensor.data[torch.arange(24) % 4]
        return nn.Sequential(*layers), [(torch.randn(600, 12), torch.zeros(600, 24))]


@torch.no_grad()
def test_a_mask_costs_nothing_where_reconstruction_would_compensate_for_it():
    context = make_context(*lopsided())
    masks = MaskedModel(context)
    copies, real = (
        masks.losses(context.search_set, np.tile(w, (480, 1))).mean() for w in ([4, 24], [2, 24])
    )
    assert copies < real / 20


@torch.no_grad()
def test_the_agent_starts_uniform_sees_its_choices_and_learns_where_to_prune():
    context = make_context(*lopsided(), params=0.45)
    search = AgentSearch(context, MaskedModel(context), [0.7, 1.4])
    np.testing.assert_allclose(search.ratios(), context.budget.uniform_ratios(), atol=0.02)
    noise = np.zeros((2, search.num_episodes))
    noise[0, 0] = 1
    more, usual = search.rollout(np.ones(search.num_episodes), noise)[0].observation[1, :2]
    assert more[1] > usual[1]  # Its last choice.
    assert more[2] < usual[2]  # The budget left.
    for update in range(150):
        search.train(update / 150)
    widths = context.budget.fit(search.ratios())
    assert widths[0] <= 8
    uniform = context.budget.fit(context.budget.uniform_ratios())
    assert context.trial_losses(widths).mean() < context.trial_losses(uniform).mean() / 2
    sizes = [context.budget.usage(search.ratios(scale) * 24) for scale in (0.7, 1, 1.4)]
    assert sizes == sorted(sizes)


@pytest.mark.parametrize("search", ["agent", "sensitivity", "random", "minimize"])
def test_a_search_beats_uniform_where_that_is_wrong(search):
    options = {"search": search, "candidates": 25, "agent_updates": 60, "curve": 3}
    report = prune(*lopsided(), params=0.45, **options).report
    assert report.metric == "fidelity"
    assert report.accuracy_after > report.uniform.accuracy
    assert [point.params for point in report.curve] == sorted({p.params for p in report.curve})
    assert report.curve[0].accuracy < report.curve[2].accuracy


def test_lamp_keeps_the_layer_whose_weights_are_even():
    model = made(networks.plain)
    model[2][0].weight.data[4:] *= 0.01
    model[2][1].weight.data[4:] *= 0.01
    model[3][2].weight.data[:, 4:] *= 0.01
    ratios = lamp_ratios(make_context(model, params=0.7))
    assert ratios[2] < 0.5 < 0.9 < min(ratios[:2])


def test_a_search_that_does_worse_on_validation_gives_way_to_uniform(monkeypatch):
    monkeypatch.setattr(WidthSearch, "widths", lambda *_: np.array([2, 2, 2]))
    report = prune(trained(), params=0.5).report
    assert all(uniform == pruned for _, uniform, pruned in report.widths.values())
    assert "uniform was kept" in report.notes[0]


@pytest.mark.parametrize(
    ("wrong", "loss", "options", "note"),
    # Uniform widths get every sample right, with a loss of 1.
    [
        (1, 0.5, {}, "so the search's were kept"),
        (1, 2.0, {}, "so uniform was kept"),
        (20, 0.5, {}, "so uniform was kept"),
        (1, 0.5, {"max_drop": 1e-9}, "so uniform was kept"),
    ],
)
def test_the_loss_decides_where_the_metric_differs_only_by_noise(
    monkeypatch, wrong, loss, options, note
):
    widths = np.array([4, 4, 4])

    def evaluate(pipeline, found, model, **_):
        count, value = (wrong, loss) if np.array_equal(found, widths) else (0, 1.0)
        size = pipeline._context.held_out.size
        terms = np.stack([np.arange(size) >= count, np.ones(size)])
        return Candidate(found, model, Score.from_terms("accuracy", terms, value))

    monkeypatch.setattr(WidthSearch, "widths", lambda *_: widths)
    monkeypatch.setattr(Pipeline, "_evaluate", evaluate)
    monkeypatch.setattr("surefoot.pruning.targets.smallest_within_drop", lambda *_: None)
    report = prune(trained(), params=0.5, search="uniform", **options).report
    assert any(note in each for each in report.notes)
    assert (report.accuracy_after == 1) == ("uniform was" in note)


def test_with_no_time_for_a_second_full_repair_the_allocation_gets_a_quick_one(monkeypatch):
    def no_time(pipeline):
        pipeline._repair_seconds = 2 * pipeline._config.seconds
        return 0.0

    monkeypatch.setattr(Pipeline, "_seconds_for_search", no_time)
    report = prune(*lopsided(), params=0.45, search="agent").report
    assert any("only a quick repair" in note for note in report.notes)
    assert report.accuracy_after > report.uniform.accuracy


def test_a_users_loss_never_gets_a_lone_sample_in_a_trial():
    def spread(outputs, _labels):
        assert len(outputs) > 1
        return outputs.std(0).mean()

    context = make_context(trained(), params=0.5)
    task, samples = dataclasses.replace(context.task, loss=spread), context.held_out
    expected = context.dense(samples.inputs).std(0).mean().item()
    assert task.losses_on(context.dense, samples).mean() == pytest.approx(expected, rel=1e-4)


def test_with_no_time_to_rank_the_agents_widths_it_says_so(monkeypatch):
    monkeypatch.setattr(Pipeline, "_seconds_for_search", lambda _: 1e-6)
    report = prune(trained(), params=0.5, search="agent").report
    assert "before the search ranked any" in report.notes[0]


def test_an_episode_without_a_finite_loss_gets_the_lowest_reward():
    losses = worst_if_not_finite(np.array([1, np.nan, 3, np.inf, -np.inf, 2]))
    assert losses.tolist() == [1, 5, 3, 5, 5, 2]


def test_an_agent_with_time_for_one_trial_ends_on_the_allocation():
    context = make_context(*lopsided(), params=0.45, search="agent")
    allocator = Allocator(context)
    search = WidthSearch(context, allocator)
    search.step(0.0)
    np.testing.assert_array_equal(search.widths(), context.budget.fit(allocator.ratios()))
    assert not np.array_equal(search.widths(), search.uniform_widths)
