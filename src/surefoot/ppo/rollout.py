"""Collecting a rollout from environments that are stepped from Python."""

from collections.abc import Sequence
from time import perf_counter
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Shaped

from surefoot.base.seeds import derive_seed
from surefoot.core.arrays import Array, PyTree
from surefoot.core.networks import Carry
from surefoot.envs.checks import StepChecker
from surefoot.envs.episodes import Entries, EpisodeTracker, info_metrics
from surefoot.envs.subproc_vec_env import Group, SubprocVecEnv
from surefoot.envs.vec_env import VecEnv, VecStep
from surefoot.ppo.agent import Agent
from surefoot.ppo.batch import Batch, Row, batch_row
from surefoot.ppo.numpy_inference import Actor, make_actor
from surefoot.runs.metrics import Metrics


class RunnerState(NamedTuple):
    """Where the environments stand between two rollouts."""

    observation: Shaped[Array, "*envs packed"]
    action_mask: Bool[Array, "*envs options"] | None
    carry: Carry = None
    env_state: PyTree = None
    """For compiled environments, their state and how long each episode has run."""
    done: Bool[Array, "*envs"] | None = None
    """For compiled environments, which of them reset before their next step."""


class GymnasiumCollector:
    """The loop computes only actions. Values and log-probabilities follow in the update."""

    backend = "gymnasium"

    def __init__(self, envs: VecEnv, label: str, info_keys: Sequence[str] = ()) -> None:
        self.envs, self.size, self._info_keys = envs, envs.size, info_keys
        self.observations, self.actions = envs.observations, envs.actions
        self._checker = StepChecker(label, self.observations, self.actions)
        self._tracker = EpisodeTracker(self.size)
        self._endings: list[tuple[int, int, Entries]] = []
        self._turns = 1
        """How often the actor can run within a step of the environments, at little cost."""

    def start(self, seed: int, steps: int) -> RunnerState:
        first = self.envs.reset(derive_seed(seed, "training", steps))
        self._checker.check_observation(first, steps)
        self._tracker = EpisodeTracker(self.size)
        return RunnerState(first.observation, first.action_mask)

    def collect(
        self, agent: Agent, runner: RunnerState, rng: np.random.Generator, length: int, steps: int
    ) -> tuple[RunnerState, Batch, Metrics]:
        """The metrics are those that the batch cannot give: true scores, and `info_keys`."""
        self._endings = []
        runner, batch = self._collect(make_actor(agent), runner, rng, length, steps)
        if agent.spec.mask_in_observation:
            masks: Any = agent.spec.full_mask(batch.observation, batch.action_mask)
            masks = masks | ~batch.valid[..., None]  # A filler step sees an episode's last mask.
            self._checker.check_rollout(
                batch.observation, masks, batch.successor, batch.reward, steps
            )
        episodes = self._tracker.add(batch.reward, batch.valid, self._endings)
        metrics: Metrics = dict(info_metrics([each.info for each in episodes], self._info_keys))
        if len(episodes) < len(self._endings) or any(each.is_recorded for each in episodes):
            score, length = np.mean([each[:2] for each in episodes] or [(0, 0)], axis=0).tolist()
            metrics |= {
                "episodes": len(episodes),
                "episode_return": score,
                "episode_length": length,
            }
        return runner, batch, metrics

    def close(self) -> None:
        self.envs.close()

    def _collect(
        self, actor: Actor, runner: RunnerState, rng: np.random.Generator, length: int, steps: int
    ) -> tuple[RunnerState, Batch]:
        rows = []
        noises = self.actions.draw_noise(rng, (length, self.size))
        if (
            isinstance(envs := self.envs, SubprocVecEnv)
            and len(groups := envs.groups(self._turns)) > 1
        ):
            return self._collect_in_turns(envs, groups, actor, runner, noises, steps)
        acting = stepping = 0.0
        observation, mask, carry = runner.observation, runner.action_mask, runner.carry
        for time, noise in enumerate(noises):
            began = perf_counter()
            action, next_carry = actor(observation, mask, carry, noise)
            acted = perf_counter()
            step = envs.step(action)
            acting, stepping = acting + acted - began, stepping + perf_counter() - acted
            self._checker.check_step(step, steps + time * self.size)
            rows.append(batch_row(observation, mask, carry, action, step))
            if step.final_info:
                self._note_endings(step, time)
            observation, mask = step.obs
            carry = carry_after(step, next_carry)
        self._turns = max(int(stepping / acting / 2), 1)
        return RunnerState(observation, mask, carry), Batch.stack(rows)

    def _note_endings(self, step: VecStep, time: int, first: int = 0) -> None:
        self._endings += [(time, first + i, info) for i, info in sorted(step.final_info.items())]

    def _collect_in_turns(
        self,
        envs: SubprocVecEnv,
        groups: list[Group],
        actor: Actor,
        runner: RunnerState,
        noises: Array,
        steps: int,
    ) -> tuple[RunnerState, Batch]:
        """Each group starts its next step as soon as its last is in, while the others still work.

        The actor always gets every row, as a product's rounding may depend on its shape.
        """
        now: PyTree = [None if x is None else np.array(x) for x in runner[:3]]
        rows: list[list[Row]] = [[] for _ in groups]
        sent: PyTree = [None] * len(groups)
        for time in range(len(noises) + 1):
            for number, group in enumerate(groups):
                own = group.envs
                if time:
                    step, (observation, mask, carry, action, after) = (
                        envs.receive(group),
                        sent[number],
                    )
                    self._checker.check_step(step, steps + (time - 1) * self.size, own.start)
                    rows[number].append(batch_row(observation, mask, carry, action, step))
                    self._note_endings(step, time - 1, own.start)
                    for whole, part in zip(now, (*step.obs, carry_after(step, after)), strict=True):
                        if whole is not None:
                            whole[own] = part
                if time < len(noises):
                    acted = actor(now[0], now[1], now[2], noises[time])
                    envs.send(group, acted[0][own])
                    sent[number] = [None if x is None else x[own].copy() for x in (*now, *acted)]
        batch = jax.tree.map(lambda *x: np.concatenate(x, axis=1), *map(Batch.stack, rows))
        return RunnerState(*now), batch


def carry_after(step: VecStep, carry: Array | None) -> np.ndarray | None:
    if carry is None:
        return None
    return np.where((step.terminated | step.truncated)[:, None], 0, carry)
