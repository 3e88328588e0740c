"""Playing whole episodes with a policy, to measure it."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from surefoot.base.checks import whole_number
from surefoot.base.errors import InputError
from surefoot.base.seeds import derive_seed, rng_for
from surefoot.envs.checks import StepChecker
from surefoot.envs.factory import EnvFactory, EnvLike
from surefoot.envs.make import make_vec_env
from surefoot.envs.previous_step import add_previous_step, has_previous_step
from surefoot.envs.subproc_vec_env import WorkerConfig
from surefoot.envs.vec_env import VecEnv
from surefoot.ppo.agent_spec import AgentSpec
from surefoot.ppo.numpy_inference import make_actor
from surefoot.ppo.policy import Policy
from surefoot.runs.intervals import mean_and_margin

SUCCESS_KEYS = ("is_success", "success")

Player = Callable[[np.ndarray, Any, Any], tuple[np.ndarray, Any]]
"""From packed observations, masks and memory (None at first) to action rows and new memory."""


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
        """The share of episodes whose last `info` has a true `is_success` or `success`."""
        key = next((key for key in SUCCESS_KEYS if key in self.info), None)
        return None if key is None else float(np.mean([bool(i.get(key)) for i in self.infos]))

    @property
    def info(self) -> dict[str, float]:
        """The mean of each number in the last `info`, over the episodes that have it."""
        keys = dict.fromkeys(key for info in self.infos for key in info)
        return {key: float(np.mean([i[key] for i in self.infos if key in i])) for key in keys}

    def __repr__(self) -> str:
        low, high = self.interval
        spread = f"interval=({low:.6g}, {high:.6g}), episodes={len(self.returns)}"
        return f"Evaluation(mean_return={self.mean_return:.6g}, {spread})"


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
) -> Evaluation:
    """Play `episodes` episodes on the original environment, never on a compiled twin.

    An episode that has not ended by `max_steps` is cut. `baseline` plays random actions as well.
    """
    if not isinstance(policy, Policy):
        raise InputError(f"policy={policy!r} must be a Policy. Try surefoot.load(path).")
    episodes = whole_number("episodes", episodes, least=1)
    seed, max_steps = (
        whole_number("seed", seed, least=0),
        whole_number("max_steps", max_steps, least=1),
    )
    env_factory = EnvFactory.of(env, env_kwargs)
    with contextlib.closing(make_eval_env(policy.agent.spec, env_factory, range(1))) as pool:
        rng = rng_for(seed, "evaluation actions")
        player = policy_player(policy, pool, None if deterministic else rng)
        result = play(player, pool, env_factory.label, episodes, seed, max_steps)
        if not baseline:
            return result

        def flail(observation: np.ndarray, mask: Any, _: None) -> tuple[np.ndarray, None]:
            return pool.actions.draw_uniform(rng, len(observation), mask), None

        return dataclasses.replace(
            result, random=play(flail, pool, env_factory.label, episodes, seed, max_steps)
        )


def make_eval_env(
    spec: AgentSpec,
    env_factory: EnvFactory,
    indices: range,
    supervision: WorkerConfig | None = None,
) -> VecEnv:
    """A pool that policies of this shape can play in."""
    pool = make_vec_env(factory_for(spec, env_factory), indices, spec.vec_env_options, supervision)
    try:
        spec.check_fits(pool.observations, pool.actions, env_factory.label)
    except InputError:
        pool.close()
        raise
    return pool


def factory_for(spec: AgentSpec, env_factory: EnvFactory) -> EnvFactory:
    """`env_factory`, showing the previous action and reward if the policy sees those."""
    sees = has_previous_step(spec.observations.space)
    return dataclasses.replace(env_factory, wrapper=add_previous_step) if sees else env_factory


def policy_player(policy: Policy, pool: VecEnv, rng: np.random.Generator | None = None) -> Player:
    """Plays the likeliest actions; or, given `rng`, sampled ones."""
    actor, actions = make_actor(policy.agent), policy.agent.spec.actions
    translate = pool.actions.translator(actions)

    def player(observation: np.ndarray, mask: Any, memory: Any) -> tuple[np.ndarray, Any]:
        batch = (len(observation),)
        noise = actions.no_noise(batch) if rng is None else actions.draw_noise(rng, batch)
        memory = policy.agent.initial_carry(*batch) if memory is None else memory
        rows, memory = actor(observation, mask, memory, noise)
        # The environment must get what `predict` would give, clipped to its own bounds.
        return translate(rows), memory

    return player


def play(
    player: Player, pool: VecEnv, label: str, episodes: int, seed: int, max_steps: int
) -> Evaluation:
    """Rounds of one episode an environment. Taking those that end first would favour short ones."""
    checker = StepChecker(f"{label} in evaluation", pool.observations, pool.actions)
    played: list[tuple[float, int, dict[str, float] | None]] = []
    steps = 0
    while len(played) < episodes:
        view, memory = pool.reset(derive_seed(seed, "evaluation", len(played))), None
        checker.check_view(view, steps)
        count = min(pool.size, episodes - len(played))
        playing = np.arange(pool.size) < count
        returns, lengths, infos = np.zeros(pool.size), np.zeros(pool.size, int), {}
        while np.count_nonzero(playing):
            rows, memory = player(*view, memory)
            step = pool.step(rows)
            checker.check_step(step, steps)
            view, steps = step.view, steps + pool.size
            returns += playing * step.reward
            lengths += playing
            for index in np.flatnonzero(playing > step.valid).tolist():  # A crash: start over.
                returns[index] = lengths[index] = 0
                memory = None if memory is None else np.where(step.valid[:, None], memory, 0)
            for index, info in step.final_info.items():
                if playing[index]:
                    infos[index], playing[index] = info, False
            playing &= lengths < max_steps
        played += [(float(returns[i]), int(lengths[i]), infos.get(i)) for i in range(count)]
    totals, durations, lasts = map(list, zip(*played, strict=True))
    return Evaluation(totals, durations, [last or {} for last in lasts], cut=lasts.count(None))
