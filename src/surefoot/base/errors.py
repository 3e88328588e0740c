"""Every error that Surefoot raises on purpose."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from difflib import get_close_matches


class SurefootError(Exception):
    """The base of Surefoot's own errors."""


class InputError(SurefootError, ValueError):
    """An argument, a setting or a file cannot be used. The command line exits with 2."""


class MissingExtraError(InputError, ImportError):
    """An optional dependency is not installed."""


class NothingToResumeError(InputError):
    """An adaptation has finished, and kept only its result."""

    def __init__(self, path: object) -> None:
        super().__init__(
            f"{path} is an adapted policy, not a training run. For more updates, pass it to adapt."
        )


class RunError(SurefootError, RuntimeError):
    """Work that had started could not continue. The command line exits with 1."""


class NonFiniteError(RunError):
    """An observation, a reward or a loss was NaN or infinite."""


class WorkerError(RunError):
    """A worker process raised, died or hung."""


class WorkerLostError(WorkerError):
    """A worker is gone, and did not say why."""


class StorageError(RunError):
    """A file could not be written."""


class OutOfMemoryError(RunError, MemoryError):
    """An allocation failed, on the host or on an accelerator."""


@contextlib.contextmanager
def explain_out_of_memory() -> Iterator[None]:
    """Turn a failed allocation in Python, NumPy, JAX or PyTorch into one clear error."""
    try:
        yield
    except SurefootError:
        raise
    except (MemoryError, RuntimeError) as error:
        detail = str(error).partition("\n")[0]
        of_library = re.search("RESOURCE_EXHAUSTED|[Oo]ut of memory|can't allocate memory", detail)
        if not (isinstance(error, MemoryError) or of_library):
            raise
        explained = OutOfMemoryError(
            f"Out of memory ({detail or type(error).__name__}). Try smaller batches or networks: "
            "for PPO, a lower num_envs, rollout_steps, minibatch_size or hidden_sizes."
        )
        vars(explained).update(vars(error))  # Such as a minimisation's partial result.
        raise explained from error


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence naming the nearest of `known`, with a leading space; empty if none is near."""
    spellings = {candidate.lower(): candidate for candidate in known}
    near = [spellings[match] for match in get_close_matches(name.lower(), spellings, n=3)]
    return f" Did you mean {' or '.join(near)}?" if near else ""
