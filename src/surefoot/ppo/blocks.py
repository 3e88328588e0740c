"""Training on the device: a block of many rollouts and updates in one dispatch.

A block keeps the state after each of its updates, on the device until one is asked for. So the
training loop still goes update by update, and can call back, save or stop after any of them.
"""

import math
import time
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from surefoot.base.compile_time import total_compile_seconds
from surefoot.base.seeds import rng_for
from surefoot.core.arrays import Array, PyTree
from surefoot.core.compiler import compiled
from surefoot.core.devices import replicate
from surefoot.core.sgd import HostKey
from surefoot.core.trees import Raveled, stack
from surefoot.envs.as_gymnasium import draw_keys
from surefoot.envs.packed import PackedEnv
from surefoot.ppo.algorithm import PPO, State, largest_variances
from surefoot.ppo.batch import Batch
from surefoot.ppo.compiled_evaluation import CompiledEvaluator, Totals, roll_out
from surefoot.ppo.compiled_rollout import CompiledCollector, Draws, rollout, summarize_infos
from surefoot.ppo.evaluation import Evaluation
from surefoot.ppo.rollout import RunnerState
from surefoot.ppo.update import Hyperparameters, Minibatches, TrainState, update
from surefoot.runs.metrics import Metrics

BLOCK_SECONDS = 0.25
"""About how long a block takes, and so how late a signal or a time limit may be noticed."""
MAX_UPDATES = 32
HOST_BYTES, ACCELERATOR_BYTES = 16 << 20, 1 << 30
"""How much memory a block's states and random numbers may take, unless one update's take more."""

Carry = tuple[TrainState, RunnerState]


class DeviceKey(NamedTuple):
    """What an accelerator draws an update's random numbers from."""

    data: Array
    update: Array
    time: Array
    """Empty. Its shape gives the length of the rollout."""


class UpdateInputs(NamedTuple):
    """What one update takes from the host."""

    hyperparameters: Hyperparameters
    randomness: tuple[Draws, Minibatches] | DeviceKey
    """NumPy draws faster than XLA does on a CPU, and compiles nothing."""


class Outputs(NamedTuple):
    """What one update leaves on the device."""

    metrics: Raveled
    learner: Raveled
    runner: Raveled
    """And the rollout's first step with a non-finite number or an empty mask, if it has one."""


def _train_block(
    env: PackedEnv, params: PyTree, carry: Carry, inputs: UpdateInputs, count: Array
) -> tuple[Carry, Outputs]:
    """Run the first `count` updates of `inputs`. Any count uses the same compiled code."""

    @jax.jit  # So that it is traced once, for its shapes and for the loop.
    def train(carry: Carry, inputs: UpdateInputs) -> tuple[Carry, Outputs]:
        (learner, runner), (hyperparameters, randomness) = carry, inputs
        key: Minibatches | jax.Array
        if isinstance(randomness, DeviceKey):
            base = jax.random.wrap_key_data(jnp.asarray(randomness.data), impl="threefry2x32")
            rollout_key, key = jax.random.split(jax.random.fold_in(base, randomness.update))
            shape = len(randomness.time), len(runner.observation)
            draws = Draws.on_device(rollout_key, env.actions, shape)
        else:
            draws, key = randomness
        runner, batch, infos = rollout(env, params, learner.agent, runner, draws)
        learner, metrics = update(learner, batch, hyperparameters, key)
        sound = env.passes_step_checks(
            batch.observation, batch.action_mask, batch.successor, batch.reward
        )
        faults = ~jnp.all(sound, axis=1)
        first = faults.argmax()
        metrics |= largest_variances(learner.agent) | {"fault": jnp.where(faults[first], first, -1)}
        metrics |= summarize_infos(infos, batch)
        after = jax.tree.map(lambda new, old: new.astype(old.dtype), (learner, runner), carry)
        first_fault = jax.tree.map(lambda x: x[first][None], batch)
        # An ordered dict, as a plain one would come back from `jit` sorted.
        kept = OrderedDict(metrics), after[0], (after[1], first_fault)
        return replicate((after, Outputs._make(map(Raveled.of, replicate(kept)))))

    def at(index: Array) -> UpdateInputs:
        return jax.tree.map(
            lambda x: jax.lax.dynamic_index_in_dim(x, index, keepdims=False), inputs
        )

    def step(index: Array, loop: tuple[Carry, Outputs]) -> tuple[Carry, Outputs]:
        carry, outputs = train(loop[0], at(index))
        put = partial(jax.lax.dynamic_update_index_in_dim, index=index, axis=0)
        return carry, jax.tree.map(put, loop[1], outputs)

    capacity = len(jax.tree.leaves(inputs)[0])
    shapes = train.eval_shape(carry, at(jnp.int32(0)))[1]
    empty = jax.tree.map(lambda x: jnp.zeros((capacity, *x.shape), x.dtype), shapes)
    return replicate(jax.lax.fori_loop(np.int32(0), count, step, (carry, empty)))


_train_one = compiled(_train_block)
_train_many = compiled(jax.vmap(_train_block, (None, 0, 0, 0, None)))


class Block:
    """The outputs of `count` updates of each member, which may still be being computed."""

    def __init__(self, outputs: Outputs, first: int, count: int, members: int) -> None:
        self.first, self.count = first, count
        self._outputs, self._is_batched = outputs, members > 1

    @cached_property
    def metrics(self) -> dict[str, list[list[float]]]:
        """By name, member and update."""
        return {name: x.tolist() for name, x in self._fetch(self._outputs.metrics).items()}

    @cached_property
    def learners(self) -> TrainState:
        """Each array starts with the member and the update."""
        return self._fetch(self._outputs.learner)

    @cached_property
    def runners_and_faults(self) -> tuple[RunnerState, Batch]:
        return self._fetch(self._outputs.runner)

    def _fetch(self, raveled: Raveled) -> PyTree:
        raveled = jax.device_get(raveled)
        return (raveled if self._is_batched else jax.tree.map(lambda x: x[None], raveled)).unravel()


@dataclass(frozen=True)
class StateInBlock:
    """A `State` whose arrays are read from its block only if they are needed."""

    block: Block
    member: int
    index: int
    seed: int
    steps: int
    updates: int

    @cached_property
    def learner(self) -> TrainState:
        return self._take(self.block.learners)

    @cached_property
    def runner(self) -> RunnerState:
        return self._take(self.block.runners_and_faults[0])

    def _take(self, tree: PyTree) -> PyTree:
        return jax.tree.map(lambda x: np.array(x[self.member, self.index]), tree)


class Member(NamedTuple):
    ppo: PPO
    start: State
    evaluator: CompiledEvaluator | None

    @property
    def params(self) -> PyTree:
        return _collector_of(self.ppo).env.env.params

    @property
    def updates_left(self) -> int:
        return math.ceil((self.ppo.steps - self.start.steps) / self.ppo.config.rollout_size)

    def signature(self) -> Hashable:
        """Members that agree on this can be in one population."""
        ppo, start, evaluator = self
        evaluation = evaluator and (evaluator.env, evaluator.episodes)
        arrays = self.params, start.learner, start.runner, _inputs(ppo, start, 0, 1, 1), evaluation
        leaves, structure = jax.tree.flatten(arrays)
        return _collector_of(ppo).env, ppo.devices, structure, *map(np.shape, leaves)


class Population:
    """One or more runs of the same shapes, trained a block at a time; several under `vmap`.

    The members have to take their steps in turns, though any of them may drop out.
    """

    def __init__(self, members: Sequence[Member]) -> None:
        self._members, leader = members, members[0].ppo
        self._devices, self._collector = leader.devices, _collector_of(leader)
        self._length = max(member.updates_left for member in members)
        limits = filter(None, (member.ppo.config.max_seconds for member in members))
        self._seconds = min([BLOCK_SECONDS, *(limit / 20 for limit in limits)])
        self._blocks = self._train()
        self._block: Block | None = None
        self._evaluated: tuple[int, list[Totals]] = -1, []

    def step(self, member: int, state: State | StateInBlock) -> tuple[StateInBlock, Metrics]:
        ppo, start, _ = self._members[member]
        turn, block = state.updates - start.updates, self._block
        if block is None or turn == block.first + block.count:
            with self._devices.use():
                block = self._block = next(self._blocks)
        index, size = turn - block.first, ppo.config.rollout_size
        assert 0 <= index < block.count
        measured = {name: values[member][index] for name, values in block.metrics.items()}
        if (time := int(measured.pop("fault"))) >= 0:
            fault = jax.tree.map(lambda x: x[member, index], block.runners_and_faults[1])
            _collector_of(ppo).check(fault, state.steps + time * ppo.config.num_envs)
        steps, updates = state.steps + size, state.updates + 1
        infos = {k: measured.pop(k) for k in list(measured) if k.startswith(("info/", "success_"))}
        metrics = ppo.checked_row(measured | _collector_of(ppo).info_metrics(infos), steps, updates)
        return StateInBlock(block, member, index, state.seed, steps, updates), metrics

    def evaluate(self, member: int, state: StateInBlock) -> Evaluation:
        """All the members are evaluated together, when the first of them asks."""
        block, index = state.block, state.index
        evaluators = [each.evaluator for each in self._members if each.evaluator]
        if self._evaluated[0] != block.first + index:
            agents = jax.tree.map(lambda x: x[:, index], block.learners.agent)
            self._evaluated = block.first + index, roll_out(evaluators, agents, self._devices)
        return evaluators[member].result(self._evaluated[1][member])

    def _train(self) -> Iterator[Block]:
        put, members = self._devices.put, self._members
        train = _train_one if len(members) == 1 else _train_many
        params = put(self._join([each.params for each in members]))
        carry = put(self._join([(start.learner, start.runner) for _, start, _ in members]))
        capacity, done = self._capacity(), 0

        def dispatch(count: int) -> Block:
            nonlocal carry, done
            count = min(count, capacity, self._length - done)
            inputs = self._join([_inputs(m.ppo, m.start, done, count, capacity) for m in members])
            arguments = put((inputs, np.array(count, np.int32)))
            carry, outputs = train(self._collector.env, params, carry, *arguments)
            done += count
            return Block(outputs, done - count, count, len(members))

        clock = _clock()
        current, count = dispatch(1), 1
        while True:
            # Keep the device busy while the host logs, unless a stop would then waste much.
            ahead = dispatch(count) if count > 1 and done < self._length else None
            current.metrics  # noqa: B018  It waits for them.
            began, clock = clock, _clock()
            count = max(int(self._seconds * current.count / max(clock - began, 1e-6)), 1)
            yield current
            current = ahead or dispatch(count)

    def _capacity(self) -> int:
        """The most updates in a block. It depends only on shapes, as it is compiled in."""
        ppo, start, _ = self._members[0]
        arrays = start.learner, start.runner, _inputs(ppo, start, 0, 1, 1)
        size = len(self._members) * sum(np.asarray(x).nbytes for x in jax.tree.leaves(arrays))
        budget = ACCELERATOR_BYTES if self._devices.is_accelerator else HOST_BYTES
        return min(max(budget // size, 1), MAX_UPDATES)

    @staticmethod
    def _join(trees: Sequence[PyTree]) -> PyTree:
        return trees[0] if len(trees) == 1 else stack(trees)


def _inputs(ppo: PPO, start: State, skip: int, count: int, capacity: int) -> UpdateInputs:
    """For `count` updates, the first `skip` after `start`; stacked, and padded to `capacity`."""
    config, actions, seed = ppo.config, _collector_of(ppo).actions, start.seed
    shape, turns = (config.rollout_steps, config.num_envs), skip + np.arange(capacity)
    steps, updates = start.steps + turns * config.rollout_size, start.updates + turns
    scheduled = ppo.hyperparameters(steps + config.rollout_size, updates)
    hyperparameters = jax.tree.map(lambda x: np.full(capacity, x, np.float32), scheduled)
    if ppo.devices.is_accelerator:
        key = np.tile(draw_keys(rng_for(seed, "device"), ()), (capacity, 1))
        time = np.empty((capacity, shape[0], 0), bool)
        return UpdateInputs(hyperparameters, DeviceKey(key, updates.astype(np.uint32), time))

    def draw(steps: int, updates: int) -> tuple[Draws, Minibatches]:
        recurrent = start.runner.carry is not None
        minibatches = Minibatches.draw(HostKey(seed, updates), shape, scheduled, recurrent)
        return Draws.on_host(rng_for(seed, "actions", steps), actions, shape), minibatches

    def column(*values: np.ndarray) -> np.ndarray:
        padded = np.zeros((capacity, *values[0].shape), values[0].dtype)
        np.stack(values, out=padded[:count])
        return padded

    rows = map(draw, steps[:count].tolist(), updates[:count].tolist())
    return UpdateInputs(hyperparameters, jax.tree.map(column, *rows))


def _collector_of(ppo: PPO) -> CompiledCollector:
    assert isinstance(ppo.collector, CompiledCollector)
    return ppo.collector


def _clock() -> float:
    return time.perf_counter() - total_compile_seconds()
