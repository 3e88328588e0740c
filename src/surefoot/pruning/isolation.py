"""Keeping PyTorch's process-wide state away from the caller and from other threads."""

import contextlib
import threading
from collections.abc import Iterator

import torch

from surefoot.base.seeds import derive_seed

_LOCK = threading.RLock()


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Run one thread at a time, and restore PyTorch's global generators afterwards.

    Users' models and loaders draw from those generators, so a private one would not do.
    """
    with _LOCK:
        devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
        with torch.random.fork_rng(devices):
            yield


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """As `isolated`, with the generators seeded and gradients off, whatever the caller's mode."""
    with isolated(), torch.inference_mode(False), torch.no_grad():
        torch.default_generator.manual_seed(derive_seed(seed, "pruning"))
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(derive_seed(seed, "pruning"))
        yield
