"""What `run.json` holds for a search of hyperparameters."""

import dataclasses
from typing import Any, ClassVar, Self

import msgspec

from surefoot.ppo.spec import PPOSpec
from surefoot.runs.grid import Settings
from surefoot.tuning.search_space import Variables

MAX_TRIALS = 1_000


class TuneSpec(PPOSpec, kw_only=True, frozen=True):
    """Its `config` is the baseline, on which each trial's settings are laid.

    But its `max_seconds` is for the whole search.
    """

    kind: ClassVar[str] = "tune"
    lengths: ClassVar[tuple[str, ...]] = ("trials",)

    trials: int
    confirm_seeds: int
    early_stopping: bool
    space: Variables
    """Empty for the default space, until the environment is known."""

    @classmethod
    def around(cls, base: PPOSpec, **fields: Any) -> Self:
        return cls(**msgspec.structs.asdict(base), **fields)

    def training(self, settings: Settings) -> PPOSpec:
        """One run, with these settings."""
        base = PPOSpec(**{name: getattr(self, name) for name in PPOSpec.__struct_fields__})
        config = dataclasses.replace(self.config, max_seconds=None, **settings)
        return base.replace(config=config, versions={})
