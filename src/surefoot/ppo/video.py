"""An episode as a GIF."""

import contextlib
import io
import itertools
import os
from pathlib import Path

import gymnasium
import numpy as np
from PIL import Image

from surefoot.base.errors import InputError, MissingExtraError
from surefoot.base.extras import missing_extra
from surefoot.base.seeds import rng_for
from surefoot.core.arrays import Array
from surefoot.envs.factory import EnvFactory, as_gymnasium
from surefoot.envs.spaces import GymEnv
from surefoot.envs.sync_vec_env import SyncVecEnv
from surefoot.ppo.config import PPOConfig
from surefoot.ppo.evaluation import factory_for, policy_fn, run_episodes
from surefoot.ppo.policy import Policy
from surefoot.runs.files import replace_file

MAX_FRAMES = 1000
MAX_SIDE = 480
MAX_FPS = 30


def save_video(
    policy: Policy,
    factory: EnvFactory,
    path: Path,
    *,
    seed: int,
    deterministic: bool = True,
    max_steps: int = PPOConfig.eval_max_steps,
) -> None:
    """Record an episode from the first start of `evaluate`, up to `MAX_FRAMES` frames."""
    # Or SDL, which draws Gymnasium's classic tasks, prints errors where there is no screen.
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    spec, frames = policy.agent.spec, []
    with contextlib.closing(_renderable_env(factory_for(spec, factory))) as env:
        envs = SyncVecEnv([env], spec.vec_env_options)
        spec.check_fits(envs.observations, envs.actions, factory.label)
        fps = env.metadata.get("render_fps") or MAX_FPS
        stride, steps = int(np.ceil(fps / MAX_FPS)), itertools.count()
        act = policy_fn(
            policy, envs, None if deterministic else rng_for(seed, "evaluation actions")
        )

        def act_and_render(
            observation: np.ndarray, mask: np.ndarray | None, carry: Array | None
        ) -> tuple[np.ndarray, Array | None]:
            if next(steps) % stride == 0:
                frames.append(_frame(env, factory.label))
            return act(observation, mask, carry)

        run_episodes(
            act_and_render, envs, factory.label, 1, seed, min(max_steps, MAX_FRAMES * stride)
        )
    gif = io.BytesIO()
    duration = round(1000 * stride / fps)
    frames[0].save(gif, "GIF", save_all=True, append_images=frames[1:], duration=duration, loop=0)
    replace_file(path, gif.getvalue())


def _renderable_env(factory: EnvFactory) -> GymEnv:
    try:
        made = factory.make(0, render_mode="rgb_array")
    except MissingExtraError:
        raise
    except InputError:  # It takes no render_mode, but may set its own.
        made = factory.make(0)
    env = as_gymnasium(made)
    if not isinstance(env, gymnasium.Env) or env.render_mode != "rgb_array":
        env.close()
        raise InputError(
            f"{factory.label} cannot be rendered: it must be a single environment that takes "
            "render_mode='rgb_array'."
        )
    return env


def _frame(env: GymEnv, label: str) -> Image.Image:
    try:
        pixels = env.render()
    except gymnasium.error.DependencyNotInstalled as error:
        raise missing_extra("video", f"Rendering {label}") from error
    except Exception as error:
        error.add_note("On a machine with no screen, MuJoCo needs MUJOCO_GL=egl or osmesa.")
        raise
    if np.ndim(pixels) not in (2, 3):  # type: ignore[arg-type]
        raise InputError(f"{label} cannot be rendered: its render() gave {pixels!r}, not an image.")
    image = Image.fromarray(np.asarray(pixels, np.uint8)).convert("RGB")
    image.thumbnail((MAX_SIDE, MAX_SIDE))
    return image.quantize(method=Image.Quantize.FASTOCTREE)
