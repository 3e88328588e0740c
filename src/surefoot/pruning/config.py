"""The hyperparameters of pruning. Each is also a flag."""

from dataclasses import dataclass
from typing import Annotated, Literal

from surefoot.base.checks import NonNegative, Positive, PositiveInt, Range, require
from surefoot.base.errors import InputError
from surefoot.runs.config import RunConfig

Search = Literal["auto", "agent", "sensitivity", "uniform", "lamp", "random", "minimize"]


@dataclass(frozen=True, kw_only=True)
class PruneConfig(RunConfig):
    """The budget, and how to reach it."""

    params: Annotated[float, Range(above=0, example=0.5)] | None = None
    """The most parameters to keep, as a fraction up to 1 or as a count."""
    macs: Annotated[float, Range(above=0, example=0.5)] | None = None
    """The most multiply-accumulates for one sample, as a fraction up to 1 or as a count."""
    cost_share: Annotated[float, Range(above=0, at_most=1, example=0.5)] | None = None
    """The limit on your own cost function, as a fraction of the dense model's cost."""
    cost_limit: Annotated[float, Range(above=0, example=0.5)] | None = None
    """The limit on your own cost function, in that function's unit."""
    speedup: Annotated[float, Range(above=1, example=1.5)] | None = None
    """How many times as fast the pruned model must be, in onnxruntime on this machine."""
    max_drop: Annotated[float, Range(above=0, example=0.01)] | None = None
    """Find the smallest model whose score falls by at most this; for perplexity, a fraction."""
    hf_compatible: bool = False
    """Choose only shapes that a Hugging Face model's config can state, so transformers loads it."""
    structures: tuple[Literal["channels", "heads", "blocks"], ...] = ("channels", "heads", "blocks")
    """What may be removed. The units of a transformer's MLPs count as channels."""
    metric: Literal[
        "auto", "accuracy", "agreement", "token-accuracy", "perplexity", "cosine", "fidelity"
    ] = "auto"
    """The built-in measure to report. By default it is chosen from the outputs and the labels."""
    seconds: Positive = 300.0
    """The time limit, in seconds, for everything except fine-tuning."""
    finetune_seconds: NonNegative = 0.0
    """How many seconds to fine-tune the pruned model, by distillation from the dense one."""
    search: Search = "auto"
    """How widths are chosen. By default the agent gets any spare time, else sensitivity."""
    importance: Literal["reconstruction", "magnitude", "taylor"] = "reconstruction"
    """The importance criterion that chooses which channels of a group are kept."""
    repair: Literal["least-squares", "batchnorm", "none"] = "least-squares"
    """Recover accuracy by least-squares reconstruction or by BatchNorm re-estimation."""
    round_to: Annotated[int, Range(at_least=1, example=8)] | None = None
    """Widths are multiples of this. It defaults to 1 for params alone, and otherwise up to 16."""
    min_ratio: Annotated[float, Range(at_least=0, below=1, example=0.1)] | None = None
    """The least fraction that a group keeps: by default 0.1, or 0.01 for heads and MLP units."""
    held_out: Annotated[float, Range(above=0, below=1)] = 0.2
    """The fraction of the data that is held out for the report, if there is no validation data."""
    curve: Annotated[int, Range(at_least=0, at_most=20)] = 4
    """How many other model sizes to evaluate for the curve of accuracy against size."""
    candidates: PositiveInt = 200
    """The most sets of widths that the search evaluates, if time allows."""
    agent_updates: PositiveInt = 400
    """The most PPO updates of the search agent, if time allows."""
    learning_rate: Annotated[float, Range(above=0, example=0.005)] | None = None
    """Fine-tuning's peak rate, relative to each filter's norm: 0.005, or 0.001 with attention."""
    augment: bool = True
    """Augment images in fine-tuning by shifts, flips and mixup, unless you give your own loss."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value in {"params": self.params, "macs": self.macs}.items():
            rule = "be a fraction up to 1, or a whole count"
            require(value is None or value <= 1 or value % 1 == 0, name, value, rule, 0.5)
        require(bool(self.structures), "structures", (), "hold one or more", ("channels",))
        if not (self.params or self.macs or self.speedup or self.max_drop or self.limits_cost):
            raise InputError(
                "There is no budget. Give params, macs, speedup or max_drop, such as params=0.5."
            )

    @property
    def limits_cost(self) -> bool:
        return bool(self.cost_share or self.cost_limit)
