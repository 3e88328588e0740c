"""What `run.json` holds for a PPO run, and for any other run that has an environment."""

import inspect
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import msgspec

from surefoot.base.arguments import arguments_from_json, arguments_to_json
from surefoot.base.checks import apply_settings, whole_number
from surefoot.base.errors import InputError
from surefoot.base.user_code import UNNAMED, code_name, resolve_override
from surefoot.envs.factory import EnvFactory, EnvLike, is_instance
from surefoot.envs.simulators import adapt_simulator
from surefoot.envs.wrappers import Wrappers, wrapper_name
from surefoot.ppo.config import PPOConfig
from surefoot.ppo.presets import preset_or_defaults
from surefoot.runs.spec import RunSpec

Kwargs = Mapping[str, Any]


class EnvRecord(msgspec.Struct, frozen=True):
    label: str
    name: str | None
    """What a later process can rebuild it from; None if nothing."""
    kwargs: dict[str, Any] | None
    """As `arguments_to_json` gives them; None if they have no such form."""
    wrappers: tuple[str, ...] = ()

    @classmethod
    def of(cls, factory: EnvFactory) -> Self:
        return cls(
            factory.label,
            factory.name,
            arguments_to_json(factory.kwargs),
            tuple(map(wrapper_name, factory.wrappers)),
        )

    def factory(
        self,
        given: EnvLike | EnvFactory | None,
        kwargs: Kwargs | None,
        argument: str = "env",
        wrappers: Wrappers | None = None,
    ) -> EnvFactory:
        """`given`, `kwargs` and `wrappers`, or else what the run recorded for them."""
        env = adapt_simulator(resolve_override(self.name or UNNAMED, given, argument))
        if wrappers is None and UNNAMED in self.wrappers and not isinstance(env, EnvFactory):
            raise InputError(
                "One of this run's wrappers had no importable name, so pass them all again: "
                "wrappers=[...] in Python, or --wrapper file.py:name."
            )
        takes_nothing = inspect.isfunction(env) and not inspect.signature(env).parameters
        if kwargs is None and not (
            takes_nothing or is_instance(env) or isinstance(env, EnvFactory)
        ):
            if self.kwargs is None:
                raise InputError(
                    f"This run's {argument}_kwargs held objects that cannot be saved. Pass them "
                    "again."
                )
            kwargs = arguments_from_json(self.kwargs)
        return EnvFactory.of(env, kwargs, self.wrappers if wrappers is None else wrappers)

    def moved_to(
        self, given: Any, kwargs: Any, wrappers: Any, argument: str = "env"
    ) -> "EnvRecord":
        """The record after `resume` was given these. It keeps what they have no name for."""
        if given is None and kwargs is None and wrappers is None:
            return self
        new = EnvRecord.of(self.factory(given, kwargs, argument, wrappers))
        if UNNAMED in new.wrappers:
            new = msgspec.structs.replace(new, wrappers=self.wrappers)
        if new.name == self.name:
            return msgspec.structs.replace(new, label=self.label) if self.name else self
        return new if new.name else self

    def __str__(self) -> str:
        kwargs = arguments_from_json(self.kwargs or {})
        label = f"{self.label} {kwargs}" if kwargs else self.label
        return f"{label} in {', '.join(self.wrappers)}" if self.wrappers else label


NO_ENV = EnvRecord("", None, {})


class PPOSpec(RunSpec, kw_only=True, frozen=True):
    kind: ClassVar[str] = "ppo"
    lengths: ClassVar[tuple[str, ...]] = ("steps",)
    code: ClassVar[tuple[str, ...]] = ("network", "optimizer", "curiosity_model")

    env: EnvRecord
    eval_env: EnvRecord | None
    steps: int
    backend: str
    """The one that was used, where the config may say "auto"."""
    network: str | None
    optimizer: str | None
    curiosity_model: str | None
    init: str | None
    config: PPOConfig

    @classmethod
    def of(
        cls,
        env: EnvLike,
        *,
        env_kwargs: Kwargs | None,
        eval_env: EnvLike | None,
        eval_env_kwargs: Kwargs | None,
        steps: int | None,
        seed: int,
        config: PPOConfig | None,
        init: object,
        wrappers: Wrappers | None = None,
        settings: Kwargs | None = None,
        **code: object,
    ) -> tuple[Self, dict[str, Any]]:
        """The spec for the arguments of `train`, and the inputs that go with it."""
        factory, eval_factory = EnvFactory.of(env, env_kwargs, wrappers), None
        if eval_env is not None and (eval_env is not env or eval_env_kwargs or env_kwargs):
            eval_factory = EnvFactory.of(eval_env, eval_env_kwargs, wrappers)
        elif eval_env_kwargs:
            eval_factory = EnvFactory.of(env, {**factory.kwargs, **eval_env_kwargs}, wrappers)
        preset, settings = preset_or_defaults(factory.task), settings or {}
        spec = cls(
            env=EnvRecord.of(factory),
            eval_env=None if eval_factory is None else EnvRecord.of(eval_factory),
            seed=whole_number("seed", seed, least=0),
            steps=preset.steps if steps is None else whole_number("steps", steps, least=1),
            backend="auto",
            init=None if init is None else str(init),
            config=apply_settings(PPOConfig, config, settings, where="PPO", preset=preset.settings),
            **{name: code_name(code[name]) for name in cls.code},  # type: ignore[arg-type]
        )
        inputs = {"env": factory, "eval_env": eval_factory, "init": init}
        default_rollout = config is None and "rollout_steps" not in settings
        return spec, inputs | code | {"default_rollout": default_rollout}

    @property
    def label(self) -> str:
        return self.env.label

    def with_overrides(self, overrides: Mapping[str, object]) -> Self:
        changes = {}
        for name, record in (("env", self.env), ("eval_env", self.eval_env or NO_ENV)):
            if record is NO_ENV and name not in overrides:
                continue
            moved = record.moved_to(
                overrides.get(name),
                overrides.get(f"{name}_kwargs"),
                overrides.get("wrappers"),
                name,
            )
            if moved != record:
                changes[name] = moved
        return super().with_overrides(overrides).replace(**changes)
