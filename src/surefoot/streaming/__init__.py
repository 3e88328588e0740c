"""Video bitrate control: train, adapt and compare controllers on network traces.

Names are imported on first use, so that reading and scoring start without JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from surefoot.streaming.adaptation import adapt
    from surefoot.streaming.config import PlayerConfig, StreamConfig
    from surefoot.streaming.env import Streaming
    from surefoot.streaming.evaluation import evaluate
    from surefoot.streaming.policy import StreamPolicy
    from surefoot.streaming.readers.traces import read_traces
    from surefoot.streaming.readers.videos import read_video
    from surefoot.streaming.simulator import Player
    from surefoot.streaming.traces import Trace
    from surefoot.streaming.training import train
    from surefoot.streaming.video import Video

_HOMES = {
    "Player": "simulator",
    "PlayerConfig": "config",
    "StreamConfig": "config",
    "StreamPolicy": "policy",
    "Streaming": "env",
    "Trace": "traces",
    "Video": "video",
    "adapt": "adaptation",
    "evaluate": "evaluation",
    "read_traces": "readers.traces",
    "read_video": "readers.videos",
    "train": "training",
}
__all__ = [
    "Player",
    "PlayerConfig",
    "StreamConfig",
    "StreamPolicy",
    "Streaming",
    "Trace",
    "Video",
    "adapt",
    "evaluate",
    "read_traces",
    "read_video",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
