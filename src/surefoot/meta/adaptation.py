"""`adapt`: rolling out a task and updating in turns, and measuring what that gained."""

import dataclasses
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from surefoot.base.arguments import arguments_to_json
from surefoot.base.checks import whole_number
from surefoot.base.errors import InputError, NothingToResumeError
from surefoot.base.paths import StrPath
from surefoot.base.seeds import rng_for
from surefoot.base.text import format_number
from surefoot.base.user_code import UNNAMED, resolve_override
from surefoot.core.trees import ModuleLike
from surefoot.envs.episodes import info_metrics, warn_of_missing_keys
from surefoot.envs.factory import EnvFactory, EnvLike
from surefoot.envs.task_distribution import CompiledTasks, Task, TaskDistribution, draws_tasks
from surefoot.envs.unused_settings import warn_of_unused_settings
from surefoot.envs.wrappers import Wrappers
from surefoot.meta.adapter import Adapter
from surefoot.meta.config import MetaConfig
from surefoot.meta.inner_loop import InnerLoop
from surefoot.meta.report import ADAPT_REPORT
from surefoot.meta.sampler import EnvSampler
from surefoot.meta.spec import AdaptSpec
from surefoot.ppo.batch import Batch
from surefoot.ppo.policy import Policy
from surefoot.ppo.spec import EnvRecord, Kwargs
from surefoot.runs.algorithm import Algorithm, CallbackLike, Ending, Plan, RunContext, RunResult
from surefoot.runs.checkpoint import Checkpoint
from surefoot.runs.config import RunConfig
from surefoot.runs.intervals import mean_and_margin
from surefoot.runs.launch import Method
from surefoot.runs.metrics import Metrics

PLOTTED_TASKS, PLOTTED_EPISODES, PLOTTED_STEPS = 6, 10, 500
"""How many trajectories are kept for the report, when the observation is a point in the plane."""


@dataclass(frozen=True)
class Adaptation:
    """What `adapt` returns. Its lists of numbers start before the first update."""

    policies: list[Policy]
    """One for each task."""
    tasks: list[Task]
    returns: Float[np.ndarray, "rounds tasks episodes"]
    """Of every episode, before each update and after the last."""
    steps: int
    infos: list[dict[str, float]] = dataclasses.field(default_factory=list)
    """For each round, any `success_rate`, and the mean of each of `info_keys` as `info/<key>`."""

    @property
    def success_rates(self) -> list[float] | None:
        """The fraction of episodes whose last `info` has a true `is_success` or `success`."""
        rates = [info.get("success_rate") for info in self.infos]
        return [rate or 0.0 for rate in rates] if rates.count(None) < len(rates) else None

    @property
    def policy(self) -> Policy:
        """The policy adapted to the first task."""
        return self.policies[0]

    @property
    def mean_returns(self) -> list[float]:
        return self.returns.mean(axis=(1, 2)).tolist()

    @property
    def intervals(self) -> list[tuple[float, float]]:
        """The 95% interval of each mean: over tasks, or with one task over episodes."""
        means, margins = mean_and_margin(self._samples.T)
        return list(zip((means - margins).tolist(), (means + margins).tolist(), strict=True))

    @property
    def improved(self) -> bool:
        """Whether the last return is above the first by more than chance would explain."""
        before, after = self._samples[[0, -1]]
        if len(self.tasks) > 1:
            gain, margin = mean_and_margin(after - before)
            return bool(gain > margin)
        margin = math.hypot(mean_and_margin(before)[1], mean_and_margin(after)[1])
        return len(after) > 1 and bool(after.mean() - before.mean() > margin)

    def caveat(self) -> str | None:
        if self.improved or len(self.returns) == 1:
            return None
        before, after = map(format_number, np.take(self.mean_returns, [0, -1]))
        return (
            f"Adapting brought no clear gain: the return went from {before} to {after}. Try more "
            "episodes or updates, or meta-train on tasks more like this one."
        )

    def __repr__(self) -> str:
        means = ", ".join(f"{mean:.4g}" for mean in self.mean_returns)
        if self.success_rates:
            means += f"], success_rates=[{', '.join(f'{rate:.3g}' for rate in self.success_rates)}"
        return f"Adaptation(mean_returns=[{means}], tasks={len(self.tasks)})"

    @property
    def _samples(self) -> np.ndarray:
        return self.returns.mean(axis=2) if len(self.tasks) > 1 else self.returns[:, 0]


def adapt(
    policy: Policy,
    env: EnvLike,
    updates: int = 3,
    episodes: int = 40,
    seed: int = 0,
    *,
    task: Any = None,
    tasks: int | None = None,
    vary: Mapping[str, tuple[float, float]] | None = None,
    env_kwargs: Kwargs | None = None,
    wrappers: Wrappers | None = None,
    horizon: int | None = None,
    learning_rate: float | None = None,
    max_kl: float | None = None,
    info_keys: Sequence[str] = (),
    out: StrPath | None = None,
    callback: CallbackLike | None = None,
    checkpoint_seconds: float = 0.0,
    max_seconds: float | None = None,
    tensorboard: bool = False,
    progress: bool = True,
) -> Adaptation:
    """Fit a copy of `policy` to a task, and measure the return after each update.

    Args:
        policy: A meta-trained policy, or any other. It is not changed.
        env: Any environment that `train` takes, used as it is; or a built-in family's name.
        updates: How many. One more batch is collected after the last, to measure it.
        episodes: Whole episodes in each batch.
        seed: Picks the tasks and the episodes.
        task: The task to set, for a family.
        tasks: Draw this many from a family, and adapt to each. By default one is drawn from a
            built-in family or from `vary`, unless `task` or `env_kwargs` sets it.
        vary: Ranges to draw tasks from, as in `meta_train`.
        env_kwargs: Keyword arguments for making the environment.
        wrappers: Gymnasium wrappers, as `train` takes them.
        horizon: Cut episodes here. By default where meta-training did.
        learning_rate: In place of the policy's own inner learning rate.
        max_kl: In place of the policy's own caps on how far an update may move it.
        info_keys: The entries of each episode's last `info` to log.
        out: A new or empty folder for the adapted policy, its metrics and a report.
        callback: Called as `callback(metrics, policy)` after each round of batches; True stops.
        checkpoint_seconds: The time between checkpoints. By default every round is saved.
        max_seconds: Stop when another round would end later than this. A run that stopped early
            has made one update more than it has measured, and can be resumed.
        tensorboard: Also write the metrics for TensorBoard, in `out`.
        progress: Whether to show progress on stderr.
    """
    family = TaskDistribution.of(env, env_kwargs, vary, wrappers)
    built_in = isinstance(env, str) and draws_tasks(env, env_kwargs)
    drawn = 1 if tasks is None and task is None and (built_in or vary) else tasks
    result = start_adapting(
        policy,
        family,
        out,
        updates=updates,
        episodes=episodes,
        seed=seed,
        task=task,
        tasks=drawn,
        horizon=horizon,
        learning_rate=learning_rate,
        max_kl=max_kl,
        info_keys=info_keys,
        config=RunConfig(
            checkpoint_seconds=checkpoint_seconds, max_seconds=max_seconds, tensorboard=tensorboard
        ),
        callback=callback,
        progress=progress,
    ).value
    if caveat := result.caveat():
        warnings.warn(caveat, stacklevel=2)
    return result


def start_adapting(
    policy: Policy,
    family: TaskDistribution,
    out: StrPath | None,
    *,
    task: Task,
    callback: CallbackLike | None,
    progress: bool = True,
    **fields: Any,
) -> RunResult[Adaptation]:
    """`fields` are those of an `AdaptSpec`, as the user gave them."""
    if task is not None and fields["tasks"] is not None:
        raise InputError("task names one task, and tasks draws fresh ones. Give only one.")
    count = 1 if fields["tasks"] is None else fields["tasks"]
    sizes = MetaConfig(
        episodes=fields["episodes"],
        tasks=count,
        horizon=fields["horizon"],
        info_keys=fields["info_keys"],
    )
    family = family.with_task(task)
    checked: dict[str, Any] = {
        "updates": whole_number("updates", fields["updates"], least=0),
        "seed": whole_number("seed", fields["seed"], least=0),
        "episodes": sizes.episodes,
        "horizon": sizes.horizon,
        "info_keys": sizes.info_keys,
        "tasks": None if fields["tasks"] is None else sizes.tasks,
    }
    spec = AdaptSpec(
        env=EnvRecord.of(family.env_factory),
        vary=family.vary,
        task=None,
        **fields | checked,
    )
    inputs = {"policy": policy, "env": family.env_factory, "task": task}
    return METHOD.start(spec, out, callback=callback, progress=progress, **inputs)


class State(NamedTuple):
    adapters: list[Adapter]
    """One for each task."""
    returns: Float[np.ndarray, "rounds tasks episodes"]
    steps: int
    trajectories: dict[str, np.ndarray]
    """`paths.<task>.before`, `.after` and `.goal`; NaN follows the end of an episode."""
    infos: list[dict[str, float]]


class Adapting(Algorithm[State]):
    """A step is one round: a batch on every task, and an update on it unless it is the last."""

    spec: AdaptSpec

    def __init__(
        self,
        spec: AdaptSpec,
        context: RunContext,
        *,
        policy: Policy | None = None,
        task: Task = None,
        env: EnvLike | EnvFactory | None = None,
        env_kwargs: Kwargs | None = None,
        wrappers: Wrappers | None = None,
        network: ModuleLike | str | None = None,
    ) -> None:
        if context.saved is not None:
            if "adapted" not in context.saved.metadata:
                raise NothingToResumeError(context.path)
            self._network = resolve_override(spec.network, network, "network")
            policy = Policy.from_checkpoint(context.saved, self._network)
            task = None if spec.tasks else spec.first_task()
        self._first = Adapter(policy, learning_rate=spec.learning_rate, max_kl=spec.max_kl)  # type: ignore[arg-type]
        config, agent = InnerLoop.of(self._first.policy).config, self._first.policy.agent.spec
        config = dataclasses.replace(config, horizon=spec.horizon or config.horizon)
        family = spec.family(env, env_kwargs, wrappers)
        if context.saved is None:
            warn_of_unused_settings(family)
        self._sampler = EnvSampler.for_policy(family, config, agent, context.resources)
        rng = rng_for(spec.seed, "tasks to adapt to")
        self._tasks = (
            self._sampler.sample_tasks(spec.tasks, rng, held_out=True) if spec.tasks else [task]
        )
        self._sampler.has_masks(self._tasks[0])  # Refuse a task that cannot be set.
        self._planar = self._sampler.tasks.env.observation_space.shape == (2,)
        self.spec = spec.replace(
            task=arguments_to_json({"task": self._tasks[0]}),
            network=(spec.network or UNNAMED) if agent.custom_network else None,
            horizon=config.horizon,
            learning_rate=None if spec.learning_rate is None else float(spec.learning_rate),
            max_kl=None if spec.max_kl is None else float(spec.max_kl),
        ).resolving(
            horizon=config.horizon or self._sampler.tasks.limit,
            learning_rate=spec.learning_rate or "the policy's own",
            max_kl=spec.max_kl or "the policy's own",
        )
        self.plan = Plan(
            config=spec.config,
            total=spec.updates + 1,
            unit="rounds",
            finished="updates",
            displayed={"return": "return", "success_rate": "success"},
        )

    def init(self, seed: int) -> State:
        returns = np.zeros((0, len(self._tasks), self.spec.episodes))
        return State([self._first] * len(self._tasks), returns, 0, self._goals(), [])

    def step(self, state: State, progress: float) -> tuple[State, Metrics]:
        spec, update, steps = self.spec, len(state.returns), state.steps
        adapters = [adapter._copy() for adapter in state.adapters]
        returns, infos, trajectories = [], [], dict(state.trajectories)
        for index, (task, adapter) in enumerate(zip(self._tasks, adapters, strict=True)):
            rng = rng_for(spec.seed, "adapting", update, index)
            ((batch, own),) = self._sampler.rollout_each(
                [(adapter.policy.agent, task, rng)], spec.episodes
            )
            infos += own
            returns.append(batch.reward.sum(axis=0, dtype=float))
            steps += int(np.count_nonzero(batch.valid))
            if self._planar and index < PLOTTED_TASKS:
                when = "after" if update else "before"
                trajectories[f"paths.{index}.{when}"] = self._points(batch)
            if update < spec.updates:
                adapter._learn(batch)
        logged = info_metrics(infos, spec.info_keys)
        if not update:
            warn_of_missing_keys(logged, spec.info_keys)
        history = np.concatenate([state.returns, [returns]])
        state = State(adapters, history, steps, trajectories, [*state.infos, logged])
        so_far = self._adaptation(state)
        low, high = so_far.intervals[-1]
        mean, margin = so_far.mean_returns[-1], (high - low) / 2
        return state, {"step": steps, "update": update, "return": mean, "margin": margin} | logged

    def save(self, state: State) -> Checkpoint:
        """The first task's policy; and while rounds are left, all that they need."""
        saved = self.model(state).to_checkpoint() | Checkpoint(state.trajectories, {})
        if len(state.returns) > self.spec.updates:
            return saved
        saved |= Checkpoint(
            {"returns": state.returns}, {"adapted": len(state.adapters), "infos": state.infos}
        )
        for index, adapter in enumerate(state.adapters):
            saved |= adapter.policy.to_checkpoint().nested(f"task.{index}")
        return saved

    def restore(self, saved: Checkpoint) -> State:
        returns, adapters = saved.arrays["returns"], []
        if not len(returns):
            return self.init(self.spec.seed)
        for index in range(len(self._tasks)):
            policy = Policy.from_checkpoint(saved.part(f"task.{index}"), self._network)
            adapters.append(self._first._copy(policy, returns[:, index].mean(axis=1).tolist()))
        trajectories = {name: x for name, x in saved.arrays.items() if name.startswith("paths.")}
        infos = saved.metadata.get("infos", [{}] * len(returns))
        return State(adapters, returns, saved.metadata["steps"], trajectories, infos)

    def counters(self, state: State) -> dict[str, int]:
        return {"steps": state.steps, "rounds": len(state.returns)}

    def model(self, state: State) -> Policy:
        return state.adapters[0].policy

    def result(self, state: State, ending: Ending) -> RunResult[Adaptation]:
        result = self._adaptation(state)
        summary = {
            "mean_returns": result.mean_returns,
            "intervals": result.intervals,
            "success_rates": result.success_rates,
            "infos": result.infos,
            "improved": result.improved,
            "warning": result.caveat(),
            "env": self.spec.label,
            "tasks": len(self._tasks),
            "episodes": self.spec.episodes,
        }
        return RunResult(result, summary)

    def _adaptation(self, state: State) -> Adaptation:
        policies = [adapter.policy for adapter in state.adapters]
        return Adaptation(policies, self._tasks, state.returns, state.steps, state.infos)

    def _goals(self) -> dict[str, np.ndarray]:
        """The tasks that are themselves points in the plane."""
        goals, family = {}, self._sampler.tasks
        for index, task in enumerate(self._tasks[:PLOTTED_TASKS] if self._planar else []):
            if task is None and isinstance(family, CompiledTasks):
                task = family.env.params
            is_pair = isinstance(task, tuple | list | np.ndarray) and np.size(task) == 2
            if is_pair and all(isinstance(x, float | int | np.number) for x in task):
                goals[f"paths.{index}.goal"] = np.array(task, np.float32)
        return goals

    def _points(self, batch: Batch) -> np.ndarray:
        kept = np.s_[:PLOTTED_STEPS, :PLOTTED_EPISODES]
        rows = np.concatenate([batch.observation[:1], batch.successor])[kept]
        valid = np.concatenate([batch.valid[:1], batch.valid])[kept]
        points = self._sampler.observations.vector(rows)[..., :2]
        return np.where(valid[..., None], points, np.nan).astype(np.float32)


METHOD = Method(Adapting, ADAPT_REPORT)
