"""Stable-Baselines3 as an independent route to the whole update."""

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.env_util import make_vec_env

import surefoot
from surefoot.core.optimizers import OptimizerSpec
from surefoot.ppo.batch import Batch
from surefoot.ppo.update import Hyperparameters, Minibatches, TrainState, update

ENVS, STEPS, MINIBATCH, EPOCHS = 4, 32, 32, 4


@pytest.mark.parametrize("env", ["InvertedPendulum-v5", "CartPole-v1"])
def test_the_same_rollouts_and_minibatches_give_sb3s_policy(env, monkeypatch):
    envs = make_vec_env(env, ENVS, seed=0, env_kwargs={"max_episode_steps": 12})
    # Its standard deviation of the advantages divides by n - 1, and ours by n.
    settings = {"normalize_advantage": False, "ent_coef": 0.01, "seed": 0, "device": "cpu"}
    model = sb3.PPO("MlpPolicy", envs, 1e-3, STEPS, MINIBATCH, EPOCHS, **settings)
    model.save("model.zip")
    start, optimizer = surefoot.import_sb3("model.zip"), OptimizerSpec(1e-3, 0.5)
    state = TrainState.create(start.agent, optimizer)
    hyperparameters = Hyperparameters(optimizer=optimizer, entropy_weight=0.01)
    rows, orders, permutation = [], [], np.random.permutation

    def record_step(step, _):
        infos, ended = step["infos"], step["dones"]
        pairs = zip(infos, step["new_obs"], strict=True)
        successor = np.float32([info.get("terminal_observation", x) for info, x in pairs])
        cut = np.array([info["TimeLimit.truncated"] for info in infos])
        before, action = np.float32(model._last_obs), np.float32(step["actions"]).reshape(ENVS, -1)
        outcome = step["rewards"].copy(), ended & ~cut, cut, np.ones(ENVS, bool)
        rows.append((before, None, None, action, successor, *outcome))
        return True

    def record_order(size):
        orders.append(permutation(size))
        return orders[-1]

    monkeypatch.setattr(np.random, "permutation", record_order)
    model.learn(3 * ENVS * STEPS, record_step)

    env_index, time = np.divmod(orders, STEPS)  # SB3 numbers the samples copy by copy.
    for n, indices in enumerate((time * ENVS + env_index).reshape(3, -1, MINIBATCH)):
        batch = Batch.stack(rows[n * STEPS : (n + 1) * STEPS])
        assert batch.terminated.any()
        assert batch.truncated.any()
        state, _ = update(state, batch, hyperparameters, Minibatches(indices, None))

    observation = batch.observation.reshape(ENVS * STEPS, -1)
    action = model.predict(observation)[0]
    with torch.no_grad():
        value, log_prob, _ = model.policy.evaluate_actions(
            torch.tensor(observation), torch.tensor(action)
        )
    policy = surefoot.Policy(state.agent)
    assert np.abs(start.log_prob(observation, action) - log_prob.numpy()).max() > 0.05
    np.testing.assert_allclose(policy.log_prob(observation, action), log_prob, atol=1e-4)
    np.testing.assert_allclose(policy.value(observation), value[:, 0], atol=1e-4)
