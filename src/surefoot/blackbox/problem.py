"""What defines a search: the variables, the method and the seed."""

import dataclasses
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from surefoot.base.checks import check_names, require, whole_number
from surefoot.base.errors import InputError
from surefoot.blackbox.config import EGLConfig
from surefoot.blackbox.solvers.auto import auto_solvers
from surefoot.blackbox.solvers.base import Context, Request, Search, Solver
from surefoot.blackbox.space import Space

METHODS = ("auto", "egl", "igl")


@dataclass(frozen=True)
class Problem:
    space: Space
    method: str
    seed: int
    noisy: bool
    config: EGLConfig | None

    @classmethod
    def create(
        cls, space: Space, method: str, seed: int, noisy: bool, config: EGLConfig | None
    ) -> Self:
        """Check a user's arguments, and fill in the default config."""
        name = str(method).lower()
        require(name in METHODS, "method", method, f"be one of {', '.join(METHODS)}", "auto")
        if config is not None and (name == "auto" or not isinstance(config, EGLConfig)):
            raise InputError(
                "config must be a surefoot.EGLConfig, and is for 'egl' and 'igl' only."
            )
        if config is None and name != "auto":
            config = EGLConfig()
        return cls(space, name, whole_number("seed", seed, least=0), bool(noisy), config)

    def solvers(self) -> list[Solver]:
        if not self.space.dim:
            return [_repeat_only_point]
        if self.config is None:
            return auto_solvers(self.noisy)
        from surefoot.blackbox.solvers.egl import gradient_learning  # This imports JAX.

        return [partial(gradient_learning, config=self.config, explicit=self.method == "egl")]

    def to_json(self) -> dict[str, Any]:
        return {
            "space": self.space.to_json(),
            "method": self.method,
            "seed": self.seed,
            "noisy": self.noisy,
            "config": None if self.config is None else dataclasses.asdict(self.config),
        }

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        config = None
        if saved["config"] is not None:
            check_names(saved["config"], EGLConfig.names(), where="The saved config")
            config = EGLConfig(**saved["config"])
        space = Space(**saved["space"])
        return cls.create(space, saved["method"], saved["seed"], saved["noisy"], config)


def _repeat_only_point(context: Context) -> Search[None]:
    """The solver for a space whose variables are all fixed."""
    point = context.shared.best.z[None]
    while True:
        yield Request(point, point.copy)
