"""`surefoot stream evaluate`."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from surefoot.base.console import log_message
from surefoot.base.errors import InputError
from surefoot.base.paths import user_path
from surefoot.base.text import format_count, format_table
from surefoot.cli.common import Group, Output, parse_as
from surefoot.cli.stream.inputs import WithInputs, load_policy
from surefoot.runs.folder import REPORT, new_folder
from surefoot.streaming.config import PlayerConfig


@dataclass(frozen=True, kw_only=True)
class Evaluate(WithInputs):
    """Compare controllers in the simulator. The video and player default to the policy's."""

    path: Annotated[tyro.conf.Positional[Path | None], tyro.conf.arg(metavar="DIR")] = None
    """A run or a policy file. Without one, only the other controllers are compared."""
    controller: Annotated[tuple[str, ...], tyro.conf.arg(metavar="file.py:name ...")] = ()
    """Your own controllers, each a function from a Player to a level."""
    optimum: bool = False
    """Also find the offline optimum, the best plan given the whole trace. It is slow."""
    seed: int = 0
    """The seed of the synthetic traces, if no others are given. Scoring is deterministic."""
    out: Path | None = None
    """A new or empty folder for scores.csv and the report. The default is runs/comparison-N."""
    player: Group[PlayerConfig] = PlayerConfig()

    def run(self) -> Output:
        from surefoot.streaming.comparison import SCORES
        from surefoot.streaming.evaluation import evaluate

        policy = load_policy(self.path) if self.path else None
        traces = self.read_traces(f"synthetic:60:{1000 + abs(self.seed)}")
        video = self.read_video(policy.videos[0] if policy else None)
        controllers = {name.rpartition(":")[2]: name for name in self.controller}
        if len(controllers) < len(self.controller):
            raise InputError("Two controllers have the same name. Rename one.")
        given = None if self.out is None else user_path(self.out)
        with new_folder(given, "comparison") as out, warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=__name__)  # The caveats are logged instead.
            result = evaluate(
                policy,
                traces,
                video,
                controllers=controllers,
                optimum=self.optimum,
                player=self.player,
                out=out,
            )
        for caveat in result.caveats:
            log_message(f"warning: {caveat}")
        scores = result.scores
        means = {
            metric: {name: float(scores[name][metric].mean()) for name in scores}
            for metric in scores["mpc"]
        }
        data = {
            **means,
            "against_mpc": {name: result.difference(name) for name in scores},
            "traces": len(traces),
            "warnings": result.caveats,
            "path": str(out),
        }
        lines = [
            f"{video.name}, {format_count(len(traces), 'trace')}, in the simulator",
            format_table(result.table()),
            f"Each trace: {out / SCORES}",
        ]
        if (out / REPORT).exists():
            lines.append(f"Report: {out / REPORT}")
        return Output(data, "\n".join(lines))


def parse(arguments: Sequence[str]) -> Evaluate:
    """Parse once to find the policy, and again with its player as the default."""
    first = parse_as(Evaluate, "stream evaluate", arguments)
    if first.path is None:
        return first
    default = Evaluate(player=load_policy(first.path).outlook.player)
    return parse_as(Evaluate, "stream evaluate", arguments, default=default)
