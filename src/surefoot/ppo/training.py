"""A PPO run: the algorithm as the training loop sees it, with its evaluation and checkpoints."""

import dataclasses
import math

import numpy as np

from surefoot.base.paths import StrPath
from surefoot.base.seeds import derive_seed
from surefoot.base.user_code import UNNAMED, resolve_override
from surefoot.core.arrays import PyTree
from surefoot.core.optimizers import UserOptimizer
from surefoot.core.trees import ModuleLike, from_arrays, to_arrays
from surefoot.envs.factory import EnvFactory, EnvLike
from surefoot.envs.subproc_vec_env import WorkerConfig
from surefoot.ppo.agent_spec import AgentSpec
from surefoot.ppo.algorithm import PPO, State
from surefoot.ppo.evaluation import evaluation_warnings, make_eval_env, policy_fn, run_episodes
from surefoot.ppo.policy import Policy
from surefoot.ppo.report import REPORT
from surefoot.ppo.spec import NO_ENV, Kwargs, PPOSpec
from surefoot.runs.algorithm import Algorithm, Ending, Interval, Plan, RunContext, RunResult
from surefoot.runs.checkpoint import Checkpoint
from surefoot.runs.launch import Method
from surefoot.runs.metrics import Metrics

MIN_EVAL_INTERVAL = 20_000


class PPOTraining(Algorithm[State]):
    """`default_config` says that the user gave none, so it may adapt to the number of copies."""

    spec: PPOSpec

    def __init__(
        self,
        spec: PPOSpec,
        context: RunContext,
        *,
        env: EnvLike | EnvFactory | None = None,
        env_kwargs: Kwargs | None = None,
        eval_env: EnvLike | EnvFactory | None = None,
        eval_env_kwargs: Kwargs | None = None,
        network: ModuleLike | str | None = None,
        optimizer: UserOptimizer | str | None = None,
        curiosity_model: ModuleLike | str | None = None,
        init: Policy | StrPath | None = None,
        default_config: bool = False,
    ) -> None:
        self._context, config = context, spec.config
        factory = self._eval_factory = spec.env.factory(env, env_kwargs)
        if eval_env is not None or spec.eval_env is not None:
            record = spec.eval_env or NO_ENV
            self._eval_factory = record.factory(eval_env, eval_env_kwargs, "eval_env")
        elif eval_env_kwargs is not None:
            self._eval_factory = spec.env.factory(env, factory.kwargs | dict(eval_env_kwargs))
        network = resolve_override(spec.network, network, "network")
        if context.saved is not None:
            init = Policy.from_checkpoint(context.saved, network)
            config = dataclasses.replace(config, backend=spec.backend)  # type: ignore[arg-type]
        ppo = PPO(
            factory,
            None if default_config else config,
            steps=spec.steps,
            init=init,
            network=network,
            optimizer=resolve_override(spec.optimizer, optimizer, "optimizer"),
            curiosity_model=resolve_override(
                spec.curiosity_model, curiosity_model, "curiosity_model"
            ),
            notify=context.notify,
        )
        self._ppo = context.resources.enter_context(ppo)
        self.spec = spec.replace(config=ppo.config, backend=ppo.backend)
        if isinstance(init, Policy) and init.agent.spec.custom_network and network is None:
            self.spec = self.spec.replace(network=UNNAMED)
        self._warned: set[str] = set()

    def init(self, seed: int, steps: int = 0) -> State:
        state, config = self._ppo.init(seed, steps=steps), self.spec.config
        self.plan = Plan(
            config=config,
            total=self.spec.steps,
            evaluation=self._open_evaluation(state.learner.agent.spec),
            displayed={"episode_return": "return", "eval_return": "evaluation"},
        )
        return state

    def step(self, state: State, progress: float) -> tuple[State, Metrics]:
        return self._ppo.update(*self._ppo.collect(state))

    def evaluate(self, state: State) -> Metrics:
        """The same episodes each time, but not those that `surefoot.evaluate` rolls out."""
        config, envs = self.spec.config, self._eval_envs
        result = run_episodes(
            policy_fn(self.model(state), envs),
            envs,
            label=self._eval_factory.label,
            episodes=config.eval_episodes,
            seed=derive_seed(state.seed, "validation"),
            max_steps=config.eval_max_steps,
        )
        for warning in evaluation_warnings(result, config.info_keys, "eval_max_steps"):
            if warning not in self._warned:
                self._warned.add(warning)
                self._context.notify(warning)
        metrics = {"eval_return": result.mean_return, "eval_length": result.mean_length}
        if result.success_rate is not None:
            metrics["eval_success_rate"] = result.success_rate
        infos = {f"eval_info/{k}": v for k, v in result.info.items() if k in config.info_keys}
        return metrics | infos

    def save(self, state: State) -> Checkpoint:
        """A policy file that also holds what training needs to continue."""
        arrays: dict[str, np.ndarray] = {}
        for name, tree in _saved_trees(state).items():
            arrays |= to_arrays(tree, name)
        return self.model(state).to_checkpoint() | Checkpoint(arrays, {"updates": state.updates})

    def restore(self, saved: Checkpoint) -> State:
        fresh = self.init(self.spec.seed, saved.metadata["steps"])  # It has the saved policy.
        trees = {k: from_arrays(like, saved.arrays, k) for k, like in _saved_trees(fresh).items()}
        runner = trees.pop("runner", fresh.runner)
        learner = fresh.learner._replace(**trees)
        return fresh._replace(learner=learner, runner=runner, updates=saved.metadata["updates"])

    def counters(self, state: State) -> dict[str, int]:
        return {"steps": state.steps}

    def model(self, state: State) -> Policy:
        return self._ppo.policy(state)

    def score(self, state: State, evaluation: Metrics) -> float:
        return float(evaluation["eval_return"])

    def result(self, state: State, ending: Ending) -> RunResult[Policy]:
        eval_return = ending.last_metrics.get("eval_return")
        summary = {"backend": self.spec.backend, "eval_return": eval_return}
        return RunResult(self.model(state), summary)

    def _open_evaluation(self, agent: AgentSpec) -> Interval | None:
        """Environments of its own, so that training is undisturbed. Returns when to use them."""
        config, factory, training = self.spec.config, self._eval_factory, self._ppo.pool
        if not config.eval_episodes:
            return None
        rounds = math.ceil(config.eval_episodes / config.num_envs)
        indices = range(config.num_envs, config.num_envs + math.ceil(config.eval_episodes / rounds))
        workers = WorkerConfig(
            config.workers if training and factory.makes_copies else 0,
            config.step_timeout,
            config.worker_restarts,
            self._context.notify,
        )
        self._eval_envs = make_eval_env(agent, factory, indices, workers)
        self._context.resources.callback(self._eval_envs.close)
        if training and training.identities & self._eval_envs.identities:
            self._context.notify(
                f"{factory.label} is the environment in training, so it is evaluated only at the "
                "end. Give a separate eval_env for more."
            )
            return Interval(math.inf, "steps")
        return Interval(config.eval_every or max(self.spec.steps // 10, MIN_EVAL_INTERVAL), "steps")


def _saved_trees(state: State) -> dict[str, PyTree]:
    trees = {"optimizer": state.learner.optimizer, "curiosity": state.learner.curiosity}
    # A Python environment cannot be saved, so its episodes in progress start again.
    if state.runner.done is not None:
        trees |= {"episodes": state.learner.episodes, "runner": state.runner}
    return trees


METHOD = Method(PPOTraining, REPORT)
