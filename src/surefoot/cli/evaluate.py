"""`surefoot evaluate`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import tyro

from surefoot import api
from surefoot.base.checks import whole_number
from surefoot.base.config_file import parse_pairs
from surefoot.base.console import log_message
from surefoot.base.errors import InputError
from surefoot.base.text import format_interval, format_number, format_table
from surefoot.cli.common import Command, Output, Pairs, WrapperFlag, chosen_wrappers, parse_as
from surefoot.cli.origin import Origin
from surefoot.envs.factory import EnvFactory
from surefoot.meta.spec import MetaSpec
from surefoot.ppo.config import PPOConfig
from surefoot.ppo.spec import PPOSpec
from surefoot.runs.folder import RECORD

if TYPE_CHECKING:
    from surefoot.ppo.evaluation import Evaluation


@dataclass(frozen=True, kw_only=True)
class Evaluate(Command):
    """Roll out a policy on the original environment. This imports the code that the run names."""

    path: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="DIR")]
    """A run; or a policy file, with --env."""
    episodes: int = 20
    """The number of episodes."""
    seed: int = 0
    """The random seed, which picks the episodes."""
    best: bool = False
    """Take the policy that did best in periodic evaluation, even if the run ended on another."""
    deterministic: bool = True
    """Take deterministic (greedy) actions, rather than sample them."""
    baseline: bool = True
    """Also roll out random actions, for comparison."""
    env: str | None = None
    """Use this environment, not the one that the policy was trained on."""
    env_kwargs: Pairs = ()
    """Keyword arguments for making the environment."""
    wrapper: WrapperFlag = ()
    """A wrapper in place of the run's. Repeat it for more, or give none."""
    info_keys: tuple[str, ...] = ()
    """The entries of each episode's last info to show. The default is the run's."""
    max_steps: int | None = None
    """Cut episodes after this many steps. The default is the run's eval_max_steps or horizon."""
    video: Annotated[tuple[Path, ...] | None, tyro.conf.arg(metavar="[FILE.gif]")] = None
    """Save the first episode as a GIF; with no name, as video.gif beside the policy.
    A run's report shows the GIFs in its folder."""
    network: str | None = None
    """Your own network, if the run could not name it."""

    def run(self) -> Output:
        origin = Origin.of(self.path)
        config = origin.spec.config if isinstance(origin.spec, PPOSpec) else PPOConfig()
        env_factory, video = self._env_factory(origin), self._video_path()
        whole_number("episodes", self.episodes, least=1)
        network = origin.network(self.network)
        limit = origin.horizon or config.eval_max_steps
        policy = api.load(self.path, network, best=self.best)
        from surefoot.ppo.evaluation import evaluate, evaluation_warnings
        from surefoot.ppo.video import save_video

        options: dict[str, Any] = {
            "seed": whole_number("seed", self.seed, least=0),
            "deterministic": self.deterministic,
            "max_steps": limit
            if self.max_steps is None
            else whole_number("max_steps", self.max_steps, least=1),
        }
        if video:
            save_video(policy, env_factory, video, **options)
            if (video.parent / RECORD).exists():
                api.kind_of(video.parent).method.write_report(video.parent)
        result = evaluate(policy, env_factory, self.episodes, baseline=self.baseline, **options)
        keys = self.info_keys or origin.info_keys
        for warning in evaluation_warnings(result, keys, "--max-steps"):
            log_message(warning)
        data = _data(result, keys) | {
            "env": env_factory.label,
            "video": str(video) if video else None,
        }
        data["random"] = None if result.random is None else _data(result.random, keys)
        lines = [f"{env_factory.label}, {self.episodes} episodes", _table(data, keys)]
        if video:
            lines.append(f"Video: {video}")
        return Output(data, "\n".join(lines))

    def _env_factory(self, origin: Origin) -> EnvFactory:
        family = origin.family(
            self.env, parse_pairs(self.env_kwargs), chosen_wrappers(self.wrapper)
        )
        if self.env is not None or origin.spec is None:
            return family.env_factory
        if isinstance(origin.spec, MetaSpec):
            log_message("This is the policy before it adapts. To see it after: surefoot adapt")
        return family.on_task(None if self.env_kwargs else origin.task())

    def _video_path(self) -> Path | None:
        if self.video is None:
            return None
        beside = self.path if self.path.is_dir() else self.path.parent
        path, *more = self.video or (beside / "video.gif",)
        if more or path.suffix.lower() != ".gif":
            names = " ".join(map(str, self.video))
            raise InputError(f"--video {names} must name one .gif file. Try --video episode.gif.")
        return path


def _data(result: "Evaluation", keys: Sequence[str]) -> dict[str, Any]:
    return {
        "mean_return": result.mean_return,
        "interval": result.interval,
        "returns": result.returns,
        "mean_length": result.mean_length,
        "success_rate": result.success_rate,
        "info": {k: v if math.isfinite(v) else None for k, v in result.info.items() if k in keys},
    }


def _table(data: dict[str, Any], keys: Sequence[str]) -> str:
    def cells(scores: dict[str, Any]) -> dict[str, str]:
        extras = {"success": scores["success_rate"]} | {
            key: scores["info"].get(key) for key in keys
        }
        return {
            "return": format_number(scores["mean_return"]),
            "95% interval": format_interval(*scores["interval"]),
            "length": format_number(scores["mean_length"]),
        } | {name: format_number(value) for name, value in extras.items() if value is not None}

    columns = {name: cells(s) for name, s in (("policy", data), ("random", data["random"])) if s}
    header = list(columns["policy"])
    rows = [[name, *(row.get(column, "") for column in header)] for name, row in columns.items()]
    return format_table([["", *header], *rows])


def parse(arguments: Sequence[str]) -> Evaluate:
    return parse_as(Evaluate, "evaluate", arguments)
