"""`surefoot stream evaluate`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from surefoot.base.console import log_message
from surefoot.base.errors import InputError
from surefoot.base.text import format_table
from surefoot.cli.common import Output, parse_as
from surefoot.cli.stream.inputs import WithInputs, load_policy
from surefoot.runs.folder import REPORT, new_folder
from surefoot.streaming.config import PlayerConfig


@dataclass(frozen=True, kw_only=True)
class Evaluate(WithInputs):
    """Compare controllers in the simulator. Video and player are by default the policy's."""

    path: Annotated[tyro.conf.Positional[Path | None], tyro.conf.arg(metavar="DIR")] = None
    """A run or a policy file. Without one, only the other controllers play."""
    controller: Annotated[tuple[str, ...], tyro.conf.arg(metavar="file.py:name ...")] = ()
    """Your own: functions from a Player to a level."""
    optimum: bool = False
    """Also find the best plan for each trace, as if it were known in advance. It is slow."""
    seed: int = 0
    """Picks the made-up traces, if there are no others. Scoring draws no random number."""
    out: Path | None = None
    """A new or empty folder for scores.csv and the report. By default runs/comparison-N."""
    player: Annotated[PlayerConfig, tyro.conf.arg(prefix_name=False), tyro.conf.OmitArgPrefixes] = (
        PlayerConfig()
    )

    def run(self) -> Output:
        from surefoot.streaming.evaluation import SCORES, compare

        policy = load_policy(self.path) if self.path else None
        traces = self.read_traces(f"synthetic:60:{1000 + abs(self.seed)}")
        video = self.read_video(policy.videos[0] if policy else None)
        own = {name.rpartition(":")[2]: name for name in self.controller}
        if len(own) < len(self.controller):
            raise InputError("Two controllers have one name. Rename one.")
        with new_folder(self.out, "comparison") as out:
            result = compare(policy, traces, video, own, self.optimum, self.player, out)
        for caveat in result.caveats:
            log_message(f"warning: {caveat}")
        scores = result.scores
        data = {
            key: {name: float(each[key].mean()) for name, each in scores.items()}
            for key in scores["mpc"]
        }
        against = {name: result.difference(name) for name in scores}
        lines = [
            f"{video.name}, {len(traces):,} trace{'s' * (len(traces) > 1)}, in the simulator",
            format_table(result.table()),
        ]
        lines += [f"Each trace: {out / SCORES}", f"Report: {out / REPORT}"]
        more = {
            "against_mpc": against,
            "traces": len(traces),
            "warnings": result.caveats,
            "path": str(out),
        }
        return Output(data | more, "\n".join(lines))


def parse(arguments: Sequence[str]) -> Evaluate:
    """Once to learn the policy, and again with its player as the default."""
    first = parse_as(Evaluate, "stream evaluate", arguments)
    if first.path is None:
        return first
    default = Evaluate(player=load_policy(first.path).outlook.player)
    return parse_as(Evaluate, "stream evaluate", arguments, default=default)
