"""Where a saved policy came from, as the commands that roll it out need to know."""

from pathlib import Path
from typing import Any, NamedTuple, Self

from surefoot import api
from surefoot.base.arguments import arguments_from_json
from surefoot.base.errors import InputError
from surefoot.base.user_code import resolve_override
from surefoot.envs.task_distribution import Task, TaskDistribution
from surefoot.meta.spec import AdaptSpec, MetaSpec
from surefoot.ppo.spec import PPOSpec
from surefoot.runs.folder import is_file
from surefoot.runs.spec import read_spec


class Origin(NamedTuple):
    path: Path
    spec: PPOSpec | MetaSpec | AdaptSpec | None
    """None for a policy file."""

    @classmethod
    def of(cls, path: Path) -> Self:
        if is_file(path):
            api.read_policy(path)  # If it is no policy, say that before anything else.
            return cls(path, None)
        api.require_artifact(kind := api.kind_of(path), path, "policy")
        return cls(path, read_spec(path, kind.report.spec))

    @property
    def horizon(self) -> int | None:
        if isinstance(self.spec, MetaSpec):
            return self.spec.config.horizon
        return self.spec.horizon if isinstance(self.spec, AdaptSpec) else None

    @property
    def info_keys(self) -> tuple[str, ...]:
        if isinstance(self.spec, AdaptSpec):
            return self.spec.info_keys
        return () if self.spec is None else self.spec.config.info_keys

    def network(self, given: str | None) -> str | None:
        return given if self.spec is None else resolve_override(self.spec.network, given, "network")

    def task(self) -> Task:
        """The task that the run adapted to; None for any other kind of run."""
        return self.spec.first_task() if isinstance(self.spec, AdaptSpec) else None

    def family(
        self, env: str | None, kwargs: dict[str, Any], wrappers: list[str] | None
    ) -> TaskDistribution:
        """`env`; or else the run's own environment, with `kwargs` added to its arguments.

        Either has the run's wrappers, unless `wrappers` are given.
        """
        if env is not None:
            if wrappers is None and self.spec is not None and self.spec.env.wrappers:
                env_id = TaskDistribution.resolve_id(env)
                return TaskDistribution.of(self.spec.env.factory(env_id, kwargs))
            return TaskDistribution.of(env, kwargs, wrappers=wrappers)
        if self.spec is None:
            raise InputError(
                f"{self.path} is a policy alone, which names no environment. Add --env."
            )
        merged = arguments_from_json(self.spec.env.kwargs or {}) | kwargs
        vary = None if isinstance(self.spec, PPOSpec) else self.spec.vary
        return TaskDistribution.of(
            self.spec.env.factory(None, merged or None, wrappers=wrappers), vary=vary
        )
