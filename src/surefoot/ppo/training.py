"""A PPO run: the algorithm as the training loop sees it, with its evaluation and checkpoints."""

import contextlib
import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial

import msgspec
import numpy as np

from surefoot.base.paths import StrPath
from surefoot.base.seeds import derive_seed
from surefoot.base.user_code import UNNAMED, resolve_override
from surefoot.core.arrays import PyTree
from surefoot.core.optimizers import UserOptimizer
from surefoot.core.trees import ModuleLike, from_arrays, stack, to_arrays
from surefoot.envs.compiled import CompiledEnv
from surefoot.envs.episodes import success_rate, warn_of_missing_keys
from surefoot.envs.factory import EnvFactory, EnvLike
from surefoot.envs.make import make_env, make_vec_env
from surefoot.envs.packed import pack_env
from surefoot.envs.subproc_vec_env import DEFAULT_TIMEOUT, WorkerConfig
from surefoot.envs.wrappers import Wrappers
from surefoot.ppo.agent import Agent
from surefoot.ppo.agent_spec import AgentSpec
from surefoot.ppo.algorithm import PPO, State
from surefoot.ppo.blocks import Member, Population, StateInBlock
from surefoot.ppo.compiled_evaluation import CompiledEvaluator, roll_out
from surefoot.ppo.evaluation import (
    Evaluation,
    evaluation_warnings,
    factory_for,
    policy_fn,
    run_episodes,
)
from surefoot.ppo.policy import Policy
from surefoot.ppo.report import REPORT
from surefoot.ppo.spec import NO_ENV, Kwargs, PPOSpec
from surefoot.runs.algorithm import Algorithm, Ending, Interval, Plan, RunContext, RunResult
from surefoot.runs.checkpoint import Checkpoint
from surefoot.runs.grid import settings_of
from surefoot.runs.intervals import mean_and_margin
from surefoot.runs.launch import Method
from surefoot.runs.metrics import Metrics

MIN_EVAL_INTERVAL = 20_000
EVAL_FRACTION = 0.1
"""About how many steps evaluation takes for each one of training."""
NEGLIGIBLE_GAP = 0.02
"""A last evaluation within this fraction of the best is not worth a larger one."""
MAX_FINAL_ROUNDS = 5
"""The larger evaluation has at most this many times `eval_episodes`, for each policy."""

AnyState = State | StateInBlock


class PPOTraining(Algorithm[AnyState]):
    """`default_rollout` says that the user left its length open, to suit the number of copies."""

    spec: PPOSpec

    def __init__(
        self,
        spec: PPOSpec,
        context: RunContext,
        *,
        env: EnvLike | EnvFactory | None = None,
        env_kwargs: Kwargs | None = None,
        wrappers: Wrappers | None = None,
        eval_env: EnvLike | EnvFactory | None = None,
        eval_env_kwargs: Kwargs | None = None,
        network: ModuleLike | str | None = None,
        optimizer: UserOptimizer | str | None = None,
        curiosity_model: ModuleLike | str | None = None,
        init: Policy | StrPath | None = None,
        default_rollout: bool = False,
        ray: str | None = None,
    ) -> None:
        self._context, config = context, spec.config
        factory = self._factory = self._eval_factory = spec.env.factory(
            env, env_kwargs, wrappers=wrappers
        )
        if eval_env is not None or spec.eval_env is not None:
            record = spec.eval_env or msgspec.structs.replace(NO_ENV, wrappers=spec.env.wrappers)
            self._eval_factory = record.factory(eval_env, eval_env_kwargs, "eval_env", wrappers)
        elif eval_env_kwargs is not None:
            self._eval_factory = spec.env.factory(
                env, factory.kwargs | dict(eval_env_kwargs), wrappers=wrappers
            )
        network = resolve_override(spec.network, network, "network")
        if context.saved is not None:
            init = Policy.from_checkpoint(context.saved, network)
            config = dataclasses.replace(config, backend=spec.backend)  # type: ignore[arg-type]
        alone = context.callback in (None, (), [])
        self._eval_factory = dataclasses.replace(self._eval_factory, runs_without_callbacks=alone)
        settings = {k: v for k, v in settings_of(config).items() if k != "rollout_steps"}
        ppo = PPO(
            dataclasses.replace(factory, runs_without_callbacks=alone),
            None if default_rollout else config,
            steps=spec.steps,
            init=init,
            network=network,
            optimizer=resolve_override(spec.optimizer, optimizer, "optimizer"),
            curiosity_model=resolve_override(
                spec.curiosity_model, curiosity_model, "curiosity_model"
            ),
            ray=ray,
            notify=context.notify,
            **settings if default_rollout else {},
        )
        self._ppo = context.resources.enter_context(ppo)
        self.spec = spec.replace(config=ppo.config, backend=ppo.backend).resolving(
            device=ppo.devices.platform,
            critic_learning_rate=config.critic_learning_rate or "the policy's optimiser",
            critic_sizes=ppo.config.critic_sizes or ppo.config.hidden_sizes,
            workers=_describe_workers(ppo),
            step_timeout=config.step_timeout or DEFAULT_TIMEOUT,
            eval_every=_eval_interval(spec),
        )
        if isinstance(init, Policy) and init.agent.spec.custom_network and network is None:
            self.spec = self.spec.replace(network=UNNAMED)
        self._warned: set[str] = set()
        self._unchecked_keys = () if config.eval_episodes else config.info_keys
        """Evaluation says which of them are missing, if there is any."""
        self._evaluator: CompiledEvaluator | None = None
        self._new_evaluator: Callable[[int], CompiledEvaluator] | None = None
        self._population: Population | None = None
        self._place = 0

    def init(self, seed: int, steps: int = 0) -> State:
        state, config = self._ppo.init(seed, steps=steps), self.spec.config
        with self._ppo.devices.first.use():
            evaluation = self._open_evaluation(state.learner.agent.spec)
        self.plan = Plan(
            config=config,
            total=self.spec.steps,
            evaluation=evaluation,
            displayed={
                "episode_return": "return",
                "eval_return": "evaluation",
                "eval_success_rate" if evaluation else "success_rate": "success",
            },
            can_vectorize=self._ppo.backend == "compiled",
            on_accelerator=self._ppo.devices.is_accelerator,
            reason_to_avoid_workers=self._factory.reason_to_avoid_workers,
        )
        return state

    def step(self, state: AnyState, progress: float) -> tuple[AnyState, Metrics]:
        state, metrics = self._update(state)
        if self._unchecked_keys and metrics["episodes"]:
            warn_of_missing_keys(metrics, self._unchecked_keys)
            self._unchecked_keys = ()
        return state, metrics

    def _update(self, state: AnyState) -> tuple[AnyState, Metrics]:
        if isinstance(state, State) and self._population is None:
            if self._ppo.backend == "gymnasium":
                return self._ppo.update(*self._ppo.collect(state))
            self._population = Population([Member(self._ppo, state, self._evaluator)])
        assert self._population is not None
        return self._population.step(self._place, state)

    def evaluate(self, state: AnyState) -> Metrics:
        """The same episodes each time, but not those that `surefoot.evaluate` rolls out."""
        config, result = self.spec.config, self._roll_out(state)
        for warning in evaluation_warnings(result, config.info_keys, "eval_max_steps"):
            if warning not in self._warned:
                self._warned.add(warning)
                self._context.notify(warning)
        metrics = {"eval_return": result.mean_return, "eval_length": result.mean_length}
        if result.success_rate is not None:
            metrics["eval_success_rate"] = result.success_rate
        infos = {f"eval_info/{k}": v for k, v in result.info.items() if k in config.info_keys}
        return metrics | infos

    def save(self, state: AnyState) -> Checkpoint:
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

    def counters(self, state: AnyState) -> dict[str, int]:
        return {"steps": state.steps}

    def model(self, state: AnyState) -> Policy:
        return Policy(state.learner.agent)

    def score(self, state: AnyState, evaluation: Metrics) -> float:
        return float(evaluation["eval_return"])

    def confirm_best(self, state: AnyState, score: float, best: Checkpoint) -> tuple[bool, Metrics]:
        """The best score is biased by its selection, so both are evaluated on new episodes."""
        top = best.metadata["score"]
        if not self.spec.config.end_on_best or top - score <= NEGLIGIBLE_GAP * abs(top):
            return False, {}
        self._context.notify("The last evaluation is below the best, so both are evaluated again.")
        agents = state.learner.agent, _saved_agent(state, best)
        returns, infos = np.empty((2, 0)), []
        for number in range(MAX_FINAL_ROUNDS):
            seed = derive_seed(state.seed, "final evaluation", number)
            played = [self._episodes(agent, seed) for agent in agents]
            returns = np.hstack([returns, [each.returns for each in played]])
            infos += played[1].infos
            gain, margin = mean_and_margin(returns[1] - returns[0])
            if returns.shape[1] > 1 and abs(gain) >= margin:
                break
        last_return, best_return = returns.mean(axis=1).tolist()
        metrics = {"fresh_return_last": last_return, "fresh_return_best": best_return}
        if gain > 0:
            metrics["final/eval_return"] = best_return
            if (rate := success_rate(infos)) is not None:
                metrics["final/eval_success_rate"] = rate
        return bool(gain > 0), metrics

    def result(self, state: AnyState, ending: Ending) -> RunResult[Policy]:
        """The summary's evaluation is that of the policy that is returned."""
        policy, last = self.model(state), ending.last_metrics
        summary = {"backend": self.spec.backend, "eval_return": last.get("eval_return")}
        summary |= {k: last[k] for k in ("eval_success_rate", "success_rate") if k in last}
        if ending.final is not None:
            policy = Policy(_saved_agent(state, ending.final))
            summary |= {k: last[f"final/{k}"] for k in summary if f"final/{k}" in last}
            summary["policy_steps"] = ending.final.metadata["steps"]
        return RunResult(policy, summary)

    def _roll_out(self, state: AnyState) -> Evaluation:
        if self._evaluator and self._population and isinstance(state, StateInBlock):
            return self._population.evaluate(self._place, state)
        return self._episodes(state.learner.agent, derive_seed(state.seed, "validation"))

    def _episodes(self, agent: Agent, seed: int) -> Evaluation:
        if self._new_evaluator:
            evaluator = self._new_evaluator(seed)
            return evaluator.result(*roll_out([evaluator], stack([agent]), self._ppo.devices))
        config, envs = self.spec.config, self._eval_envs
        with self._ppo.devices.first.use():
            return run_episodes(
                policy_fn(Policy(agent), envs),
                envs,
                label=self._eval_factory.label,
                episodes=config.eval_episodes,
                seed=seed,
                max_steps=config.eval_max_steps,
            )

    def _open_evaluation(self, agent: AgentSpec) -> Interval | None:
        """Environments of its own, so that training is undisturbed. Returns when to use them."""
        config, training = self.spec.config, self._ppo.pool
        if not config.eval_episodes:
            return None
        rounds = math.ceil(config.eval_episodes / config.num_envs)
        indices = range(config.num_envs, config.num_envs + math.ceil(config.eval_episodes / rounds))
        every = Interval(_eval_interval(self.spec), "steps")
        factory, options = factory_for(agent, self._eval_factory), agent.vec_env_options
        workers = self._ppo.workers._replace(expected_steps=self.spec.steps * EVAL_FRACTION)
        if not (training and factory.makes_copies):
            workers = WorkerConfig()
        # Only Gymnasium's interface applies a wrapper to an id, or translates between bounds.
        backend = "gymnasium" if training or factory.wrapper else "auto"
        env = make_env(factory, indices, options, workers, backend)
        if isinstance(env, CompiledEnv):
            if env.action_space == agent.actions.space:
                packed = pack_env(env, options, factory)
                agent.check_fits(packed.observations, packed.actions, factory.label)
                self._new_evaluator = partial(
                    CompiledEvaluator, packed, factory, config, len(indices)
                )
                self._evaluator = self._new_evaluator(derive_seed(self.spec.seed, "validation"))
                return every
            env = make_vec_env(factory, indices, options)
        self._eval_envs = self._context.resources.enter_context(contextlib.closing(env))
        agent.check_fits(env.observations, env.actions, factory.label)
        if training and training.identities & env.identities:
            self._context.notify(
                f"{factory.label} is the environment in training, so it is evaluated only at the "
                "end. Give a separate eval_env for more."
            )
            return Interval(math.inf, "steps")
        return every


def vectorize(runs: Sequence[tuple[PPOTraining, State]]) -> None:
    """Let the compiled runs that agree in their shapes train together, under `vmap`."""
    groups: dict[Hashable, list[tuple[PPOTraining, Member]]] = defaultdict(list)
    for run, state in runs:
        member = Member(run._ppo, state, run._evaluator)
        if run.spec.backend == "compiled" and member.updates_left > 0:
            groups[member.signature()].append((run, member))
    for group in groups.values():
        population = Population([member for _, member in group])
        for place, (run, _) in enumerate(group):
            run._population, run._place = population, place


def _saved_agent(state: AnyState, saved: Checkpoint) -> Agent:
    return from_arrays(state.learner.agent, saved.arrays, "policy")


def _saved_trees(state: AnyState) -> dict[str, PyTree]:
    trees = {"optimizer": state.learner.optimizer, "curiosity": state.learner.curiosity}
    # A Python environment cannot be saved, so its episodes in progress start again.
    if state.runner.done is not None:
        trees |= {"episodes": state.learner.episodes, "runner": state.runner}
    return trees


def _eval_interval(spec: PPOSpec) -> int:
    return spec.config.eval_every or max(spec.steps // 10, MIN_EVAL_INTERVAL)


def _describe_workers(ppo: PPO) -> int | str:
    if ppo.backend == "compiled":
        return 0
    return "as many as make it faster" if ppo.workers.workers is None else ppo.workers.workers


METHOD = Method(PPOTraining, REPORT, vectorize=vectorize)
