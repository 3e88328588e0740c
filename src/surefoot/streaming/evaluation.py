"""`evaluate`: rolling out a policy and the baseline controllers on the same traces."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from surefoot.base.errors import InputError
from surefoot.base.paths import StrPath, user_path
from surefoot.base.text import format_number
from surefoot.base.user_code import resolve
from surefoot.runs.folder import require_empty_dir
from surefoot.streaming.baselines import bola, buffer_based, rate_based, robust_mpc
from surefoot.streaming.comparison import Comparison
from surefoot.streaming.config import PlayerConfig
from surefoot.streaming.optimum import optimal_plan
from surefoot.streaming.player_rules import PLAYER_RULES, play_as
from surefoot.streaming.policy import StreamPolicy, require_policy
from surefoot.streaming.readers.traces import TracesLike, read_traces
from surefoot.streaming.readers.videos import VideoLike, read_video
from surefoot.streaming.simulator import (
    ChunkInfo,
    Controller,
    EpisodeSpec,
    Player,
    SimParams,
    Simulator,
)
from surefoot.streaming.traces import Trace
from surefoot.streaming.video import Video

MAX_CHUNKS = 20_000_000
"""The limit on the number of traces times the video's chunks."""
_RESERVED_NAMES = ("policy", "buffer", "rate", "bola", "mpc", "hls.js", "dash.js", "optimum")
UserController = Callable[[Player], ArrayLike]
"""Chooses the next level for one player."""


def evaluate(
    policy: StreamPolicy | None,
    traces: TracesLike,
    video: VideoLike = None,
    *,
    controllers: Mapping[str, UserController | str] | None = None,
    optimum: bool = False,
    player: PlayerConfig | Mapping[str, object] | None = None,
    out: StrPath | None = None,
) -> Comparison:
    """Simulate each trace once from its start, with `policy` and with the baseline controllers.

    Args:
        policy: A trained policy, or None.
        traces: Whatever `read_traces` takes.
        video: Whatever `read_video` takes. The default is the policy's first training video.
        controllers: Your own controllers by name, each a function from a `Player` to a level.
        optimum: Whether also to find the best plan for each trace, as if it were known in advance.
        player: The simulated player. The default is the one that the policy was trained for, and
            a dict changes only the settings that it names.
        out: A new or empty folder, for `scores.csv` and a report.
    """
    out = None if out is None else user_path(out)
    traces = read_traces(traces)
    if out is not None:
        require_empty_dir(out)
    if policy is not None:
        require_policy(policy)
        player = policy.outlook.player.changed(player)
    video = read_video(policy.videos[0] if policy and video is None else video)
    player = PlayerConfig.of(player).resolved([video])
    simulator = Simulator(player)
    simulator.check(video)
    if len(traces) * video.chunks > MAX_CHUNKS:
        raise InputError(
            f"That makes over {MAX_CHUNKS:,} chunks, the limit. Give fewer traces, or --chunks."
        )
    functions = {name: resolve(given) for name, given in (controllers or {}).items()}
    for name, function in functions.items():
        if name in _RESERVED_NAMES or not callable(function):
            taken = ", ".join(_RESERVED_NAMES)
            raise InputError(f"The controller {name} must be a function, named other than {taken}.")
    params = SimParams.of(traces, [video])
    episodes = EpisodeSpec.from_start(np.arange(len(traces)))
    batched = baseline_controllers(simulator, params, video)
    caveats = list(rate_warnings(traces, video))
    if policy is not None:
        policy.check(video)
        batched = {"policy": partial(policy, buffer_cap=player.buffer_cap), **batched}
        caveats = [*_policy_warnings(policy, traces, player), *caveats]

    # The user's controllers run first, so that a mistake in one is found at once.
    users = {name: _rollout_each(simulator, params, name, f) for name, f in functions.items()}
    chunks = {name: simulator.rollout(params, episodes, f) for name, f in batched.items()}
    if player.client != "pensieve":
        chunks |= {name: play_as(name, player, params, episodes) for name in PLAYER_RULES}
    chunks |= users
    if optimum:
        plans = np.array([optimal_plan(simulator, params, trace) for trace in episodes.trace])
        chunks["optimum"] = simulator.rollout(
            params, episodes, lambda player: plans[:, -player.chunks_left[0]]
        )
    result = Comparison(traces, video, player, chunks, caveats)
    if out is not None:
        require_empty_dir(out)  # Again, since the rollouts can take minutes.
        result.write(out)
    for caveat in caveats:
        warnings.warn(caveat, stacklevel=2)
    return result


def baseline_controllers(
    simulator: Simulator, params: SimParams, video: Video
) -> dict[str, Controller]:
    cap, chunks = simulator.config.buffer_cap, np.arange(video.chunks)
    visible = replace(video, sizes=np.asarray(simulator.visible_sizes(params, 0 * chunks, chunks)))
    return {
        "buffer": partial(buffer_based, buffer_cap=cap),
        "rate": rate_based,
        "bola": partial(bola, buffer_cap=cap),
        "mpc": partial(robust_mpc, visible, simulator.qoe),
    }


def _rollout_each(
    simulator: Simulator, params: SimParams, name: str, choose: UserController
) -> ChunkInfo:
    """Finish each trace before the next, since a user's controller may keep state."""

    def controller(batch: Player) -> np.ndarray:
        # It gets plain numbers, and arrays of its own.
        player = Player._make(x[0].item() if x.ndim == 1 else x[0].copy() for x in batch)
        level, levels = choose(player), len(player.bitrates)
        if np.size(level) != 1 or np.ravel(level)[0] not in range(levels):
            raise InputError(
                f"The controller {name} gave {level!r}. A level is from 0 to {levels - 1}."
            )
        return np.ravel(level).astype(int)

    results = [
        simulator.rollout(params, EpisodeSpec.from_start(np.array([trace])), controller)
        for trace in range(params.traces.num_traces)
    ]
    return ChunkInfo._make(np.concatenate(field) for field in zip(*results, strict=True))


def rate_warnings(traces: list[Trace], video: Video) -> Iterator[str]:
    """A warning if the traces are so fast or so slow that no controller has a choice to make."""
    lowest, highest = video.bitrates[0], video.bitrates[-1]
    median = float(np.median([trace.mean for trace in traces]))
    if not lowest / 2 < median < 10 * highest:
        yield (
            f"The traces average {format_number(median)} Mbit/s, far from the ladder's {lowest:g} "
            f"to {highest:g}. If their unit is another, give --rate-unit; or try --scale."
        )
    elif slow := [trace.name for trace in traces if trace.mean < lowest / 10]:
        yield (
            f"{len(slow):,} of the traces are far too slow for the video, and will dominate: "
            f"{', '.join(slow[:3])}"
        )


def _policy_warnings(
    policy: StreamPolicy, traces: list[Trace], player: PlayerConfig
) -> Iterator[str]:
    trained_on = set(policy.trained_on)
    if leaked := [trace.name for trace in traces if trace.fingerprint in trained_on]:
        yield (
            f"{len(leaked):,} of the {len(traces):,} traces were trained on, such as {leaked[0]}. "
            "That flatters the policy."
        )
    if policy.player != player:
        yield "The policy was trained for another player or QoE than the one that scores it."
