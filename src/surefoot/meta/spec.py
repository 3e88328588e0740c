"""What `run.json` holds for meta-training and for adapting."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from surefoot.base.arguments import arguments_from_json
from surefoot.base.checks import apply_settings, whole_number
from surefoot.base.errors import InputError
from surefoot.base.user_code import code_name
from surefoot.envs.factory import EnvFactory, EnvLike
from surefoot.envs.task_distribution import Task, TaskDistribution
from surefoot.envs.wrappers import Wrappers
from surefoot.meta.config import MetaConfig
from surefoot.meta.presets import preset_or_defaults
from surefoot.ppo.spec import EnvRecord, Kwargs
from surefoot.runs.config import RunConfig
from surefoot.runs.spec import RunSpec


class TaskRunSpec(RunSpec, kw_only=True, frozen=True):
    """A run on a distribution of tasks."""

    env: EnvRecord
    vary: dict[str, tuple[float, float]] | None
    network: str | None = None

    @property
    def label(self) -> str:
        return self.env.label

    def family(
        self, env: EnvLike | EnvFactory | None, kwargs: Kwargs | None, wrappers: Wrappers | None
    ) -> TaskDistribution:
        """The run's tasks; the arguments override what it recorded."""
        factory = self.env.factory(TaskDistribution.resolve_id(env), kwargs, wrappers=wrappers)
        return TaskDistribution.of(factory, vary=self.vary)

    def with_overrides(self, overrides: Mapping[str, object]) -> Self:
        env = TaskDistribution.resolve_id(overrides.get("env"))
        moved = self.env.moved_to(env, overrides.get("env_kwargs"), overrides.get("wrappers"))
        return super().with_overrides(overrides).replace(env=moved)


class MetaSpec(TaskRunSpec, kw_only=True, frozen=True):
    kind: ClassVar[str] = "meta"
    lengths: ClassVar[tuple[str, ...]] = ("iterations", "steps")
    code: ClassVar[tuple[str, ...]] = ("network", "optimizer")

    iterations: int | None
    steps: int | None
    """One of these two gives the run's length."""
    backend: str
    optimizer: str | None
    init: str | None
    config: MetaConfig

    @classmethod
    def of(
        cls,
        family: TaskDistribution,
        config: MetaConfig | None,
        *,
        seed: int,
        iterations: int | None = None,
        steps: int | None = None,
        init: object = None,
        network: object = None,
        optimizer: object = None,
        settings: Kwargs | None = None,
    ) -> tuple[Self, dict[str, Any]]:
        """The spec for the arguments of `meta_train`, and the inputs that go with it."""
        factory = family.env_factory
        preset = preset_or_defaults(factory.task)
        spec = cls(
            env=EnvRecord.of(factory),
            vary=family.vary,
            seed=whole_number("seed", seed, least=0),
            iterations=preset.iterations,
            steps=None,
            backend="auto",
            network=code_name(network),
            optimizer=code_name(optimizer),
            init=None if init is None else str(init),
            config=apply_settings(
                MetaConfig, config, settings or {}, where="meta_train", preset=preset.settings
            ),
        )
        inputs = {"env": factory, "init": init, "network": network, "optimizer": optimizer}
        return spec._with_length(iterations, steps), inputs

    def __post_init__(self) -> None:
        if self.iterations is None and self.steps is None:
            raise InputError("iterations or steps must set the run's length")

    def with_overrides(self, overrides: Mapping[str, object]) -> Self:
        others = {name: value for name, value in overrides.items() if name not in self.lengths}
        spec = super().with_overrides(others)
        return spec._with_length(overrides.get("iterations"), overrides.get("steps"))

    def _with_length(self, iterations: object, steps: object) -> Self:
        if iterations is not None and steps is not None:
            raise InputError("iterations and steps each set the run's length. Give only one.")
        if iterations is not None:
            return self.replace(
                iterations=whole_number("iterations", iterations, least=1), steps=None
            )
        if steps is not None:
            return self.replace(iterations=None, steps=whole_number("steps", steps, least=1))
        return self


class AdaptSpec(TaskRunSpec, kw_only=True, frozen=True):
    kind: ClassVar[str] = "adapt"
    code: ClassVar[tuple[str, ...]] = ("network",)

    source: str | None = None
    """Where the policy came from."""
    updates: int
    episodes: int
    tasks: int | None
    """How many to draw; None if `task` was given."""
    task: dict[str, Any] | None
    """The first task, as `arguments_to_json` gives it."""
    horizon: int | None
    learning_rate: float | None
    max_kl: float | None
    info_keys: tuple[str, ...] = ()
    config: RunConfig = RunConfig(checkpoint_seconds=0)

    def first_task(self) -> Task:
        if self.task is None:
            raise InputError("This run's task held objects that cannot be saved. Add --env.")
        return arguments_from_json(self.task).get("task")

    def settings(self) -> dict[str, object]:
        task = "drawn" if self.tasks else str(arguments_from_json(self.task or {}).get("task"))
        return super().settings() | {"task": task}
