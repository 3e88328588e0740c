"""The settings that every kind of run has."""

from dataclasses import dataclass

from surefoot.base.checks import Config, NonNegative, Seconds


@dataclass(frozen=True, kw_only=True)
class RunConfig(Config):
    checkpoint_seconds: NonNegative = 10.0
    """The time between checkpoints. With 0, one is saved after every update."""
    max_seconds: Seconds | None = None
    """Stop when another update would end later than this. The run can be resumed."""
    tensorboard: bool = False
    """Also write the metrics for TensorBoard, in the run folder."""
