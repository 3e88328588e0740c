"""The peers' side of the PPO benchmarks. Each function runs in a process of its own."""

import os
import time
from typing import Any


def use_cores() -> None:
    import torch

    torch.set_num_threads(len(os.sched_getaffinity(0)))


def _speed(
    algorithm: Any,
    policy: str,
    env: Any,
    seed: int,
    updates: int,
    settings: dict[str, Any],
    **more: Any,
) -> dict[str, float]:
    from stable_baselines3.common.env_util import make_vec_env

    use_cores()
    model = algorithm(
        policy,
        make_vec_env(env, settings["num_envs"], seed=seed),
        n_steps=settings["rollout_steps"],
        batch_size=settings["minibatch_size"],
        n_epochs=settings["epochs"],
        seed=seed,
        device="cpu",
        **more,
    )
    size = settings["num_envs"] * settings["rollout_steps"]
    model.learn(size)  # Warms up, and compiles SBX.
    start = time.perf_counter()
    model.learn(updates * size, reset_num_timesteps=False)
    return {"rate": updates * size / (time.perf_counter() - start)}


def sb3_speed(env: str, seed: int, updates: int, **settings: Any) -> dict[str, float]:
    from stable_baselines3 import PPO

    return _speed(PPO, "MlpPolicy", env, seed, updates, settings)


def sbx_speed(env: str, seed: int, updates: int, **settings: Any) -> dict[str, float]:
    from sbx import PPO

    return _speed(PPO, "MlpPolicy", env, seed, updates, settings)


def rejax_speed(
    env: str, seed: int, updates: int, agents: int = 0, evaluate: bool = False, **settings: Any
) -> dict[str, float]:
    """One agent, or so many `agents` under `vmap`. With `evaluate`, it has its entropy bonus."""
    import jax
    from rejax import PPO

    size = settings["num_envs"] * settings["rollout_steps"]
    algorithm = PPO.create(
        env=env,
        num_envs=settings["num_envs"],
        num_steps=settings["rollout_steps"],
        num_minibatches=size // settings["minibatch_size"],
        num_epochs=settings["epochs"],
        max_grad_norm=0.5,
        ent_coef=0.01 if evaluate else 0.0,
        learning_rate=settings.get("learning_rate", 3e-4),
        total_timesteps=updates * size,
        eval_freq=updates * size,
        skip_initial_evaluation=True,
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": (64, 64)},
    )
    train, key = algorithm.replace(eval_callback=lambda *_: ()).train, jax.random.PRNGKey(seed)
    if agents:
        train, key = jax.vmap(train), jax.random.split(key, agents)
    start = time.perf_counter()
    train = jax.jit(train).lower(key).compile()
    compiled = time.perf_counter()
    state, _ = jax.block_until_ready(train(key))
    rate = (agents or 1) * updates * size / (time.perf_counter() - compiled)
    timing = {"rate": rate, "compile": compiled - start}
    if not evaluate:
        return timing
    return timing | {"return": float(algorithm.eval_callback(algorithm, state, key)[1].mean())}


def sb3_cartpole(seed: int, stop_early: bool) -> dict[str, float]:
    """RL Baselines3 Zoo's tuned CartPole: all its 100k steps, or until an evaluation passes 475."""
    from stable_baselines3 import PPO
    from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    use_cores()
    model = PPO(
        "MlpPolicy",
        make_vec_env("CartPole-v1", 8, seed=100 * seed),
        n_steps=32,
        batch_size=256,
        n_epochs=20,
        gamma=0.98,
        gae_lambda=0.8,
        learning_rate=lambda left: 1e-3 * left,
        clip_range=lambda left: 0.2 * left,
        seed=seed,
        device="cpu",
    )
    held_out = make_vec_env("CartPole-v1", 10, seed=10_000 + seed)
    if not stop_early:
        model.learn(100_000)
        return {"eval_return": float(evaluate_policy(model, held_out, 10)[0])}
    stop = StopTrainingOnRewardThreshold(475)
    watch = EvalCallback(held_out, stop, n_eval_episodes=10, eval_freq=10_000 // 8, verbose=0)
    model.learn(100_000, callback=watch)
    return {"eval_return": float(watch.best_mean_reward)}


def recurrent_speed(
    seed: int, updates: int, lstm_size: int, hidden_sizes: list[int], **settings: Any
) -> dict[str, float]:
    from sb3_contrib import RecurrentPPO

    from tasks import cartpole_without_velocities

    network = {"lstm_hidden_size": lstm_size, "net_arch": hidden_sizes}
    return _speed(
        RecurrentPPO,
        "MlpLstmPolicy",
        cartpole_without_velocities,
        seed,
        updates,
        settings,
        policy_kwargs=network,
    )


def sb3_score(env: str, seed: int, steps: int) -> dict[str, float]:
    """Its defaults with normalisation, and 8 x 256 steps. It gets Surefoot's preprocessing too."""
    from gymnasium.wrappers import FlattenObservation
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import VecNormalize

    from surefoot.envs.factory import EnvFactory, as_gymnasium

    def make() -> Any:
        return FlattenObservation(as_gymnasium(EnvFactory.of(env).make(0)))

    use_cores()
    envs = VecNormalize(make_vec_env(make, 8, seed=100 * seed))
    model = PPO("MlpPolicy", envs, n_steps=256, seed=seed, device="cpu").learn(steps)
    envs.training = envs.norm_reward = False
    envs.seed(10_000 + 100 * seed)
    return {"return": float(evaluate_policy(model, envs, 20)[0])}
