"""What defines a search: the variables, the method and the seed."""

import dataclasses
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from surefoot.base.checks import check_names, require, whole_number
from surefoot.base.errors import InputError
from surefoot.blackbox.auto.local import local_searches
from surefoot.blackbox.auto.noisy import noisy_region
from surefoot.blackbox.auto.regions import restarting_regions
from surefoot.blackbox.dispatch import Dispatcher, Method
from surefoot.blackbox.neural.config import EGLConfig
from surefoot.blackbox.search import Context, Request, Search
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
    def of(cls, space: Space, method: Any, seed: Any, noisy: Any, config: Any) -> Self:
        name = str(method).lower()
        require(name in METHODS, "method", method, f"be one of {', '.join(METHODS)}", "auto")
        if config is not None and (name == "auto" or not isinstance(config, EGLConfig)):
            raise InputError(
                "config must be a surefoot.EGLConfig, and is for 'egl' and 'igl' only."
            )
        config = None if name == "auto" else config or EGLConfig()
        return cls(space, name, whole_number("seed", seed, least=0), bool(noisy), config)

    def dispatcher(self, epoch: int) -> Dispatcher:
        return Dispatcher(self.space, self._searches(), (self.seed, epoch), self.noisy)

    def to_json(self) -> dict[str, Any]:
        config = self.config and dataclasses.asdict(self.config)
        own = {"method": self.method, "seed": self.seed, "noisy": self.noisy, "config": config}
        return {"space": self.space.to_json()} | own

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        check_names(saved["config"] or {}, EGLConfig.names(), where="The saved config")
        config = saved["config"] and EGLConfig(**saved["config"])
        return cls.of(
            Space(**saved["space"]), saved["method"], saved["seed"], saved["noisy"], config
        )

    def _searches(self) -> Method:
        if not self.space.dim:
            return [_only_point]
        if self.config is None:
            return [noisy_region] if self.noisy else [local_searches, restarting_regions]
        from surefoot.blackbox.neural.descent import neural_search  # Imports JAX.

        return [partial(neural_search, config=self.config, explicit=self.method == "egl")]


def _only_point(context: Context) -> Search[None]:
    """For a space whose variables are all fixed."""
    point = context.shared.best.at[None]
    while True:
        yield Request(point, point.copy)
