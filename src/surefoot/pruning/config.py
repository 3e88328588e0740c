"""The settings of pruning. Each is also a flag."""

from dataclasses import dataclass
from typing import Annotated, Literal

from surefoot.base.checks import (
    Config,
    NonNegative,
    Positive,
    PositiveInt,
    Range,
    require,
)
from surefoot.base.errors import InputError


@dataclass(frozen=True, kw_only=True)
class PruneConfig(Config):
    """The budget, and how to reach it."""

    params: Annotated[float, Range(above=0, example=0.5)] | None = None
    """The most parameters to keep: a share up to 1, or a count."""
    macs: Annotated[float, Range(above=0, example=0.5)] | None = None
    """The most multiply-accumulates for one sample: a share up to 1, or a count."""
    cost_share: Annotated[float, Range(above=0, at_most=1, example=0.5)] | None = None
    """The most that your own cost may be, as a share of the dense model's."""
    cost_limit: Annotated[float, Range(above=0, example=0.5)] | None = None
    """The same limit, in your cost's own unit."""
    seconds: Positive = 300.0
    """About how long everything but fine-tuning may take."""
    finetune_seconds: NonNegative = 0.0
    """How long to train the result on the dense model's outputs."""
    search: Literal["agent", "uniform", "lamp", "random", "minimize"] = "agent"
    """What chooses the widths."""
    importance: Literal["reconstruction", "magnitude", "taylor"] = "reconstruction"
    """What chooses the channels that stay."""
    repair: Literal["least-squares", "batchnorm", "none"] = "least-squares"
    """What makes up for the channels that go."""
    round_to: Annotated[int, Range(at_least=1, example=8)] | None = None
    """Widths are multiples of this. By default 1 for params alone, and otherwise up to 16."""
    min_ratio: Annotated[float, Range(at_least=0, below=1)] = 0.1
    """The least share of its channels that any group keeps."""
    held_out: Annotated[float, Range(above=0, below=1)] = 0.2
    """The share of the data kept from the search, if no validation data is given."""
    curve: Annotated[int, Range(at_least=0, at_most=20)] = 4
    """How many other sizes to repair and score, for the size-against-accuracy curve."""
    candidates: PositiveInt = 200
    """The most allocations to repair and rank, if time allows."""
    agent_updates: PositiveInt = 400
    """The most PPO updates of the agent, if time allows."""
    learning_rate: Positive = 5e-3
    """In fine-tuning, the largest step as a share of each filter's length."""
    augment: bool = True
    """In fine-tuning, shift, mirror and blend images. Never with a loss of your own."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("params", "macs"):
            value = getattr(self, name)
            rule = "be a share up to 1, or a whole count"
            require(value is None or value <= 1 or value % 1 == 0, name, value, rule, 0.5)
        if not (self.params or self.macs or self.limits_cost):
            raise InputError("There is no budget. Give params or macs, such as params=0.5.")

    @property
    def limits_cost(self) -> bool:
        return bool(self.cost_share or self.cost_limit)
