"""The inner step and the meta-gradient, on fixed batches in float64."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import surefoot
from surefoot.meta.maml import LossMetrics, LossWeights, MAMLLoss, TaskBatch, Trajectories
from surefoot.meta.params import MetaParams, Normalizers
from surefoot.ppo.agent import create_agent
from surefoot.ppo.agent_spec import AgentSpec
from surefoot.ppo.update import Targets

from families import Headed

PLAIN = LossWeights(0.0, 0.0)


@pytest.fixture(autouse=True)
def _float64():
    with jax.enable_x64(True):
        yield


class Case:
    """A tiny agent, and batches that its inner steps might have collected."""

    def __init__(self, actions=None, network=None, drift=0.02, **settings):
        self.config = config = surefoot.MetaConfig(**{"inner_learning_rate": 0.3} | settings)
        self.rng = rng = np.random.default_rng(0)
        self.actions = actions or Box(-1, 1, (2,))
        shape = surefoot.PPOConfig(hidden_sizes=(4,), normalize_observations=False)
        spec = AgentSpec.of(Box(-9, 9, (3,)), self.actions, shape, custom_network=bool(network))
        with jax.enable_x64(False):
            agent = create_agent(spec, rng, network=network)
        self.objective = MAMLLoss.of(agent, config)
        self.step, self.scores = self.compile(MAMLLoss.step), self.compile(MAMLLoss.outputs)
        weights = self.objective.flattener.flatten(agent).astype(float)
        weights += 0.2 * rng.standard_normal(weights.shape)
        rates = np.full_like(weights, config.inner_learning_rate)
        start = MetaParams(weights, rates, Normalizers(None, agent.return_moments))
        self.start = start._replace(weights=weights + drift * rng.standard_normal(weights.shape))
        self.batches = []
        for _ in range(config.inner_steps + 1):
            self.batches.append(self._batch(start))
            start = start._replace(weights=self.step(start, self.batches[-1])[0])

    def compile(self, method):
        return partial(jax.jit(method), self.objective)

    def _batch(self, start):
        rng, shape = self.rng, (6, 3)
        discrete = isinstance(self.actions, Discrete)
        action = rng.integers(3, size=(*shape, 1)) if discrete else rng.normal(size=(*shape, 2))
        trajectories = Trajectories(rng.normal(size=(*shape, 3)), None, action.astype(float))
        scores = self.scores(start.weights, start.normalizers, trajectories)
        valid = np.arange(6)[:, None] < [6, 2, 4]
        return TaskBatch(trajectories, Targets(*scores[:2], *rng.normal(size=(2, *shape)), valid))

    def gradient(self, loss_weights=PLAIN, batches=None):
        found = self.compile(MAMLLoss.gradient)(self.start, batches or self.batches, loss_weights)
        return np.asarray(found)[: -len(LossMetrics._fields)]

    def change(self, batch=None):
        return self.step(self.start, batch or self.batches[0])[0] - self.start.weights

    def ppo_gradient(self, weights, batch):
        """The clipped surrogate's, written out."""

        def loss(weights):
            scores, targets = (
                self.scores(weights, self.start.normalizers, batch.trajectories),
                batch.targets,
            )
            ratio = jnp.exp(scores.log_prob - targets.log_prob)
            gains = ratio * targets.advantage, jnp.clip(ratio, 0.7, 1.3) * targets.advantage
            return -jnp.minimum(*gains).mean(where=targets.valid)

        return jax.jit(jax.grad(loss))(weights)


def with_targets(batch, **changes):
    return batch._replace(targets=batch.targets._replace(**changes))


@pytest.mark.parametrize(
    "settings",
    [
        {"inner_steps": 1},
        {"inner_steps": 3, "meta_sgd": True, "loss_every_step": True},
        {"inner_steps": 1, "inner_max_gradient_norm": 0.05, "inner_loss": "pg", "anil": True},
        {"inner_steps": 3, "inner_max_gradient_norm": 0.05, "dual_clip": 1.1},
        {"inner_steps": 1, "inner_loss": "a2c", "baseline": "critic", "actions": Discrete(3)},
    ],
    ids=str,
)
def test_the_meta_gradient_matches_finite_differences(settings):
    case, loss_weights = Case(**settings), LossWeights(0.02, 0.3)
    learned = np.concatenate(case.start[: 1 + case.config.meta_sgd])

    @jax.jit
    def loss(learned):
        parts = jnp.split(learned, 1 + case.config.meta_sgd)
        start = MetaParams(*parts, *case.start[len(parts) :])
        return case.objective.outer_loss(start, case.batches, loss_weights).loss

    nudges = 1e-6 * np.eye(len(learned))
    expected = [(loss(learned + nudge) - loss(learned - nudge)) / 2e-6 for nudge in nudges]
    assert np.abs(expected).max() > 0.01
    np.testing.assert_allclose(case.gradient(loss_weights), expected, rtol=1e-5, atol=1e-8)
    if limit := settings.get("inner_max_gradient_norm"):
        assert np.linalg.norm(case.change()) == pytest.approx(0.3 * limit)


def test_first_order_is_the_outer_gradient_at_weights_redone_from_the_current_start():
    case = Case(first_order=True, meta_sgd=True, drift=0.1)
    change = case.change()
    outer = case.ppo_gradient(case.start.weights + change, case.batches[1])
    weights, rates = np.split(case.gradient(), 2)
    np.testing.assert_allclose(weights, outer, atol=1e-12)
    np.testing.assert_allclose(rates, change / 0.3 * outer, atol=1e-12)
    assert np.abs(Case(drift=0.1).gradient() - outer).max() > 0.01


@pytest.mark.parametrize("settings", [{"inner_learning_rate": 0}, {"inner_steps": 0}], ids=str)
def test_with_no_inner_step_it_is_multi_task_ppo(settings):
    case = Case(drift=0.2, **settings)
    expected = case.ppo_gradient(case.start.weights, case.batches[-1])
    np.testing.assert_allclose(case.gradient(), expected, atol=1e-12)


def test_a_zero_inner_gradient_gives_no_nan():
    case = Case()
    batches = [with_targets(case.batches[0], advantage=np.zeros((6, 3))), case.batches[1]]
    expected = case.ppo_gradient(case.start.weights, batches[1])
    np.testing.assert_allclose(case.gradient(batches=batches), expected, atol=1e-12)


def test_the_ratio_loss_is_the_policy_gradient_weighted_by_importance():
    ratio, plain = Case(drift=0.2), Case(drift=0.2, inner_loss="pg")
    batch = ratio.batches[0]
    now = ratio.scores(ratio.start.weights, ratio.start.normalizers, batch.trajectories).log_prob
    weighted = batch.targets.advantage * np.exp(now - batch.targets.log_prob)
    np.testing.assert_allclose(
        ratio.change(), plain.change(with_targets(batch, advantage=weighted))
    )
    assert not np.allclose(ratio.change(), plain.change(), atol=1e-3)
    assert surefoot.MetaConfig().inner_loss == "ratio"


@pytest.mark.parametrize("loss", ["ratio", "pg", "a2c"])
def test_a_rare_action_adapts_as_much_as_the_formula_says(loss):
    """On logits p, the step is α · (A · (onehot − p) + c · ∇entropy), whatever p is."""
    case = Case(Discrete(3), inner_loss=loss, inner_entropy_weight=0.5)
    flattener, scales = case.objective.flattener, case.start.normalizers
    indices = np.arange(len(case.start.weights), dtype=float)
    places = flattener.agent(indices, scales).network.actor.output.bias.astype(int)
    p = np.array([0.001, 0.3, 0.699])
    weights = np.zeros_like(case.start.weights)
    weights[places] = np.log(p)
    case.start, one = case.start._replace(weights=weights), np.ones((1, 1))
    targets = Targets(one * np.log(p[0]), one, 2 * one, one, one > 0)
    change = case.change(
        TaskBatch(Trajectories(np.zeros((1, 1, 3)), None, np.zeros((1, 1, 1))), targets)
    )
    towards_entropy = -p * (np.log(p) - p @ np.log(p))
    expected = 2 * ([1, 0, 0] - p) + (loss == "a2c") * 0.5 * towards_entropy
    np.testing.assert_allclose(change[places], 0.3 * expected)


def test_padding_and_the_number_of_episodes_change_nothing():
    case = Case(inner_loss="a2c", baseline="critic")

    def spoiled(batch):
        valid = batch.targets.valid
        junk = jax.tree.map(lambda x: np.where(valid.T, x.T, x.T + 3).T, batch)
        return jax.tree.map(lambda x: np.concatenate([x, x], 1), with_targets(junk, valid=valid))

    batches, loss_weights = [spoiled(batch) for batch in case.batches], LossWeights(0.1, 0.1)
    np.testing.assert_allclose(case.gradient(loss_weights, batches), case.gradient(loss_weights))


def test_the_log_std_stops_at_its_floor():
    case = Case(min_log_std=-0.4, inner_learning_rate=50, inner_loss="pg")
    batch = case.batches[0]
    costly = with_targets(batch, advantage=-(batch.trajectories.action**4).sum(-1))
    weights = case.start.weights + case.change(costly)
    np.testing.assert_allclose(weights[case.objective.flattener.is_log_std], -0.4)


def test_the_critics_error_does_not_size_the_policys_step():
    case = Case(inner_loss="a2c", baseline="critic", inner_max_gradient_norm=1.0)
    wrong = with_targets(case.batches[0], value_target=np.full((6, 3), 1e4))
    critic = case.objective.flattener.is_critic
    np.testing.assert_allclose(case.change(wrong)[~critic], case.change()[~critic])
    assert np.linalg.norm(case.change(wrong)[critic]) == pytest.approx(0.3)


@pytest.mark.parametrize("network", [None, Headed])
def test_anil_adapts_the_head_and_trains_everything(network):
    case = Case(network=network, anil=True)
    moved = case.objective.flattener.agent(np.asarray(case.change()), case.start.normalizers)
    head = moved.network.module.head if network else moved.network.actor.output
    assert np.count_nonzero(case.change()) == sum(
        np.count_nonzero(leaf) for leaf in jax.tree.leaves((head, moved.log_std))
    )
    assert np.all(moved.log_std)
    assert np.count_nonzero(case.gradient()) > 2 * np.count_nonzero(case.change())
