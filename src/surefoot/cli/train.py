"""`surefoot train`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro

from surefoot.base.checks import convert_fields
from surefoot.base.config_file import parse_pairs
from surefoot.cli.common import (
    Count,
    Group,
    Output,
    Pairs,
    chosen_wrappers,
    parse_as,
    read_settings,
)
from surefoot.cli.training import PolicyCommand, Training, refuse_flags_in_grid
from surefoot.ppo.config import PPOConfig
from surefoot.ppo.presets import preset_or_defaults
from surefoot.ppo.spec import PPOSpec


@dataclass(frozen=True, kw_only=True)
class Settings(PPOConfig):
    """Flags win over --config, and that over the task's preset, and that over these defaults."""

    eval_every: Count = None
    """The number of steps between evaluations; if unset, a tenth of the run or 20,000 if more."""

    def __post_init__(self) -> None:
        """Unchecked, since only preset, file and flags together need to make sense."""


@dataclass(frozen=True, kw_only=True)
class PPOCommand(PolicyCommand):
    """The flags that `train` and `tune` share."""

    env: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="ENV")]
    """A Gymnasium id, gymnax/NAME, brax/NAME, file.py:name or package.module:name."""
    steps: Count = None
    """The number of environment steps, such as 500k. The default is the preset's, or 200k."""
    config: Path | None = None
    """A TOML file of PPO settings. It may also hold steps, seed, wrappers and [env_kwargs]."""
    eval_env: str | None = None
    """Another environment for periodic evaluation."""
    eval_env_kwargs: Pairs = ()
    """Keyword arguments for evaluation's environment."""
    curiosity_model: str | None = None
    """Your own model of an intrinsic reward, as file.py:name."""
    ppo: Group[Settings] = Settings()
    file_kwargs: tyro.conf.Suppress[dict[str, Any] | None] = None

    def spec(self, config: PPOConfig) -> tuple[PPOSpec, dict[str, Any]]:
        return PPOSpec.of(
            self.env,
            env_kwargs=(self.file_kwargs or {}) | parse_pairs(self.env_kwargs),
            wrappers=chosen_wrappers(self.wrapper, self.file_wrappers),
            eval_env=self.eval_env,
            eval_env_kwargs=parse_pairs(self.eval_env_kwargs),
            steps=self.steps,
            seed=self.seed,
            config=config,
            init=self.init,
            network=self.network,
            optimizer=self.optimizer,
            curiosity_model=self.curiosity_model,
        )


@dataclass(frozen=True, kw_only=True)
class Train(PPOCommand, Training):
    """Train a policy with PPO."""

    def run(self) -> Output:
        return self.train(PPOConfig, self.ppo, self.spec)


def parse(arguments: Sequence[str]) -> Train:
    """Once to learn the task and the config file, and again with those as the defaults."""
    first = parse_as(Train, "train", arguments)
    refuse_flags_in_grid(first, arguments)
    return parse_as(Train, "train", arguments, default=Train(**read_defaults(first, {})[0]))


def read_defaults(
    command: PPOCommand, least: dict[str, int], *tables: str
) -> tuple[dict[str, Any], list[str]]:
    """The command's fields as its preset and config file set them; and the file's PPO settings.

    The file may have more counts, each with its `least` value, and more `tables`.
    """
    names, least = [*PPOConfig.names(), "wrappers"], {"steps": 1, "seed": 0} | least
    file, counts, found = read_settings(command.config, names, least, "env_kwargs", *tables)
    fields = {"file_wrappers": file.pop("wrappers", None), "file_kwargs": found.pop("env_kwargs")}
    fields |= {f"file_{name}": table for name, table in found.items()}
    settings = Settings(**preset_or_defaults(command.env).settings | file)
    convert_fields(settings)
    return fields | counts | {"env": command.env, "ppo": settings}, list(file)
