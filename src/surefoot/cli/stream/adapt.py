"""`surefoot stream adapt`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from surefoot.cli.common import Group, Output, RunCommand, parse_as
from surefoot.cli.stream.inputs import WithInputs, load_policy
from surefoot.cli.summary import describe_run
from surefoot.runs.config import RunConfig
from surefoot.runs.folder import new_folder


@dataclass(frozen=True, kw_only=True)
class Adapt(WithInputs, RunCommand):
    """Fit a copy of a controller to a few traces. If that makes it worse, the old one is kept."""

    path: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="DIR")]
    """A run or a policy file."""
    updates: int = 20
    """The number of gradient updates. The policy that does best in validation is kept."""
    seed: int = 0
    """The random seed, which picks the held-out traces and the episodes."""
    out: Path | None = None
    """A new or empty folder for the adapted policy. The default is runs/stream-adapted-N."""
    run_config: Group[RunConfig] = RunConfig(checkpoint_seconds=0)

    def run(self) -> Output:
        policy, traces = load_policy(self.path), self.read_traces("synthetic:10:2000")
        first = self.read_video(policy.videos[0])
        video = first if self.video or self.chunks else None  # None is all of the policy's.
        from surefoot.streaming.adaptation import start_adapting

        with new_folder(self.out, "stream-adapted") as out:
            result = start_adapting(
                policy, traces, video, self.updates, self.seed, out, self.run_config, self.callback
            )
        return describe_run(result.summary)


def parse(arguments: Sequence[str]) -> Adapt:
    return parse_as(Adapt, "stream adapt", arguments)
