"""All that defines a meta-training run, and its form in `run.json`."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from surefoot.base.arguments import arguments_from_json
from surefoot.base.checks import check_names, whole_number
from surefoot.base.errors import InputError
from surefoot.base.user_code import UNNAMED, code_name, recorded
from surefoot.envs.factory import EnvLike
from surefoot.envs.task_distribution import Task, TaskDistribution
from surefoot.meta.config import MetaConfig
from surefoot.meta.presets import preset_or_defaults
from surefoot.ppo.job import recorded_env, stand_ins
from surefoot.runs.folder import RECORD, Record, read_record

KIND = "meta"
_KEYS = "env vary seed iterations steps config backend network optimizer init versions"


@dataclass(frozen=True, kw_only=True)
class MetaJob:
    family: TaskDistribution
    config: MetaConfig
    seed: int
    iterations: int | None
    steps: int | None
    """The run's length is given by one of these two."""
    network: Any = None
    optimizer: Any = None
    init: Any = None
    """A policy, or the path of one."""

    @classmethod
    def of(
        cls,
        family: TaskDistribution,
        config: Any,
        seed: Any,
        iterations: Any,
        steps: Any,
        **own: Any,
    ) -> Self:
        """The arguments checked, with the family's preset for those that are None."""
        preset = preset_or_defaults(family.env_factory.task)
        config = MetaConfig(**preset.settings) if config is None else config
        if not isinstance(config, MetaConfig):
            raise InputError(f"config={config!r:.200} must be a surefoot.MetaConfig.")
        seed = whole_number("seed", seed, least=0)
        job = cls(family=family, config=config, seed=seed, iterations=preset.iterations, steps=None)
        return dataclasses.replace(job, **own).lasting(iterations, steps)

    def lasting(self, iterations: Any, steps: Any) -> Self:
        """With this length instead, if one is given."""
        if iterations is not None and steps is not None:
            raise InputError("iterations and steps each set the run's length. Give only one.")
        if iterations is None and steps is None:
            return self
        return dataclasses.replace(
            self,
            iterations=None
            if iterations is None
            else whole_number("iterations", iterations, least=1),
            steps=None if steps is None else whole_number("steps", steps, least=1),
        )

    @property
    def unit(self) -> str:
        return "steps" if self.iterations is None else "iterations"

    @property
    def total(self) -> int:
        return int(getattr(self, self.unit))

    def done(self, iterations: int, steps: int) -> int:
        return steps if self.iterations is None else iterations

    def to_record(self, *, backend: str, custom_network: bool) -> Record:
        return {
            "kind": KIND,
            "env": self.family.env_factory.to_json(),
            "vary": self.family.vary,
            "seed": self.seed,
            "iterations": self.iterations,
            "steps": self.steps,
            "backend": backend,
            "network": (code_name(self.network) or UNNAMED) if custom_network else None,
            "optimizer": code_name(self.optimizer),
            "init": None if self.init is None else str(self.init),
            "config": dataclasses.asdict(self.config),
        }

    def amend(self, record: Record) -> Record:
        """`record` with the new length and the names of any stand-ins, such as a moved file."""
        code = {"network": self.network, "optimizer": self.optimizer}
        length = {"iterations": self.iterations, "steps": self.steps}
        return record | length | stand_ins(record, {"env": self.family.env_factory}, code)

    @classmethod
    def from_record(
        cls, record: Record, env: EnvLike | None, env_kwargs: Any, network: Any, optimizer: Any
    ) -> Self:
        """The job again. The arguments stand in for what the record names, or could not name."""
        check_names(record["config"], MetaConfig.names(), where=f"The config in {RECORD}")
        return cls(
            family=recorded_family(record, env, env_kwargs),
            config=MetaConfig(**record["config"] | {"backend": record["backend"]}),
            seed=record["seed"],
            iterations=record["iterations"],
            steps=record["steps"],
            network=recorded(record["network"], network, "network"),
            optimizer=recorded(record["optimizer"], optimizer, "optimizer"),
        )


def read_meta_record(path: Path) -> Record:
    return read_record(path, _KEYS.split())


def recorded_family(record: Record, env: Any = None, env_kwargs: Any = None) -> TaskDistribution:
    """The environment of a run of any kind, with the ranges that it varied."""
    env_factory = recorded_env(record["env"], TaskDistribution.resolve_id(env), env_kwargs, "env")
    return TaskDistribution.of(env_factory, vary=record.get("vary"))


def recorded_task(record: Record) -> Task:
    """The task that a run adapted to; None for any other kind of run."""
    saved = record.get("task", {"task": None})
    if saved is None:
        raise InputError("This run's task held objects that cannot be saved. Add --env.")
    return arguments_from_json(saved)["task"]
