"""Evaluation at intervals during training."""

import math
from collections.abc import Callable
from typing import Self

from surefoot.base.errors import did_you_mean
from surefoot.base.seeds import derive_seed
from surefoot.envs.compiled import CompiledEnv
from surefoot.envs.factory import EnvFactory
from surefoot.envs.subproc_vec_env import WorkerConfig
from surefoot.envs.vec_env import VecEnv
from surefoot.ppo.agent_spec import AgentSpec
from surefoot.ppo.config import PPOConfig
from surefoot.ppo.evaluation import Evaluation, make_eval_env, play, policy_player
from surefoot.ppo.policy import Policy
from surefoot.runs.metrics import Metrics

MIN_INTERVAL = 20_000


class Validator:
    """Plays the same episodes each time, in environments of its own, so training is undisturbed.

    `training` is the pool that training steps, if it has one. An environment that is in both is
    played only once training is over.
    """

    def __init__(
        self,
        env_factory: EnvFactory,
        spec: AgentSpec,
        config: PPOConfig,
        *,
        training: VecEnv | None,
        steps: int,
        seed: int,
        notify: Callable[[str], None],
    ) -> None:
        self._config, self._label, self._notify = config, env_factory.label, notify
        self._seed = derive_seed(seed, "validation")  # Not the episodes that `evaluate` plays.
        self._interval = config.eval_every or max(steps // 10, MIN_INTERVAL)
        self._warned: set[str] = set()
        self._pool: VecEnv | None = None
        single = not isinstance(env_factory.live, CompiledEnv | None)
        self._only_last = False
        if not config.eval_episodes:
            return
        rounds = math.ceil(config.eval_episodes / config.num_envs)
        indices = range(config.num_envs, config.num_envs + math.ceil(config.eval_episodes / rounds))
        workers = config.workers if training and not single else 0
        supervision = WorkerConfig(workers, config.step_timeout, config.worker_restarts, notify)
        self._pool = make_eval_env(spec, env_factory, indices, supervision)
        self._only_last = bool(training and training.identities & self._pool.identities)
        if self._only_last:
            notify(
                f"{env_factory.label} is the environment in training, so it is evaluated only at the "
                "end. Give a separate eval_env for more."
            )

    def due(self, before: int, after: int, *, last: bool) -> bool:
        """Whether the update that went from step `before` to step `after` is evaluated."""
        crossed = after // self._interval > before // self._interval
        return self.enabled and (last or (crossed and not self._only_last))

    @property
    def enabled(self) -> bool:
        return self._pool is not None

    def measure(self, policy: Policy) -> Metrics:
        assert self._pool is not None
        config, player = self._config, policy_player(policy, self._pool)
        result = play(
            player, self._pool, self._label, config.eval_episodes, self._seed, config.eval_max_steps
        )
        for warning in caveats(result, config.info_keys, "eval_max_steps"):
            if warning not in self._warned:
                self._warned.add(warning)
                self._notify(warning)
        row = {"eval_return": result.mean_return, "eval_length": result.mean_length}
        if result.success_rate is not None:
            row["eval_success_rate"] = result.success_rate
        return row | {f"eval_info/{k}": v for k, v in result.info.items() if k in config.info_keys}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool is not None:
            self._pool.close()


def caveats(result: Evaluation, info_keys: tuple[str, ...], limit_name: str) -> list[str]:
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
