"""Training playbacks, compiled: many at once, in float32, with noise on their delays."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from surefoot.core.compiler import Compiler
from surefoot.ppo.agent import Agent
from surefoot.ppo.batch import Batch
from surefoot.ppo.loss import PolicyOutputs
from surefoot.streaming.policy import Outlook
from surefoot.streaming.simulator import Playback, Simulator, Viewing, World
from surefoot.streaming.viewings import Programme

NOISE = 0.1


class Roller:
    def __init__(
        self, programme: Programme, outlook: Outlook, longest_stall: float, compiler: Compiler
    ) -> None:
        self.programme, self._outlook, self._longest_stall = programme, outlook, longest_stall
        self._simulator, self._world = Simulator(outlook.player), jax.device_put(programme.world)
        self._scan = compiler.for_any_shape(jax.jit(self._play))

    def __call__(
        self, agent: Agent, viewing: Viewing, group: int, rng: np.random.Generator
    ) -> tuple[Batch, PolicyOutputs]:
        """Each viewing `group` times in a row, with the same noise. `successor` is left out.

        The scores' values have one more row: that of the last successor.
        """
        shape = self.programme.length + 1, len(viewing.trace)
        noise = np.repeat(rng.uniform(1 - NOISE, 1 + NOISE, shape), group, axis=1).astype(
            np.float32
        )
        viewing = Viewing._make(np.repeat(x, group).astype(_single(x)) for x in viewing)
        choices = agent.spec.actions.draw_noise(rng, (shape[0] - 1, group * shape[1]))
        return jax.tree.map(np.asarray, self._scan(agent, self._world, viewing, noise, choices))

    def _play(self, agent: Agent, world: World, viewing: Viewing, noise: Any, choices: Any) -> Any:
        simulator, qoe = self._simulator, self._simulator.qoe
        mask, end = world.bitrates[viewing.video] > 0, world.chunks[viewing.video]
        unit = qoe.worth * qoe.qualities(
            world.bitrates, jnp.full_like(world.bitrates, 100), jnp
        ).max(axis=1)

        # Where stalls are cheap they count for longer, or the top level would be worth any stall.
        longest = self._longest_stall * jnp.maximum(unit[viewing.video] / qoe.stall, 1)

        def see(now: Playback) -> Any:
            return self._outlook.features(simulator.observe(world, viewing, now), jnp)

        def step(now: Playback, drawn: Any) -> tuple[Playback, Any]:
            observation = see(now)
            output = agent(observation, mask)
            action = output.distribution.sample(drawn[1])
            after, chunk = simulator.step(world, viewing, now, action[:, 0].astype(int), drawn[0])
            forgiven = qoe.stall * jnp.maximum(chunk.stall - longest, 0)
            valid, reward = now.chunk < end, (chunk.qoe + forgiven) / unit[viewing.video]
            flags = after.chunk == end, jnp.zeros_like(valid), valid
            row = Batch(observation, mask, None, action, None, reward * valid, *flags)
            return after, (row, PolicyOutputs.of(output, action))

        first, _ = simulator.start(world, viewing, noise[0])
        last, (batch, scores) = jax.lax.scan(step, first, (noise[1:], choices))
        value = jnp.concatenate([scores.value, agent(see(last), mask).value[None]])
        return batch._replace(
            truncated=batch.truncated.at[-1].set(last.chunk < end)
        ), scores._replace(value=value)


def against_group(values: np.ndarray, group: int) -> np.ndarray:
    """Less the mean of the playbacks that shared a trace, which takes out the luck of the trace."""
    grouped = values.reshape(len(values), -1, group)
    return (grouped - grouped.mean(axis=2, keepdims=True) * (group > 1)).reshape(values.shape)


def _single(array: np.ndarray) -> type:
    return np.float32 if array.dtype.kind == "f" else np.int32
