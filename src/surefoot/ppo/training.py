"""Starting a run, and going on with one."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from surefoot.base.checks import check_total, whole_number
from surefoot.base.console import log_message
from surefoot.core.optimizers import UserOptimizer
from surefoot.envs.factory import EnvFactory, EnvLike
from surefoot.ppo.agent import NetworkLike
from surefoot.ppo.bonus_models import ModelLike
from surefoot.ppo.config import PPOConfig
from surefoot.ppo.job import Job, evaluation_recipe, read_job_record
from surefoot.ppo.loop import Callback, run_loop
from surefoot.ppo.policy import Policy
from surefoot.ppo.state import State, restore, to_checkpoint
from surefoot.ppo.trainer import PPO
from surefoot.ppo.validation import Validator
from surefoot.runs.checkpoint import Checkpoint
from surefoot.runs.folder import Record, RunFolder, require_empty_dir
from surefoot.runs.progress import Progress
from surefoot.runs.recorder import Recorder, recording
from surefoot.runs.tensorboard import import_tensorboard


def train(
    env: EnvLike,
    steps: int | None = None,
    seed: int = 0,
    out: str | PathLike[str] | None = None,
    config: PPOConfig | None = None,
    init: Policy | str | PathLike[str] | None = None,
    eval_env: EnvLike | None = None,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    eval_env_kwargs: Mapping[str, Any] | None = None,
    network: NetworkLike | None = None,
    optimizer: UserOptimizer | str | None = None,
    curiosity_model: ModelLike | None = None,
    callback: Callback | None = None,
    progress: bool = True,
) -> Policy:
    """Train a policy with PPO, and return it as it is after the last update.

    Args:
        env: A Gymnasium id, `file.py:name`, `package.module:name`, a factory, or a live
            environment: single, vector or compiled.
        steps: Environment steps, rounded up to whole rollouts. By default the preset's, or 200,000.
        seed: One seed gives one result on a CPU.
        out: A new or empty folder for the run. Without one, nothing is written.
        config: Taken whole. Without one, a known task gets its preset and any other the defaults.
        init: A policy, or the path of one, whose weights and statistics to start from.
        eval_env: Where periodic evaluation plays, if not in copies of `env`.
        env_kwargs: Keyword arguments for making `env`.
        eval_env_kwargs: The same for `eval_env`; given alone, for evaluation's copies of `env`.
        network: Your own Equinox module, or a function `(inputs, outputs, key)` that builds one.
        optimizer: An Optax optimiser, or a function from a learning rate to one.
        curiosity_model: Your own source of a bonus, or a function `(features, actions, key)`.
        callback: Called as `callback(metrics, policy)` after each update; True stops the run.
        progress: Whether to show progress and notices on stderr.
    """
    job = Job(
        env=EnvFactory.of(env, env_kwargs),
        eval_env=evaluation_recipe(env, env_kwargs, eval_env, eval_env_kwargs),
        seed=seed,
        steps=steps,
        config=config,
        network=network,
        optimizer=optimizer,
        curiosity_model=curiosity_model,
        init=init,
    )
    return start(
        job, None if out is None else Path(out), callback=callback, progress=progress
    ).policy


class Result(NamedTuple):
    policy: Policy
    summary: dict[str, Any]


def start(
    job: Job, out: Path | None, *, callback: Callback | None = None, progress: bool = True
) -> Result:
    if out is not None:
        require_empty_dir(out)
    with _Session.open(job, progress) as session:
        if out is None:
            return session.run(None, callback)
        with session.create(out) as folder:
            return session.record(folder, to_checkpoint(session.state), callback)


def prepare(job: Job, out: Path) -> None:
    """Make the run's folder, and leave all of the training to `proceed`."""
    with _Session.open(job, progress=False) as session, session.create(out):
        pass


def proceed(
    path: Path,
    *,
    steps: int | None = None,
    changes: Mapping[str, Any] | None = None,
    env: EnvLike | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    eval_env: EnvLike | None = None,
    eval_env_kwargs: Mapping[str, Any] | None = None,
    network: Any = None,
    optimizer: Any = None,
    curiosity_model: Any = None,
    callback: Callback | None = None,
    progress: bool = True,
) -> Result:
    """Go on from the last checkpoint. `changes` to the config hold for this call only."""
    record = read_job_record(path)
    with RunFolder(path) as folder:
        saved = folder.read_checkpoint()
        job = Job.from_record(
            record,
            env=env,
            env_kwargs=env_kwargs,
            eval_env=eval_env,
            eval_env_kwargs=eval_env_kwargs,
            network=network,
            optimizer=optimizer,
            curiosity_model=curiosity_model,
        )
        assert job.config is not None
        total = job.steps if steps is None else whole_number("steps", steps, least=1)
        if total and total != job.steps:
            check_total("steps", total, saved.metadata["steps"])
        config = dataclasses.replace(job.config, **(changes or {}))
        init = Policy.from_checkpoint(saved, job.network)
        job = dataclasses.replace(job, steps=total, config=config, init=init)
        with _Session.open(job, progress, saved) as session:
            amended = job.amend(record)
            return session.record(folder, saved, callback, None if amended == record else amended)


@dataclasses.dataclass
class _Session:
    """A job with its environments open and its arguments checked, ready to train."""

    job: Job
    ppo: PPO
    state: State
    validator: Validator
    progress: bool
    began: float

    @classmethod
    @contextlib.contextmanager
    def open(
        cls, job: Job, progress: bool, saved: Checkpoint | None = None
    ) -> Iterator["_Session"]:
        began, notify = time.monotonic(), log_message if progress else lambda _: None
        if isinstance(job.config, PPOConfig) and job.config.tensorboard:
            import_tensorboard()
        own = {
            name: getattr(job, name) for name in ("init", "network", "optimizer", "curiosity_model")
        }
        with PPO(job.env, job.config, steps=job.steps, notify=notify, **own) as ppo:
            state = ppo.init(job.seed, steps=saved.metadata["steps"] if saved else 0)
            state = restore(state, saved) if saved else state
            with Validator(
                job.eval_env or job.env,
                state.learner.agent.spec,
                ppo.config,
                training=ppo.pool,
                steps=ppo.steps,
                seed=state.seed,
                notify=notify,
            ) as validator:
                yield cls(job, ppo, state, validator, progress, began)

    def create(self, out: Path) -> RunFolder:
        ppo, custom = self.ppo, self.state.learner.agent.spec.custom_network
        record = self.job.to_record(
            steps=ppo.steps, config=ppo.config, backend=ppo.backend, custom_network=custom
        )
        return RunFolder.create(out, record, to_checkpoint(self.state))

    def record(
        self,
        folder: RunFolder,
        last: Checkpoint,
        callback: Callback | None,
        changed: Record | None = None,
    ) -> Result:
        """Train into `folder`, and leave a report there."""
        config = self.ppo.config
        with recording(folder, last, config.checkpoint_seconds, config.tensorboard, changed) as log:
            result = self.run(log, callback)
        return result._replace(summary=result.summary | {"path": str(folder.path)})

    def run(self, recorder: Recorder | None, callback: Callback | None) -> Result:
        ppo = self.ppo
        bar = Progress(self.job.env.label, self.state.steps, ppo.steps, shown=self.progress)
        state, reason, score = run_loop(ppo, self.state, self.validator, recorder, callback, bar)
        summary = {
            "steps": state.steps,
            "seconds": time.monotonic() - self.began,
            "compile_seconds": ppo.compile_seconds,
            "backend": ppo.backend,
            "seed": state.seed,
            "stopped_by": reason,
            "eval_return": score,
        }
        return Result(ppo.policy(state), summary)
