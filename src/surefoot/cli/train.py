"""`surefoot train`."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro

from surefoot.base.checks import convert_fields, whole_number
from surefoot.base.config_file import read_config_file
from surefoot.base.errors import InputError
from surefoot.cli.common import Command, Count, Output, Pairs, keywords, parse_as
from surefoot.cli.summary import one_run, several_runs
from surefoot.envs.recipe import Recipe
from surefoot.ppo.config import PPOConfig
from surefoot.ppo.job import Job, evaluation_recipe
from surefoot.ppo.presets import preset_or_defaults
from surefoot.runs.folder import check_vacant, vacant_path


@dataclass(frozen=True, kw_only=True)
class Settings(PPOConfig):
    """Flags win over --config, and that over the task's preset, and that over these defaults."""

    eval_every: Count = None
    """Steps between evaluations; if unset, a tenth of the run but at least 20,000."""

    def __post_init__(self) -> None:
        """Unchecked, since only preset, file and flags together need to make sense."""


@dataclass(frozen=True, kw_only=True)
class Train(Command):
    """Train a policy with PPO."""

    env: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="ENV")]
    """A Gymnasium id, file.py:name or package.module:name."""
    steps: Count = None
    """Environment steps, such as 500k. By default the preset's, or 200k."""
    seed: int = 0
    """One seed gives one result on a CPU."""
    seeds: int = 1
    """Train this many seeds, from --seed upward, each into OUT/seed-N."""
    out: Path | None = None
    """A new or empty folder for the run. By default runs/ENV-N."""
    config: Path | None = None
    """A TOML file of PPO settings. It may also hold steps, seed and an [env_kwargs] table."""
    init: Path | None = None
    """A run or a policy file to start from."""
    env_kwargs: Pairs = ()
    """Keyword arguments for making the environment."""
    eval_env: str | None = None
    """Another environment for periodic evaluation."""
    eval_env_kwargs: Pairs = ()
    """Keyword arguments for evaluation's environment."""
    network: str | None = None
    """Your own Equinox network, as file.py:name."""
    optimizer: str | None = None
    """An Optax optimiser or a function of the learning rate, such as optax:adamw."""
    curiosity_model: str | None = None
    """Your own source of a curiosity bonus, as file.py:name."""
    ppo: Annotated[Settings, tyro.conf.arg(prefix_name=False), tyro.conf.OmitArgPrefixes] = (
        Settings()
    )
    file_kwargs: tyro.conf.Suppress[Any] = None

    def run(self) -> Output:
        kwargs = (self.file_kwargs or {}) | keywords(self.env_kwargs)
        job = Job(
            env=Recipe.of(self.env, kwargs),
            eval_env=evaluation_recipe(
                self.env, kwargs, self.eval_env, keywords(self.eval_env_kwargs)
            ),
            seed=whole_number("seed", self.seed, least=0),
            steps=self.steps,
            config=PPOConfig(**dataclasses.asdict(self.ppo)),
            network=self.network,
            optimizer=self.optimizer,
            curiosity_model=self.curiosity_model,
            init=self.init,
        )
        seeds = range(job.seed, job.seed + whole_number("seeds", self.seeds, least=1))
        out = self.out or vacant_path(job.env.label)
        check_vacant(out)
        from surefoot.ppo import training

        if len(seeds) == 1:
            return one_run(training.start(job, out).summary)
        # Every folder first, so that `resume OUT` knows of the seeds that had not started.
        paths = [out / f"seed-{seed}" for seed in seeds]
        for seed, path in zip(seeds, paths, strict=True):
            training.prepare(dataclasses.replace(job, seed=seed), path)
        return several_runs(out, [training.proceed(path).summary for path in paths])


def parse(arguments: Sequence[str]) -> Train:
    """Once to learn the task and the config file, and again with those as the defaults."""
    first = parse_as(Train, "train", arguments)
    known = [*PPOConfig.names(), "steps", "seed", "env_kwargs"]
    file = read_config_file(first.config, known) if first.config else {}
    kwargs = file.pop("env_kwargs", {})
    if not isinstance(kwargs, dict):
        raise InputError(f"env_kwargs={kwargs!r} in {first.config} must be a table: [env_kwargs].")
    counts = {
        name: whole_number(name, file.pop(name), least=least)
        for name, least in (("steps", 1), ("seed", 0))
        if name in file
    }
    settings = Settings(**preset_or_defaults(first.env).settings | file)
    convert_fields(settings)
    default = Train(env=first.env, ppo=settings, file_kwargs=kwargs, **counts)  # type: ignore[arg-type]
    return parse_as(Train, "train", arguments, default=default)
