"""Both sides of the Atari benchmarks. Each function runs in a process of its own."""

import time
from typing import Any

import numpy as np
from peers import use_cores

GAME = "ALE/Breakout-v5"
ROLLOUT, MINIBATCH, EPOCHS = 8 * 128, 256, 4
LAST_GAMES = 100


def _sb3_model(seed: int) -> Any:
    """RL Baselines3 Zoo's settings. Its wrapper skips the frames, so the game must not."""
    import ale_py  # noqa: F401  It registers the ids.
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import VecFrameStack

    use_cores()
    return PPO(
        "CnnPolicy",
        VecFrameStack(make_atari_env(GAME, 8, seed, env_kwargs={"frameskip": 1}), 4),
        n_steps=128,
        batch_size=MINIBATCH,
        n_epochs=EPOCHS,
        learning_rate=lambda left: 2.5e-4 * left,
        clip_range=lambda left: 0.1 * left,
        ent_coef=0.01,
        stats_window_size=LAST_GAMES,
        seed=seed,
        device="cpu",
    )


def sb3_speed(seed: int, updates: int) -> dict[str, float]:
    model = _sb3_model(seed).learn(ROLLOUT)
    start = time.perf_counter()
    model.learn(updates * ROLLOUT, reset_num_timesteps=False)
    return {"rate": updates * ROLLOUT / (time.perf_counter() - start)}


def our_speed(seed: int, updates: int) -> dict[str, float]:
    from ours import speed

    sizes = {"num_envs": 8, "rollout_steps": 128, "minibatch_size": MINIBATCH, "epochs": EPOCHS}
    return speed(GAME, seed, updates, preset=True, **sizes)


def sb3_score(seed: int, seconds: float) -> dict[str, float]:
    """The mean score of the last games in training."""
    end, model = time.perf_counter() + seconds, _sb3_model(seed)
    model.learn(10_000_000, callback=lambda *_: time.perf_counter() < end)
    scores = [game["r"] for game in model.ep_info_buffer]
    return {"steps": model.num_timesteps, "score": float(np.mean(scores))}


def our_score(seed: int, seconds: float) -> dict[str, float]:
    import surefoot

    scores, steps = [], []

    def record(metrics: dict[str, Any], _: object) -> None:
        scores.extend([metrics["episode_return"]] * metrics["episodes"])
        steps.append(metrics["step"])

    surefoot.train(GAME, seed=seed, max_seconds=seconds, eval_episodes=0, callback=record)
    return {"steps": steps[-1], "score": float(np.mean(scores[-LAST_GAMES:]))}


def own_network_seconds(seed: int) -> list[dict[str, float]]:
    """An update with a NatureCNN in Equinox, and as many gradients of it with nothing of ours."""
    import equinox as eqx
    import jax

    import surefoot

    class NatureCNN(eqx.Module):
        layers: list[Any]

        def __init__(self, inputs: int, outputs: int, key: Any) -> None:
            keys = jax.random.split(key, 5)
            shapes = [(4, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)]
            self.layers = [
                *(eqx.nn.Conv2d(*shape, key=k) for shape, k in zip(shapes, keys, strict=False)),
                eqx.nn.Linear(3136, 512, key=keys[3]),
                eqx.nn.Linear(512, outputs + 1, key=keys[4]),
            ]

        def __call__(self, inputs: Any) -> Any:
            x = self.on_image(inputs.images[0].transpose(2, 0, 1))
            return x[:-1], x[-1]

        def on_image(self, x: Any) -> Any:
            for layer in self.layers[:3]:
                x = jax.nn.relu(layer(x))
            return self.layers[4](jax.nn.relu(self.layers[3](x.ravel())))

    def timed(work: Any, repeats: int) -> dict[str, float]:
        jax.block_until_ready(work())
        start = time.perf_counter()
        for _ in range(repeats):
            jax.block_until_ready(work())
        return {"seconds": time.perf_counter() - start}

    config = surefoot.PPOConfig(rollout_steps=128, minibatch_size=MINIBATCH, epochs=EPOCHS)
    with surefoot.PPO(GAME, config, network=NatureCNN) as ppo:
        state, batch = ppo.collect(ppo.init(seed))
        update = timed(lambda: ppo.update(state, batch)[0].learner, 1)
    network = NatureCNN(0, 4, jax.random.key(seed))
    images = jax.random.uniform(jax.random.key(seed), (MINIBATCH, 4, 84, 84))
    gradient = jax.jit(jax.grad(lambda net, x: (jax.vmap(net.on_image)(x) ** 2).mean()))
    return [update, timed(lambda: gradient(network, images), EPOCHS * ROLLOUT // MINIBATCH)]
