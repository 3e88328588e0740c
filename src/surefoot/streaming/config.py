"""The settings of the simulated player, and those of training. Each is also a flag."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from surefoot.base.checks import (
    Config,
    Fraction,
    Positive,
    Range,
    Seconds,
    check_names,
    require,
)


@dataclass(frozen=True, kw_only=True)
class PlayerConfig(Config):
    """How the player behaves, and how a playback is scored."""

    qoe: Literal["linear", "log", "vmaf"] = "linear"
    """What a chunk earns: its bitrate, the log of that over the lowest, or its VMAF."""
    stall_weight: Annotated[float, Range(above=0, at_most=1_000_000, example=4.3)] | None = None
    """The cost of a second's stall. By default 4.3, 2.66 or 28.8."""
    switch_weight: Annotated[float, Range(at_least=0, at_most=1_000_000)] = 1.0
    """Multiplies the cost of a change in quality."""
    round_trip: Annotated[float, Range(at_least=0, at_most=1_000_000)] = 0.08
    """Seconds added to each download."""
    buffer_cap: Annotated[float, Range(above=0, at_most=1_000_000)] = 60.0
    """With more seconds than this in its buffer, the player waits."""
    sleep_quantum: Annotated[float, Range(above=0, at_most=1_000_000)] = 0.5
    """It waits in multiples of this."""
    payload: Annotated[float, Range(above=0, at_most=1)] = 0.95
    """The share of the bandwidth that carries video."""
    first_level: Annotated[int, Range(at_least=0, at_most=1_000_000)] = 1
    """Of the first chunk, which no controller chooses and no score counts."""

    @classmethod
    def of(cls, given: Any) -> Self:
        """From one of these, a mapping of settings, or None."""
        if isinstance(given, cls):
            return given
        require(
            isinstance(given, Mapping | None), "player", given, "be a PlayerConfig", {"qoe": "log"}
        )
        check_names(given or {}, cls.names(), where="player")
        return cls(**given or {})

    def __post_init__(self) -> None:
        super().__post_init__()
        cap = self.buffer_cap
        require(cap >= self.sleep_quantum, "buffer_cap", cap, "be at least sleep_quantum", 60)


@dataclass(frozen=True, kw_only=True)
class StreamConfig(Config):
    """Settings of training a controller."""

    network: Literal["dense", "classic"] = "dense"
    """Dense layers on logarithmic features, or Pensieve's observation and convolutions."""
    hidden_sizes: tuple[Annotated[int, Range(at_least=1, at_most=4_096)], ...] = (128, 64)
    """Widths of the dense network."""
    playbacks: Annotated[int, Range(at_least=1, at_most=65_536)] = 256
    """In each update."""
    group: Annotated[int, Range(at_least=1, at_most=65_536)] = 8
    """This many playbacks share a trace, and each is judged against the others."""
    epochs: Annotated[int, Range(at_least=1, at_most=65_536)] = 2
    """Passes over each update's playbacks."""
    minibatches: Annotated[int, Range(at_least=1, at_most=65_536)] = 8
    """In each pass."""
    learning_rate: Positive = 3e-3
    """Adam's. It falls to 0 over the run."""
    clip: Positive = 0.2
    """How far the probability ratio may move from 1 and still gain."""
    dual_clip: Annotated[float, Range(above=1)] | None = 3.0
    """Cap on the ratio where the advantage is negative."""
    gamma: Fraction = 0.99
    """Discount."""
    gae_lambda: Fraction | None = None
    """From 0 (trust the critic) to 1 (trust the rewards). If unset, 1 for one video, or else
    0.9."""
    longest_stall: Positive = 6.0
    """In training, a chunk's stall counts up to this many seconds; more if stalls are cheap."""
    jitter: Fraction = 0.15
    """In training, bandwidth and time are rescaled by factors with this spread."""
    rescaled: Fraction = 0.1
    """The share of training playbacks whose trace is moved to a random rung of the ladder."""
    validation: Annotated[float, Range(at_least=0, below=1)] = 0.15
    """The share of the traces that is held out, to pick the best policy."""
    meta: bool = False
    """Spend the last fifth of the steps on MAML, so that the policy adapts sooner."""
    tasks: tuple[str, ...] = ()
    """For meta: folders, clusters, or patterns in the traces' names. By default folders, if there
    are several."""
    max_seconds: Seconds | None = None
    """Shorten the run, and its schedules, to fit this time."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("group", "minibatches"):
            value = getattr(self, name)
            require(
                self.playbacks % value == 0, name, value, f"divide playbacks={self.playbacks}", 1
            )
        require(self.meta or not self.tasks, "meta", False, "be set for tasks to apply", True)
