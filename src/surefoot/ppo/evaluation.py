"""Rolling out whole episodes with a policy, to measure it."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from surefoot.base.checks import whole_number
from surefoot.base.console import warn
from surefoot.base.errors import did_you_mean
from surefoot.base.seeds import derive_seed, rng_for
from surefoot.core.arrays import Array
from surefoot.envs.checks import StepChecker
from surefoot.envs.episodes import Episode, mean_entries, success_rate
from surefoot.envs.factory import EnvFactory, EnvLike
from surefoot.envs.make import make_vec_env
from surefoot.envs.packages import ATARI
from surefoot.envs.previous_step import add_previous_step, has_previous_step
from surefoot.envs.vec_env import VecEnv
from surefoot.envs.wrappers import Wrappers
from surefoot.ppo.agent_spec import AgentSpec
from surefoot.ppo.numpy_inference import make_actor
from surefoot.ppo.policy import NO_MASK, Policy, require_policy
from surefoot.ppo.rollout import carry_after
from surefoot.runs.intervals import mean_and_margin

RAW_ATARI_WIDTH = 160

PolicyFn = Callable[[np.ndarray, np.ndarray | None, Array | None], tuple[np.ndarray, Array | None]]
"""From packed observations, masks and carries (None at first) to actions and the next carries."""


@dataclass(frozen=True)
class Evaluation:
    """How a policy did, episode by episode."""

    returns: list[float]
    lengths: list[int]
    infos: list[dict[str, float]]
    """The numbers in each episode's last `info`."""
    cut: int
    """How many episodes had not ended by `max_steps`."""
    random: "Evaluation | None" = None
    """How uniformly random actions did from the same starts, if that was asked for."""

    @property
    def mean_return(self) -> float:
        return float(np.mean(self.returns))

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of `mean_return`."""
        mean, margin = mean_and_margin(self.returns)
        return float(mean - margin), float(mean + margin)

    @property
    def mean_length(self) -> float:
        return float(np.mean(self.lengths))

    @property
    def success_rate(self) -> float | None:
        """The fraction of episodes whose last `info` has a true `is_success` or `success`."""
        return success_rate(self.infos)

    @property
    def info(self) -> dict[str, float]:
        """The mean of each number in the last `info`, over the episodes that have it."""
        return mean_entries(self.infos)

    def __repr__(self) -> str:
        low, high = self.interval
        details = f"interval=({low:.6g}, {high:.6g}), episodes={len(self.returns)}"
        if self.success_rate is not None:
            details += f", success_rate={self.success_rate:.3g}"
        return f"Evaluation(mean_return={self.mean_return:.6g}, {details})"


def evaluate(
    policy: Policy,
    env: EnvLike | EnvFactory,
    episodes: int = 20,
    *,
    seed: int = 0,
    deterministic: bool = True,
    baseline: bool = False,
    max_steps: int = 10_000,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Wrappers | None = None,
) -> Evaluation:
    """Roll out `episodes` episodes on the original environment, never on its JAX implementation.

    An episode that has not ended by `max_steps` is cut. `baseline` also rolls out random actions.
    `wrappers` should be those of training. Returns are those of `info["episode"]`, if it is there.
    """
    require_policy(policy)
    episodes = whole_number("episodes", episodes, least=1)
    seed, max_steps = (
        whole_number("seed", seed, least=0),
        whole_number("max_steps", max_steps, least=1),
    )
    spec = policy.agent.spec
    factory = factory_for(spec, EnvFactory.of(env, env_kwargs, wrappers))
    with contextlib.closing(make_vec_env(factory, range(1), spec.vec_env_options)) as envs:
        spec.check_fits(envs.observations, envs.actions, factory.label)
        rng = rng_for(seed, "evaluation actions")
        act = policy_fn(policy, envs, None if deterministic else rng)
        result = run_episodes(act, envs, factory.label, episodes, seed, max_steps)
        if not baseline:
            return result

        def random_policy(
            observation: np.ndarray, mask: np.ndarray | None, _: object
        ) -> tuple[np.ndarray, None]:
            allowed: Any = spec.full_mask(observation, mask)
            return envs.actions.draw_uniform(rng, len(observation), allowed), None

        return dataclasses.replace(
            result,
            random=run_episodes(random_policy, envs, factory.label, episodes, seed, max_steps),
        )


def factory_for(spec: AgentSpec, factory: EnvFactory) -> EnvFactory:
    """`factory`, showing raw Atari frames, or the previous step, if the policy sees those."""
    if factory.wrappers == (ATARI,) and RAW_ATARI_WIDTH in (spec.observations.space.shape or ()):
        factory = dataclasses.replace(factory, wrappers=())
    sees = has_previous_step(spec.observations.space)
    return dataclasses.replace(factory, wrapper=add_previous_step) if sees else factory


def policy_fn(policy: Policy, envs: VecEnv, rng: np.random.Generator | None = None) -> PolicyFn:
    """Takes deterministic actions; or, given `rng`, sampled ones."""
    actor, actions = make_actor(policy.agent), policy.agent.spec.actions
    needs_mask = policy.agent.spec.masked and not policy.agent.spec.mask_in_observation
    translate = envs.actions.translator(actions)

    def act(
        observation: np.ndarray, mask: Array | None, carry: Array | None
    ) -> tuple[np.ndarray, Array | None]:
        if mask is None and needs_mask:
            warn(f"{NO_MASK} This environment gives none.")
        batch = (len(observation),)
        noise = actions.zero_noise(batch) if rng is None else actions.draw_noise(rng, batch)
        carry = policy.agent.initial_carry(*batch) if carry is None else carry
        rows, carry = actor(observation, mask, carry, noise)
        # The environment must get what `predict` would give, clipped to its own bounds.
        return translate(rows), carry

    return act


def run_episodes(
    act: PolicyFn, envs: VecEnv, label: str, episodes: int, seed: int, max_steps: int
) -> Evaluation:
    """Rounds of one episode an environment. Taking those that end first would favour short ones."""
    checker = StepChecker(f"{label} in evaluation", envs.observations, envs.actions)
    finished: list[Episode] = []
    steps = cut = 0
    while len(finished) < episodes:
        obs, carry = envs.reset(derive_seed(seed, "evaluation", len(finished))), None
        checker.check_observation(obs, steps)
        count = min(envs.size, episodes - len(finished))
        running = np.arange(envs.size) < count
        returns, lengths = np.zeros(envs.size), np.zeros(envs.size, int)
        ended: dict[int, Episode] = {}
        just_done: Collection[int] = ()
        while np.count_nonzero(running):
            rows, carry = act(*obs, carry)
            step = envs.step(rows)
            checker.check_step(step, steps)
            obs, steps = step.obs, steps + envs.size
            returns += running * step.reward
            lengths += running & step.valid
            for index in np.flatnonzero(running > step.valid).tolist():
                if index not in just_done:  # Not an autoreset's filler, but a crash: start over.
                    returns[index] = lengths[index] = 0
            carry = carry_after(step, carry)
            for index, entries in (just_done := step.final_info).items():
                if running[index] and (
                    each := Episode.ended_by(entries, returns[index], lengths[index])
                ):
                    ended[index], running[index] = each, False
            running &= lengths < max_steps
        so_far = (Episode(float(returns[i]), int(lengths[i]), {}) for i in range(count))
        finished += [ended.get(index, each) for index, each in enumerate(so_far)]
        cut += count - len(ended)
    scores, durations, infos, _ = map(list, zip(*finished, strict=True))
    return Evaluation(scores, durations, infos, cut)


def evaluation_warnings(
    result: Evaluation, info_keys: tuple[str, ...], limit_name: str
) -> list[str]:
    """What the user should know before trusting `result`."""
    warnings = [
        f"No evaluation episode ended with a number under info[{key!r}]."
        f"{did_you_mean(key, map(str, result.info))}"
        for key in info_keys
        if key not in result.info
    ]
    if result.cut:
        warnings.append(
            f"Evaluation episodes were cut at {max(result.lengths):,} steps. Give the environment "
            f"a time limit, or raise {limit_name}."
        )
    return warnings
