"""Which module serves each kind of run. They are named, not imported, as each is slow to load."""

from collections import defaultdict
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Literal, NamedTuple

from surefoot.base.errors import InputError
from surefoot.runs.checkpoint import Checkpoint, read_checkpoint
from surefoot.runs.folder import BEST, CHECKPOINT, read_record


class Kind(NamedTuple):
    report: str
    """Has `build_page(paths)`."""
    resume: str | None
    """Has `proceed(path, ...)`. An adaptation has none."""
    product: Literal["policy", "controller", "point", "model"] = "policy"


KINDS = {
    "ppo": Kind("ppo.report", "ppo.training"),
    "meta": Kind("meta.report", "meta.training"),
    "adapt": Kind("meta.adaptation_report", None),
    "minimize": Kind("blackbox.report", "blackbox.api", "point"),
    "stream": Kind("streaming.report", "streaming.training", "controller"),
    "stream-adapt": Kind("streaming.report", None, "controller"),
    "prune": Kind("pruning.report", "pruning.running", "model"),
}
_NO_POLICY = {
    "controller": "is a bitrate controller. See surefoot stream --help.",
    "point": "is a minimisation, which has no policy. Try surefoot report.",
    "model": "is a pruned network, not a policy. Open it with surefoot.pruning.load(path, model).",
}


def kind_of(path: Path) -> Kind:
    return find_kind(read_record(path)["kind"], path)


def find_kind(name: object, path: object) -> Kind:
    if not isinstance(name, str) or name not in KINDS:
        raise InputError(
            f"{path} is of a kind, {name!r}, that this Surefoot does not know. Upgrade it."
        )
    return KINDS[name]


def check_product(kind: Kind, path: Path, *wanted: str) -> None:
    if kind.product not in wanted:
        raise InputError(f"{path} {_NO_POLICY[kind.product]}")


def read_policy(path: Path, *, best: bool = False) -> Checkpoint:
    """A policy file; or a run's latest or `best` policy. A controller is always its run's best."""
    if path.is_file():
        return read_checkpoint(path)
    check_product(kind := kind_of(path), path, "policy", "controller")
    if kind.product == "controller":
        best = (path / BEST).exists()
    if best and not (path / BEST).exists():
        raise InputError(f"{path} has no best policy, as it was never evaluated. Take the latest.")
    return read_checkpoint(path / (BEST if best else CHECKPOINT))


def module(name: str) -> ModuleType:
    return import_module(f"surefoot.{name}")


def write_report(runs: Sequence[Path], out: Path) -> None:
    """One page, with a part for each kind of run."""
    by_kind = defaultdict(list)
    for run in runs:
        by_kind[kind_of(run)].append(run)
    page, *others = (module(kind.report).build_page(paths) for kind, paths in by_kind.items())
    for other in others:
        page.extend(other)
    page.write(out)
