"""Every error that Surefoot raises on purpose."""

from collections.abc import Iterable
from difflib import get_close_matches


class SurefootError(Exception):
    """The base of Surefoot's own errors."""


class InputError(SurefootError, ValueError):
    """An argument, a setting or a file cannot be used. The command line exits with 2."""


class MissingExtraError(InputError, ImportError):
    """An optional dependency is not installed."""


class RunError(SurefootError, RuntimeError):
    """Work that had started could not go on. The command line exits with 1."""


class NonFiniteError(RunError):
    """An observation, a reward or a loss was NaN or infinite."""


class WorkerError(RunError):
    """A worker process raised, died or hung."""


class WorkerLostError(WorkerError):
    """A worker is gone, and did not say why."""


class StorageError(RunError):
    """A file could not be written."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence naming the nearest of `known`, with a leading space; empty if none is near."""
    spellings = {candidate.lower(): candidate for candidate in known}
    near = [spellings[match] for match in get_close_matches(name.lower(), spellings, n=3)]
    return f" Did you mean {' or '.join(near)}?" if near else ""
