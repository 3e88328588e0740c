"""`surefoot stream adapt`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro

from surefoot.base.text import format_number
from surefoot.cli.common import Output, parse_as
from surefoot.cli.stream.inputs import WithInputs, load_policy
from surefoot.runs.folder import REPORT, new_folder


@dataclass(frozen=True, kw_only=True)
class Adapt(WithInputs):
    """Fit a copy of a controller to a few traces. If that makes it worse, the old one is kept."""

    path: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="DIR")]
    """A run or a policy file."""
    updates: int = 20
    """How many. The best in validation is kept."""
    seed: int = 0
    """Picks the held-out traces and the playbacks."""
    out: Path | None = None
    """A new or empty folder for the adapted policy. By default runs/stream-adapted-N."""

    def run(self) -> Output:
        policy = load_policy(self.path)
        traces = self.read_traces("synthetic:10:2000")
        video: Any = self.read_video(policy.videos[0])
        video = video if self.video or self.chunks else None  # None is all of the policy's.
        from surefoot.streaming import adapt

        with new_folder(self.out, "stream-adapted") as out:
            result = adapt(policy, traces, self.updates, self.seed, out, video=video)
        before, after, kept = result.qoe_before, result.qoe_after, result.updates_kept
        old, new = format_number(before), format_number(after)
        verdict = f"No update beat the old policy's validation QoE of {old}, so it is kept."
        if kept:
            verdict = f"Validation QoE rose from {old} to {new}, at update {kept}."
        data = {"qoe_before": before, "qoe_after": after, "updates_kept": kept, "path": str(out)}
        return Output(data, f"{verdict}\nPolicy: {out}\nReport: {out / REPORT}")


def parse(arguments: Sequence[str]) -> Adapt:
    return parse_as(Adapt, "stream adapt", arguments)
