"""`surefoot train`."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro

from surefoot.base.checks import convert_fields, whole_number
from surefoot.cli.common import Count, Output, Pairs, keywords, parse_as, read_settings
from surefoot.cli.seeds import Training
from surefoot.envs.factory import EnvFactory
from surefoot.ppo.config import PPOConfig
from surefoot.ppo.job import Job, evaluation_recipe
from surefoot.ppo.presets import preset_or_defaults


@dataclass(frozen=True, kw_only=True)
class Settings(PPOConfig):
    """Flags win over --config, and that over the task's preset, and that over these defaults."""

    eval_every: Count = None
    """Steps between evaluations; if unset, a tenth of the run but at least 20,000."""

    def __post_init__(self) -> None:
        """Unchecked, since only preset, file and flags together need to make sense."""


@dataclass(frozen=True, kw_only=True)
class Train(Training):
    """Train a policy with PPO."""

    env: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="ENV")]
    """A Gymnasium id, file.py:name or package.module:name."""
    steps: Count = None
    """Environment steps, such as 500k. By default the preset's, or 200k."""
    config: Path | None = None
    """A TOML file of PPO settings. It may also hold steps, seed and an [env_kwargs] table."""
    eval_env: str | None = None
    """Another environment for periodic evaluation."""
    eval_env_kwargs: Pairs = ()
    """Keyword arguments for evaluation's environment."""
    curiosity_model: str | None = None
    """Your own source of a curiosity bonus, as file.py:name."""
    ppo: Annotated[Settings, tyro.conf.arg(prefix_name=False), tyro.conf.OmitArgPrefixes] = (
        Settings()
    )
    file_kwargs: tyro.conf.Suppress[Any] = None

    def run(self) -> Output:
        kwargs = (self.file_kwargs or {}) | keywords(self.env_kwargs)
        job = Job(
            env=EnvFactory.of(self.env, kwargs),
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
        return self.train("ppo.training", job, job.env.label)


def parse(arguments: Sequence[str]) -> Train:
    """Once to learn the task and the config file, and again with those as the defaults."""
    first = parse_as(Train, "train", arguments)
    least = {"steps": 1, "seed": 0}
    file, counts, tables = read_settings(first.config, PPOConfig.names(), least, "env_kwargs")
    settings = Settings(**preset_or_defaults(first.env).settings | file)
    convert_fields(settings)
    default = Train(env=first.env, ppo=settings, file_kwargs=tables["env_kwargs"], **counts)  # type: ignore[arg-type]
    return parse_as(Train, "train", arguments, default=default)
