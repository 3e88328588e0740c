"""An episode as a GIF."""

import contextlib
import io
import os
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from PIL import Image

from surefoot.base.errors import InputError, MissingExtraError
from surefoot.base.extras import missing_extra
from surefoot.envs.local import LocalPool
from surefoot.envs.recipe import Recipe, as_gymnasium
from surefoot.ppo.evaluation import play, policy_player, recipe_for
from surefoot.ppo.policy import Policy
from surefoot.runs.files import replace_file

MAX_FRAMES = 1000
MAX_SIDE = 480
MAX_FPS = 30


def save_video(policy: Policy, recipe: Recipe, path: Path, *, seed: int) -> None:
    """Film the first episode that `evaluate` plays with this seed, up to `MAX_FRAMES` frames."""
    # Or SDL, which draws Gymnasium's classic tasks, prints errors where there is no screen.
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    blueprint, frames = policy.agent.blueprint, []
    with contextlib.closing(_filmable(recipe_for(blueprint, recipe))) as env:
        pool = LocalPool([env], blueprint.pool_options)
        blueprint.check_fits(pool.observations, pool.actions, recipe.label)
        fps = env.metadata.get("render_fps") or MAX_FPS
        stride, player, steps = int(np.ceil(fps / MAX_FPS)), policy_player(policy, pool), 0

        def filmed(*seen: Any) -> Any:
            nonlocal steps
            if steps % stride == 0:
                frames.append(_frame(env, recipe.label))
            steps += 1
            return player(*seen)

        play(filmed, pool, recipe.label, 1, seed, MAX_FRAMES * stride)
    gif = io.BytesIO()
    duration = round(1000 * stride / fps)
    frames[0].save(gif, "GIF", save_all=True, append_images=frames[1:], duration=duration, loop=0)
    replace_file(path, gif.getvalue())


def _filmable(recipe: Recipe) -> gymnasium.Env[Any, Any]:
    try:
        made = recipe.make(0, render_mode="rgb_array")
    except MissingExtraError:
        raise
    except InputError:  # It takes no render_mode, but may set its own.
        made = recipe.make(0)
    env = as_gymnasium(made)
    if not isinstance(env, gymnasium.Env) or env.render_mode != "rgb_array":
        env.close()
        raise InputError(
            f"{recipe.label} cannot be filmed: it must be a single environment that takes "
            "render_mode='rgb_array'."
        )
    return env


def _frame(env: gymnasium.Env[Any, Any], label: str) -> Image.Image:
    try:
        pixels = env.render()
    except gymnasium.error.DependencyNotInstalled as error:
        raise missing_extra("video", f"Filming {label}") from error
    except Exception as error:
        error.add_note("On a machine with no screen, MuJoCo needs MUJOCO_GL=egl or osmesa.")
        raise
    if np.ndim(pixels) not in (2, 3):  # type: ignore[arg-type]
        raise InputError(f"{label} cannot be filmed: its render() gave {pixels!r}, not an image.")
    image = Image.fromarray(np.asarray(pixels, np.uint8)).convert("RGB")
    image.thumbnail((MAX_SIDE, MAX_SIDE))
    return image.quantize(method=Image.Quantize.FASTOCTREE)
