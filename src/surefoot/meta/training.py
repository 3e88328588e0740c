"""Starting a meta-training run, and going on with one."""

import dataclasses
import time
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from surefoot.base.checks import check_names, check_total
from surefoot.base.console import log_message
from surefoot.base.user_code import resolve
from surefoot.core.optimizers import UserOptimizer
from surefoot.envs.factory import EnvLike
from surefoot.envs.task_distribution import TaskDistribution
from surefoot.meta.config import MetaConfig
from surefoot.meta.job import MetaJob, read_meta_record
from surefoot.meta.loop import run_loop
from surefoot.meta.trainer import MetaTrainer, State
from surefoot.ppo.agent import NetworkLike
from surefoot.ppo.loop import Callback
from surefoot.ppo.policy import Policy, initial_policy
from surefoot.ppo.training import Result
from surefoot.runs.checkpoint import Checkpoint
from surefoot.runs.folder import Record, RunFolder, require_empty_dir
from surefoot.runs.recorder import recording
from surefoot.runs.tensorboard import import_tensorboard


def meta_train(
    family: EnvLike,
    iterations: int | None = None,
    seed: int = 0,
    out: str | PathLike[str] | None = None,
    config: MetaConfig | None = None,
    *,
    steps: int | None = None,
    vary: Mapping[str, tuple[float, float]] | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    init: Policy | str | PathLike[str] | None = None,
    network: NetworkLike | None = None,
    optimizer: UserOptimizer | str | None = None,
    ray: str | None = None,
    callback: Callback | None = None,
    progress: bool = True,
) -> Policy:
    """Train a policy that `adapt` can fit to a new task of `family` in a few episodes.

    Args:
        family: A built-in family, such as "navigation"; an environment with `sample_tasks` and
            `set_task`, named in any way that `train` takes; or any environment, with `vary`.
        iterations: By default the preset's, or 200.
        seed: One seed gives one result on a CPU.
        out: A new or empty folder for the run. Without one, nothing is written.
        config: Taken whole. Without one, a built-in family gets its preset.
        steps: The length in environment steps, in place of `iterations`.
        vary: Ranges of the environment's keyword arguments or attributes, as `{"g": (5, 15)}`.
        env_kwargs: Keyword arguments for making the environment.
        init: A policy, or the path of one, whose weights and statistics to start from.
        network: Your own Equinox module, or a function `(inputs, outputs, key)` that builds one.
        optimizer: For the outer step: an Optax optimiser, or a function of the learning rate.
        ray: The address of a Ray cluster to work on, or "auto".
        callback: Called as `callback(metrics, policy)` after each iteration; True stops the run.
        progress: Whether to show progress and notices on stderr.
    """
    own = {"network": network, "optimizer": optimizer, "init": init}
    job = MetaJob.of(
        TaskDistribution.of(family, env_kwargs, vary), config, seed, iterations, steps, **own
    )
    path = None if out is None else Path(out)
    return start(job, path, ray=ray, callback=callback, progress=progress).policy


def start(
    job: MetaJob,
    out: Path | None,
    *,
    ray: str | None = None,
    callback: Callback | None = None,
    progress: bool = True,
) -> Result:
    if out is not None:
        require_empty_dir(out)
    session = _Session(job, ray, callback, progress)
    with session.trainer as trainer:
        state = trainer.init()
        if out is None:
            return session.run(state, None)
        with session.create(out) as folder:
            return session.record(state, folder, trainer.to_checkpoint(state))


def prepare(job: MetaJob, out: Path) -> None:
    """Make the run's folder, and leave all of the training to `proceed`."""
    alone = dataclasses.replace(job, config=dataclasses.replace(job.config, workers=1))
    session = _Session(alone, None, None, progress=False)
    session.job = job
    with session.trainer, session.create(out):
        pass


def proceed(
    path: Path,
    *,
    iterations: int | None = None,
    steps: int | None = None,
    changes: Mapping[str, Any] | None = None,
    env: EnvLike | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    network: Any = None,
    optimizer: Any = None,
    ray: str | None = None,
    callback: Callback | None = None,
    progress: bool = True,
) -> Result:
    """Go on from the last checkpoint. `changes` to the config hold for this call only."""
    record = read_meta_record(path)
    check_names(changes or {}, MetaConfig.names(), where="A meta-training run")
    with RunFolder(path) as folder:
        saved = folder.read_checkpoint()
        old = MetaJob.from_record(record, env, env_kwargs, network, optimizer)
        job = old.lasting(iterations, steps)
        done = job.done(saved.metadata["iteration"], saved.metadata["steps"])
        if (job.unit, job.total) != (old.unit, old.total):
            check_total(job.unit, job.total, done)
        policy = Policy.from_checkpoint(saved, job.network)
        config = dataclasses.replace(job.config, **(changes or {}))
        job = dataclasses.replace(job, config=config, init=policy)
        session, amended = _Session(job, ray, callback, progress), job.amend(record)
        with session.trainer as trainer:
            state = trainer.restore(saved, policy)
            return session.record(state, folder, saved, None if amended == record else amended)


class _Session:
    def __init__(
        self, job: MetaJob, ray: str | None, callback: Callback | None, progress: bool
    ) -> None:
        self.job, self._callback, self._progress = job, callback, progress
        self._began = time.monotonic()
        if job.config.tensorboard:
            import_tensorboard()
        self.trainer = MetaTrainer(
            job.family,
            job.config,
            job.seed,
            init=None if job.init is None else initial_policy(job.init, resolve(job.network)),
            network=job.network,
            optimizer=job.optimizer,
            ray=ray,
            notify=log_message if progress else lambda _: None,
        )

    def create(self, out: Path) -> RunFolder:
        trainer, state = self.trainer, self.trainer.init()
        custom = trainer.policy(state).agent.spec.custom_network
        record = self.job.to_record(backend=trainer.stage.backend, custom_network=custom)
        return RunFolder.create(out, record, trainer.to_checkpoint(state))

    def record(
        self, state: State, folder: RunFolder, last: Checkpoint, changed: Record | None = None
    ) -> Result:
        config = self.job.config
        with recording(folder, last, config.checkpoint_seconds, config.tensorboard, changed) as log:
            result = self.run(state, log)
        return result._replace(summary=result.summary | {"path": str(folder.path)})

    def run(self, state: State, recorder: Any) -> Result:
        job, trainer = self.job, self.trainer
        state, reason, scores = run_loop(
            job, trainer, state, recorder, self._callback, self._progress
        )
        summary = {
            "steps": state.steps,
            "iterations": state.iteration,
            "seconds": time.monotonic() - self._began,
            "compile_seconds": trainer.compile_seconds,
            "backend": trainer.stage.backend,
            "workers": len(trainer.scheduler.pool.workers),
            "seed": job.seed,
            "stopped_by": reason,
            "eval_return": scores.get("eval_return"),
            "eval_returns": [value for name, value in scores.items() if name != "eval_return"],
        }
        return Result(trainer.policy(state), summary)
