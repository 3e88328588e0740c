"""All that defines a PPO run, and its form in `run.json`."""

import dataclasses
import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from surefoot.base.arguments import arguments_from_json
from surefoot.base.checks import check_names
from surefoot.base.errors import InputError
from surefoot.base.user_code import UNNAMED, code_name, recorded
from surefoot.envs.factory import EnvFactory, EnvLike, is_instance
from surefoot.ppo.config import PPOConfig
from surefoot.runs.folder import RECORD, Record, read_record

KIND = "ppo"
_KEYS = {
    "env",
    "eval_env",
    "seed",
    "steps",
    "config",
    "backend",
    "network",
    "optimizer",
    "curiosity_model",
    "init",
    "versions",
}


@dataclass(frozen=True, kw_only=True)
class Job:
    env: EnvFactory
    eval_env: EnvFactory | None = None
    seed: int = 0
    steps: int | None = None
    config: PPOConfig | None = None
    network: Any = None
    optimizer: Any = None
    curiosity_model: Any = None
    init: Any = None
    """A policy, or the path of one."""

    def to_record(
        self, *, steps: int, config: PPOConfig, backend: str, custom_network: bool
    ) -> Record:
        """The record, given what the trainer settled."""
        return {
            "kind": KIND,
            "env": self.env.to_json(),
            "eval_env": self.eval_env and self.eval_env.to_json(),
            "seed": int(self.seed),
            "steps": steps,
            "backend": backend,
            "network": (code_name(self.network) or UNNAMED) if custom_network else None,
            "optimizer": code_name(self.optimizer),
            "curiosity_model": code_name(self.curiosity_model),
            "init": None if self.init is None else str(self.init),
            "config": dataclasses.asdict(config),
        }

    def amend(self, record: Record) -> Record:
        """`record` with the new total and the names of any stand-ins, such as a moved file."""
        recipes = {"env": self.env, "eval_env": self.eval_env}
        code = {key: getattr(self, key) for key in ("network", "optimizer", "curiosity_model")}
        return record | {"steps": self.steps} | stand_ins(record, recipes, code)

    @classmethod
    def from_record(
        cls,
        record: Record,
        *,
        env: EnvLike | None = None,
        eval_env: EnvLike | None = None,
        env_kwargs: Any = None,
        eval_env_kwargs: Any = None,
        network: Any = None,
        optimizer: Any = None,
        curiosity_model: Any = None,
    ) -> Self:
        """The job again. The arguments stand in for what the record names, or could not name."""
        check_names(record["config"], PPOConfig.names(), where=f"The config in {RECORD}")
        evaluates = eval_env is not None or record["eval_env"] is not None
        return cls(
            env=recorded_env(record["env"], env, env_kwargs, "env"),
            eval_env=recorded_env(record["eval_env"], eval_env, eval_env_kwargs, "eval_env")
            if evaluates
            else None,
            seed=record["seed"],
            steps=record["steps"],
            config=PPOConfig(**record["config"] | {"backend": record["backend"]}),
            network=recorded(record["network"], network, "network"),
            optimizer=recorded(record["optimizer"], optimizer, "optimizer"),
            curiosity_model=recorded(record["curiosity_model"], curiosity_model, "curiosity_model"),
        )


def read_job_record(path: Path) -> Record:
    return read_record(path, _KEYS)


def stand_ins(
    record: Record, recipes: dict[str, EnvFactory | None], code: dict[str, Any]
) -> Record:
    """The entries of `record` that change for those of them that have a name."""
    found: Record = {k: name for k, each in code.items() if (name := code_name(each)) != UNNAMED}
    for key, env_factory in recipes.items():
        if env_factory and env_factory.name:
            same = env_factory.name == (record[key] or {}).get("name")
            found[key] = env_factory.to_json() | ({"label": record[key]["label"]} if same else {})
    return found


def recorded_env(
    saved: Record | None, given: EnvLike | None, kwargs: Any, argument: str
) -> EnvFactory:
    """`given` and `kwargs`, or else what the run recorded for them."""
    saved = saved or {"name": None, "kwargs": {}}
    env = recorded(saved["name"] or UNNAMED, given, argument)
    complete = is_instance(env) or (
        inspect.isfunction(env) and not inspect.signature(env).parameters
    )
    if kwargs is None and not complete:
        if saved["kwargs"] is None:
            raise InputError(
                f"This run's {argument}_kwargs held objects that cannot be saved. Pass them again."
            )
        kwargs = arguments_from_json(saved["kwargs"])
    return EnvFactory.of(env, kwargs)


def evaluation_recipe(
    env: EnvLike, env_kwargs: Any, eval_env: EnvLike | None, eval_kwargs: Any
) -> EnvFactory | None:
    """Where evaluation plays; None for copies of the training environment."""
    if eval_env is not None and (eval_env is not env or eval_kwargs or env_kwargs):
        return EnvFactory.of(eval_env, eval_kwargs)
    return EnvFactory.of(env, {**(env_kwargs or {}), **eval_kwargs}) if eval_kwargs else None
