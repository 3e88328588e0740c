"""The simulated player's settings and the training hyperparameters. Each is also a flag."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Annotated, Literal, Self

from surefoot.base.checks import Config, Fraction, Positive, Range, Seconds, check_names, require
from surefoot.runs.config import RunConfig

if TYPE_CHECKING:
    from surefoot.streaming.video import Video

STALL_WEIGHTS = {"linear": 4.3, "log": 2.66, "vmaf": 28.79591348}


@dataclass(frozen=True, kw_only=True)
class PlayerConfig(Config):
    """How the player behaves, and how a playback is scored."""

    qoe: Literal["linear", "log", "vmaf"] = "linear"
    """A chunk's quality is its bitrate, the log of its ratio to the lowest, or its VMAF."""
    stall_weight: Annotated[float, Range(above=0, at_most=1_000_000, example=4.3)] | None = None
    """The penalty for a second of rebuffering (stall). The default is 4.3 for the linear QoE,
    2.66 for log and 28.8 for vmaf."""
    switch_weight: Annotated[float, Range(at_least=0, at_most=1_000_000)] = 1.0
    """This multiplies the penalty for a change in quality."""
    round_trip: Annotated[float, Range(at_least=0, at_most=1_000_000)] = 0.08
    """The round-trip time in seconds, which is added to each download."""
    buffer_cap: Annotated[float, Range(above=0, at_most=1_000_000)] = 60.0
    """The player waits when its buffer holds more seconds of video than this."""
    sleep_quantum: Annotated[float, Range(above=0, at_most=1_000_000)] = 0.5
    """The player waits in multiples of this many seconds."""
    payload: Annotated[float, Range(above=0, at_most=1)] = 0.95
    """The fraction of the bandwidth that carries video."""
    first_level: Annotated[int, Range(at_least=0, at_most=1_000_000)] = 1
    """The level of the first chunk, which no controller chooses and no score counts."""
    client: Literal["pensieve", "hls.js", "dash.js"] | None = None
    """Whose way of downloading is simulated. The default is dash.js for a DASH or HLS video, and
    Pensieve's simulator for any other."""
    abandonment: bool = True
    """Whether hls.js or dash.js gives up a slow download for a lower level."""
    known_sizes: bool | None = None
    """Whether a controller sees the next chunk's true sizes, or only what the bitrates imply. By
    default it sees them in Pensieve's simulator alone."""
    audio: Annotated[float, Range(at_least=0, at_most=1000, example=0.128)] | None = None
    """The Mbit/s of a separate audio track. The default is the manifest's, or else 0."""

    @classmethod
    def of(cls, given: object) -> Self:
        """Accept a `PlayerConfig`, a mapping of its settings, or None for the defaults."""
        if isinstance(given, cls):
            return given
        valid = isinstance(given, Mapping | None)
        require(valid, "player", given, "be a PlayerConfig", {"qoe": "log"})
        settings = given if isinstance(given, Mapping) else {}
        check_names(settings, cls.names(), where="player")
        return cls(**settings)

    def changed(self, given: object) -> Self:
        """`given` if it is a `PlayerConfig`; or else this one, with any settings that it maps."""
        if isinstance(given, Mapping | None):
            return self.of(asdict(self) | dict(given or {}))
        return self.of(given)

    def resolved(self, videos: Sequence["Video"]) -> Self:
        """With the defaults that depend on the videos filled in."""
        for_manifests = any(video.is_from_manifest for video in videos)
        client = self.client or ("dash.js" if for_manifests else "pensieve")
        known_sizes = client == "pensieve" if self.known_sizes is None else self.known_sizes
        return replace(self, client=client, known_sizes=known_sizes)

    def in_effect(self, videos: Sequence["Video"]) -> dict[str, object]:
        """Every setting as the simulator applies it, for reports."""
        player = self.resolved(videos)
        return asdict(player) | {
            "stall_weight": self.stall_weight or STALL_WEIGHTS[self.qoe],
            "abandonment": self.abandonment and player.client != "pensieve",
            "audio": ", ".join(
                f"{v.audio if self.audio is None else self.audio:g}" for v in videos
            ),
        }

    def __post_init__(self) -> None:
        super().__post_init__()
        cap = self.buffer_cap
        require(cap >= self.sleep_quantum, "buffer_cap", cap, "be at least sleep_quantum", 60)


@dataclass(frozen=True, kw_only=True)
class StreamConfig(RunConfig):
    """The hyperparameters for training a controller."""

    network: Literal["dense", "classic"] = "dense"
    """The dense network reads logarithmic features; the classic one is Pensieve's."""
    hidden_sizes: tuple[Annotated[int, Range(at_least=1, at_most=4_096)], ...] = (128, 64)
    """The widths of the dense network's hidden layers."""
    playbacks: Annotated[int, Range(at_least=1, at_most=65_536)] = 256
    """The number of episodes (playbacks) that are collected for each update."""
    group: Annotated[int, Range(at_least=1, at_most=65_536)] = 8
    """The number of episodes that share a trace, and whose mean advantage is their baseline."""
    epochs: Annotated[int, Range(at_least=1, at_most=65_536)] = 2
    """The number of passes over the episodes in each update."""
    minibatches: Annotated[int, Range(at_least=1, at_most=65_536)] = 8
    """The number of minibatches in each epoch."""
    learning_rate: Positive = 3e-3
    """Adam's learning rate, which decays linearly to 0."""
    clip: Positive = 0.2
    """PPO's clip range: how far the probability ratio may move from 1 and still gain."""
    dual_clip: Annotated[float, Range(above=1)] | None = 3.0
    """The upper limit on the probability ratio where the advantage is negative."""
    gamma: Fraction = 0.98
    """The discount factor."""
    gae_lambda: Fraction | None = None
    """The lambda of generalised advantage estimation, from 0 (trust the critic) to 1 (trust the
    rewards). The default is 1 for one video and 0.9 for several."""
    longest_stall: Positive = 12.0
    """Training clips a chunk's rebuffering at this many seconds, or more if its penalty is low."""
    stall_margin: Positive = 1.5
    """For hls.js or dash.js, training multiplies the QoE's rebuffering penalty by this, as real
    players stall more than simulated ones. Scores are not affected."""
    jitter: Fraction = 0.15
    """The standard deviation of the log of the random factors on a trace's rates and times."""
    rescaled: Fraction = 0.4
    """The probability that a training trace is rescaled to a random mean rate on the ladder."""
    midstream: Fraction = 0.3
    """The probability that an episode starts with a random buffer, as within long or live video."""
    other_buffers: Fraction = 0.2
    """The probability that an episode has a random buffer cap, as other players and live have."""
    validation: Annotated[float, Range(at_least=0, below=1)] = 0.15
    """The fraction of the traces that is held out, to pick the best policy."""
    meta: bool = False
    """Spend the last fifth of the steps on MAML, which trains for the first update of adapt."""
    tasks: tuple[str, ...] = ()
    """How meta-training splits the traces into tasks: by folders, by clusters, or by patterns in
    their names. The default is folders if there are several, and otherwise clusters."""
    max_seconds: Seconds | None = None
    """Shorten the run, and its schedules, to fit this many seconds."""

    def __post_init__(self) -> None:
        super().__post_init__()
        rule = f"divide playbacks={self.playbacks}"
        require(self.playbacks % self.group == 0, "group", self.group, rule, 1)
        require(self.playbacks % self.minibatches == 0, "minibatches", self.minibatches, rule, 1)
        require(self.meta or not self.tasks, "meta", False, "be set for tasks to apply", True)
