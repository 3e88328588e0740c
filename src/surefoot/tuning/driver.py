"""Running a search of hyperparameters: its trials, and then the confirmation of the best."""

import contextlib
import tempfile
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

import msgspec

from surefoot.base.checks import check_total, require
from surefoot.base.console import log_message
from surefoot.base.errors import InputError, RunError
from surefoot.base.text import format_number
from surefoot.base.user_code import resolve
from surefoot.ppo import training
from surefoot.ppo.agent_spec import AgentSpec
from surefoot.ppo.policy import initial_policy
from surefoot.runs.algorithm import Callback, Driver, RunContext, RunResult
from surefoot.runs.curves import read_curves
from surefoot.runs.folder import RECORD, read_model
from surefoot.runs.grid import MemberRecord
from surefoot.runs.launch import Method
from surefoot.runs.members import Job, MemberResult, Status, fraction_done
from surefoot.runs.progress import Progress
from surefoot.runs.trainer import SweepOptions, Trainer
from surefoot.tuning.report import REPORT
from surefoot.tuning.result import TuneResult
from surefoot.tuning.search_space import default_variables, describe_variable
from surefoot.tuning.spec import MAX_TRIALS, TuneSpec
from surefoot.tuning.strategy import Strategy
from surefoot.tuning.trials import Confirmation, Trial, Trials

INIT = "init.safetensors"
MAX_FAILURES = 3
"""After so many failures in a row, the cause is taken to lie outside the settings."""
MIN_ROUNDS = 4
"""Unless told otherwise, at most 1 / this of the trials run at once, so later ones can learn."""


class Tuning(Driver):
    """`fixed` names the settings that the user gave, which the default space leaves out."""

    spec: TuneSpec

    def __init__(
        self,
        spec: TuneSpec,
        context: RunContext,
        *,
        env: object = None,
        env_kwargs: object = None,
        wrappers: object = None,
        eval_env: object = None,
        eval_env_kwargs: object = None,
        network: Any = None,
        optimizer: object = None,
        curiosity_model: object = None,
        init: object = None,
        default_rollout: bool = False,
        fixed: Collection[str] = (),
        ray: str | None = None,
        parallel: int | None = None,
        workers: int | None = None,
    ) -> None:
        assert context.path is not None
        self._context, self._folder = context, context.path
        self._options = SweepOptions(
            parallel=parallel,
            vectorize=False,
            ray=ray,
            callback=context.callback,
            progress=context.progress,
        )
        if context.resumed and spec.init is not None:
            init = self._folder / INIT
        self._inputs: dict[str, Any] = {
            "env": env,
            "env_kwargs": env_kwargs,
            "wrappers": wrappers,
            "eval_env": eval_env,
            "eval_env_kwargs": eval_env_kwargs,
            "network": network,
            "optimizer": optimizer,
            "curiosity_model": curiosity_model,
            "init": init,
        }
        self._for_this_call = {"workers": workers}
        require(spec.trials <= MAX_TRIALS, "trials", spec.trials, f"be at most {MAX_TRIALS:,}", 30)
        rule = "be at least 1, as trials are compared by their evaluation"
        require(spec.config.eval_episodes > 0, "eval_episodes", 0, rule, 10)
        self._trials = Trials.read(self._folder) if context.resumed else Trials()
        check_total("trials", spec.trials, len(self._trials.search))
        self.spec = self._check_baseline(spec, default_rollout, fixed)
        self._strategy = Strategy(self.spec)
        if not self._trials.search:
            self._strategy.propose([])  # Refuses a space with no valid settings.
        self._active: list[Trial] = []
        """The runs that were handed to the trainer, in its order."""
        self._fractions: dict[int, float] = {}
        self._failures: list[Trial] = []

    def create_files(self, folder: Path) -> None:
        self._trials.write(folder)
        if (init := self._inputs["init"]) is not None:
            initial_policy(init, resolve(self._inputs["network"])).save(folder / INIT)

    def run(self, callback: Callback | None) -> RunResult[TuneResult]:
        """The trainer gets the callback as it was given, since a worker needs its name."""
        spec, trials = self.spec, self._trials
        if trials.confirmation and trials.confirmation.trials != spec.trials:
            trials.confirmation = None
        for trial in trials.runs if trials.confirmation is None else trials.runs[spec.trials :]:
            if trial.state == "failed":  # The user may have mended the cause.
                trial.state, trial.error = "running", None
        job = Job(
            training.METHOD, self._inputs | self._for_this_call, self._options.callback, False
        )
        space = (f"{name}: {describe_variable(each)}" for name, each in spec.space.items())
        self._context.notify(f"Searching {'; '.join(space)}.")
        total = spec.trials + 2 * spec.confirm_seeds
        shown, ended = self._context.progress, sum(run.state != "running" for run in trials.runs)
        self._bar = Progress(str(self._folder), ended, total, shown=shown, unit="runs")
        with contextlib.ExitStack() as resources, self._bar:
            self._trainer = trainer = Trainer(job, self._folder, [], self._options, resources)
            for run in [run for run in trials.runs if run.state == "running"]:
                self._start(run)
            self._fill()
            if trainer.members:
                trainer.choose_workers(self._options.parallel or max(spec.trials // MIN_ROUNDS, 2))
                self._fill()
                trainer.train(self._on_status)
        return self._finish()

    def _check_baseline(
        self, spec: TuneSpec, default_rollout: bool, fixed: Collection[str]
    ) -> TuneSpec:
        """Make a run of it, to refuse bad input early and to learn what the environment decides."""
        baseline = spec.training({})
        placement: dict[str, object] = {
            "device": spec.config.device,
            "devices": spec.config.devices,
        }
        placement["max_seconds"] = spec.config.max_seconds
        if self._options.ray is not None:  # This machine need not have the cluster's devices.
            baseline = baseline.with_settings({"device": "cpu", "devices": 1})
        with tempfile.TemporaryDirectory(prefix="surefoot-") as scratch:
            inputs = self._inputs | {"default_rollout": default_rollout}
            made: Any = training.METHOD.prepare(baseline, Path(scratch), **inputs)
            agent = AgentSpec.from_json(read_model(Path(scratch)).metadata["policy"])
        config = made.with_settings(placement).config
        learns_std = agent.actions.continuous > 0 and spec.init is None
        space = spec.space or default_variables(config, learns_std=learns_std, fixed=fixed)
        searched = dict.fromkeys(space, "searched")
        spec = spec.replace(config=config, backend=made.backend, space=space)
        eval_every = Strategy(spec).eval_every
        return spec.resolving(**made.resolved | searched | {"eval_every": eval_every})

    def _fill(self) -> None:
        """Start trials while there are idle workers; after the last has ended, the confirmation."""
        spec, trials, strategy = self.spec, self._trials, self._strategy
        search = trials.search
        elapsed, limit = time.monotonic() - self._context.began, spec.config.max_seconds
        has_result = any(trial.state == "complete" for trial in search)
        total = len(search) if limit and elapsed > limit and has_result else spec.trials
        while len(search) < total and len(self._failures) < MAX_FAILURES:
            if sum(trial.state == "running" for trial in search) >= self._trainer.width:
                return
            member = MemberRecord(
                f"trials/trial-{len(search)}",
                spec.seed + len(search),
                strategy.propose(search),
                stop_below=strategy.thresholds(search),
            )
            search.append(Trial(member))
            self._start(search[-1])
        has_ended = len(search) == total and all(t.state != "running" for t in search)
        if has_ended and not trials.confirmation and (best := strategy.best(search)) is not None:
            first, folder = spec.seed + total, f"confirmation-{total}"
            seeds = range(first, first + spec.confirm_seeds)
            tuned, baseline = (
                [Trial(MemberRecord(f"{folder}/{name}/seed-{n}", n, settings)) for n in seeds]
                for name, settings in (("tuned", search[best].member.settings), ("baseline", {}))
            )
            trials.confirmation = Confirmation(total, best, tuned, baseline)
            trials.write(self._folder)
            for run in tuned + baseline:
                self._start(run)

    def _start(self, run: Trial) -> None:
        """It is recorded first, so a folder that is missing can be made on resuming."""
        self._trials.write(self._folder)
        member = run.member
        if not (self._folder / member.folder / RECORD).exists():
            is_trial = any(run is trial for trial in self._trials.search)
            evaluation = {"eval_every": self._strategy.eval_every} if is_trial else {}
            spec = self.spec.training(member.settings | evaluation)
            settings = {name: getattr(spec.config, name) for name in member.settings}
            try:
                member = msgspec.structs.replace(member, settings=settings)
                self._trainer.prepare(member, spec, self._inputs)
            except InputError as error:  # These settings do not suit this environment.
                return self._end(run, MemberResult(error=str(error)))
        self._active.append(run)
        self._trainer.add(member)

    def _on_status(self, index: int, status: Status) -> None:
        if isinstance(status, MemberResult):
            self._fractions.pop(index, None)
            self._end(self._active[index], status)
            self._fill()
        else:
            self._fractions[index] = fraction_done(status)
        done = sum(run.state != "running" for run in self._trials.runs)
        scores = [t.score or 0.0 for t in self._trials.search if t.state == "complete"]
        caption = f"best trial {format_number(max(scores))}" if scores else ""
        self._bar.advance(round(done + sum(self._fractions.values()), 1), caption)

    def _end(self, run: Trial, outcome: MemberResult) -> None:
        if (summary := outcome.summary) is None:
            run.state, run.error = "diverged" if outcome.diverged else "failed", outcome.error
            reason = (outcome.error or "").splitlines()[-1]
            log_message(f"warning: {run.member.folder} {run.state}. {reason}")
        else:
            run.state = "stopped" if summary["stopped_by"] == "callback" else "complete"
            run.score, run.steps = summary["eval_return"], summary["steps"]
            curve = read_curves(self._folder / run.member.folder).get("eval_return")
            for steps in self._strategy.milestones:
                if curve is not None and curve.steps[-1] >= steps:
                    run.milestones[steps] = float(curve.values[curve.steps >= steps][0])
        self._failures = [*self._failures, run] if run.state == "failed" else []
        self._trials.write(self._folder)

    def _finish(self) -> RunResult[TuneResult]:
        search, confirmation = self._trials.search, self._trials.confirmation
        if confirmation is None:
            METHOD.write_report(self._folder)
            failed = self._failures or [trial for trial in search if trial.error]
            cause = f" In {failed[-1].member.folder}:\n{failed[-1].error}" if failed else ""
            if len(self._failures) >= MAX_FAILURES:
                raise RunError(f"{len(self._failures)} trials in a row failed.{cause}")
            raise RunError(f"No trial ran to its end, so there is no best one.{cause}")
        result = TuneResult.of(self._folder, self.spec, search, confirmation)
        result.write_config_file()
        confirmed = {
            name: side
            and {"mean": side.mean, "interval": side.interval}
            | {"scores": [member.score for member in side.members]}
            for name, side in (("tuned", result.tuned), ("baseline", result.baseline))
        }
        summary = {
            "settings": result.settings,
            "best_trial": confirmation.best,
            **confirmed,
            "config_file": str(result.config_file),
            "trials": [trial._asdict() | {"path": str(trial.path)} for trial in result.trials],
            "steps": sum(run.steps for run in self._trials.runs),
            "seconds": time.monotonic() - self._context.began,
            "stopped_by": "trials" if len(search) == self.spec.trials else "max_seconds",
            "table": result.table(),
            "verdict": result.verdict(),
        }
        return RunResult(result, summary)


METHOD = Method(Tuning, REPORT)
