"""Well-known packages of environments, which are imported when one of their ids is named."""

import importlib
import re
from collections.abc import Mapping
from typing import NamedTuple

from gymnasium.envs.registration import EnvSpec

from surefoot.base.errors import MissingExtraError

ATARI = "surefoot.envs.atari:preprocess"
MINIGRID = "surefoot.envs.minigrid:preprocess"
STANDARD_WRAPPERS = {
    ATARI: "Using the standard Atari preprocessing: 84 x 84 grey frames in stacks of 4, clipped "
    "rewards, and lives as episodes. Logged returns are whole games' scores.",
    MINIGRID: "The policy sees MiniGrid's view of the grid, one-hot, and not the mission's text.",
}
"""Each with what the user is told of it."""


class Package(NamedTuple):
    ids: str
    """A pattern that its ids start with."""
    module: str
    requirement: str


_HIGHWAY = "exit|highway|intersection|lane-keeping|merge|parking|racetrack|random-road|roundabout"
_ROBOTICS = "Fetch|HandReach|HandManipulate|AdroitHand|AntMaze_|PointMaze_|FrankaKitchen"
PACKAGES = [
    Package(r"ALE/|\w+NoFrameskip-v[04]$", "ale_py", '"surefoot[atari]"'),
    Package(r"(MiniGrid|BabyAI)-", "minigrid", "minigrid"),
    Package(rf"({_HIGHWAY}|two-way|u-turn)-", "highway_env", "highway-env"),
    Package(r"Meta-World/", "metaworld", "metaworld"),
    Package(rf"({_ROBOTICS})\w*-v\d", "gymnasium_robotics", "gymnasium-robotics"),
]


def import_package_of(env_id: str) -> None:
    """Import the well-known package that registers `env_id`, if there is one."""
    for package in PACKAGES:
        if re.match(package.ids, env_id):
            try:
                importlib.import_module(package.module)
            except ModuleNotFoundError as error:
                if error.name != package.module:
                    raise
                raise MissingExtraError(
                    f"{env_id} needs the package {package.module.replace('_', '-')}: "
                    f"pip install {package.requirement}"
                ) from None


def is_atari(spec: EnvSpec | None) -> bool:
    return spec is not None and str(spec.entry_point).startswith("ale_py.")


def standard_wrappers(spec: EnvSpec, kwargs: Mapping[str, object]) -> tuple[str, ...]:
    """What an id gets if the user names no wrappers."""
    if is_atari(spec):
        return () if {**spec.kwargs, **kwargs}.get("obs_type") == "ram" else (ATARI,)
    return (MINIGRID,) if str(spec.entry_point).startswith("minigrid.") else ()
