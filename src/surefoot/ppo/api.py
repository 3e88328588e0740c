"""`surefoot.train`."""

from surefoot.base.paths import StrPath
from surefoot.core.optimizers import UserOptimizer
from surefoot.core.trees import ModuleLike
from surefoot.envs.factory import EnvLike
from surefoot.ppo.config import PPOConfig
from surefoot.ppo.policy import Policy
from surefoot.ppo.spec import Kwargs, PPOSpec
from surefoot.ppo.training import METHOD
from surefoot.runs.launch import CallbackLike


def train(
    env: EnvLike,
    steps: int | None = None,
    seed: int = 0,
    out: StrPath | None = None,
    config: PPOConfig | None = None,
    init: Policy | StrPath | None = None,
    eval_env: EnvLike | None = None,
    *,
    env_kwargs: Kwargs | None = None,
    eval_env_kwargs: Kwargs | None = None,
    network: ModuleLike | str | None = None,
    optimizer: UserOptimizer | str | None = None,
    curiosity_model: ModuleLike | str | None = None,
    callback: CallbackLike | None = None,
    progress: bool = True,
) -> Policy:
    """Train a policy with PPO, and return it as it is after the last update.

    Args:
        env: A Gymnasium id, `file.py:name`, `package.module:name`, a factory, or an
            environment instance: single, vector or compiled.
        steps: Environment steps, rounded up to whole rollouts. By default the preset's, or 200,000.
        seed: One seed gives one result on a CPU.
        out: A new or empty folder for the run. Without one, nothing is written.
        config: Taken whole. Without one, a known task gets its preset and any other the defaults.
        init: A policy, or the path of one, whose weights and statistics to start from.
        eval_env: Where periodic evaluation runs, if not in copies of `env`.
        env_kwargs: Keyword arguments for making `env`.
        eval_env_kwargs: The same for `eval_env`; given alone, for evaluation's copies of `env`.
        network: Your own Equinox module, or a function `(inputs, outputs, key)` that builds one.
        optimizer: An Optax optimiser, or a function from a learning rate to one.
        curiosity_model: Your own intrinsic reward model, or a function that builds one.
        callback: Called as `callback(metrics, policy)` after each update; True stops the run.
            It may also be a name, `file.py:name`, or a list of callbacks.
        progress: Whether to show progress and notices on stderr.
    """
    spec, inputs = PPOSpec.of(
        env,
        env_kwargs=env_kwargs,
        eval_env=eval_env,
        eval_env_kwargs=eval_env_kwargs,
        steps=steps,
        seed=seed,
        config=config,
        init=init,
        network=network,
        optimizer=optimizer,
        curiosity_model=curiosity_model,
    )
    return METHOD.start(spec, out, callback=callback, progress=progress, **inputs).value
