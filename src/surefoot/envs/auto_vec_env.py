"""Environments that spread over worker processes by themselves, if timing them shows that it pays.

They begin in this process, which carries on while the workers start. An environment cannot be
moved, so each worker makes new copies and replays the seeds and actions so far. They take over only
if they arrive at the same observations and rewards, so the result is that of one process.
"""

import contextlib
import math
import time

import numpy as np

from surefoot.base.errors import SurefootError
from surefoot.envs.factory import EnvFactory
from surefoot.envs.subproc_vec_env import SubprocVecEnv, WorkerConfig
from surefoot.envs.sync_vec_env import SyncVecEnv
from surefoot.envs.vec_env import Observation, VecEnvOptions, VecStep, close_all
from surefoot.workers.threads import available_cores

TIMED_STEPS = 16
MIN_SHARE_SECONDS = 40e-6
"""A process needs so much work at each step to make up for the exchange."""
MIN_SAVED_SECONDS = 2.0
"""Over the run, to make up for starting the workers."""
WAITING_SECONDS = 1e-3
MAX_WAITING_PROCESSES = 32
"""A copy that waits longer than `WAITING_SECONDS` a step needs no core to itself."""
START_SECONDS = 60.0


class AutoVecEnv:
    def __init__(
        self,
        envs: SyncVecEnv,
        factory: EnvFactory,
        indices: range,
        options: VecEnvOptions,
        config: WorkerConfig,
    ) -> None:
        self.size, self.identities = envs.size, envs.identities
        self.observations, self.actions = envs.observations, envs.actions
        self._factory, self._indices, self._options = factory, indices, options
        self._config, self._here = config, envs
        self._envs: SyncVecEnv | SubprocVecEnv = envs
        self._workers: SubprocVecEnv | None = None
        self._is_settled = False
        self._timings: list[tuple[float, float]] = []
        self._history: list[int | np.ndarray] = []
        """Each reset's seed and each step's actions."""
        self._totals = np.zeros((3, self.size))
        """Of the rewards, terminations and truncations so far."""

    def reset(self, seed: int) -> Observation:
        if not self._is_settled:
            self._history.append(seed)
        return self._envs.reset(seed)

    def step(self, rows: np.ndarray) -> VecStep:
        if self._is_settled:
            return self._envs.step(rows)
        began, busy = time.perf_counter(), time.thread_time()
        step = self._envs.step(rows)
        self._timings.append((time.perf_counter() - began, time.thread_time() - busy))
        self._history.append(np.array(rows))
        self._totals += step.reward, step.terminated, step.truncated
        try:
            if len(self._timings) == TIMED_STEPS:
                self._start_workers()
            elif self._workers is not None:
                self._hand_over(self._workers, step.obs)
        except SurefootError as error:
            self._stay(f"its workers failed: {str(error).strip().splitlines()[-1]}")
        return step

    def close(self) -> None:
        with contextlib.closing(self._here):
            if self._workers is not None:
                self._workers.close()

    def _start_workers(self) -> None:
        seconds, busy = np.median(self._timings, axis=0)
        count = count_processes(seconds, busy, self.size, self._config.expected_steps)
        if count == 1:
            self._settle()
        elif not self._factory.is_movable:
            self._stay("a copy elsewhere might not behave the same")
        else:
            share = self._here.envs[: math.ceil(self.size / count)]
            self._own = SyncVecEnv(share, self._options)
            config = self._config._replace(workers=count - 1, step_timeout=math.inf)
            arguments = self._factory, self._indices, self._options, config, self._own
            self._workers, self._stepped = SubprocVecEnv(*arguments), 0.0

    def _hand_over(self, workers: SubprocVecEnv, expected: Observation) -> None:
        if not workers.ready():
            self._stepped += self._timings[-1][0]
            if self._stepped > START_SECONDS:
                self._stay("its workers took too long to start")
            return
        totals, theirs = np.zeros_like(self._totals), slice(self._own.size, None)
        for event in self._history:
            if isinstance(event, int):
                reached = workers.reset(event, workers_only=True)
            else:
                step = workers.step(event, workers_only=True)
                reached = step.obs
                totals += step.reward, step.terminated, step.truncated
        pairs = (reached.observation, expected.observation), (totals.T, self._totals.T)
        if not all(np.array_equal(a[theirs], b[theirs]) for a, b in pairs):
            self._stay("the same seeds and actions gave other results in a worker")
            return
        self._own.take_over_from(self._here)
        replaced, self._here, self._envs = self._here.envs[theirs], self._own, workers
        self._settle()
        close_all(replaced)

    def _stay(self, reason: str) -> None:
        if self._workers is not None:
            self._workers.close()
            self._workers = None
        self._settle()
        self._config.notify(
            f"{self._factory.label} is slow enough to gain from workers, but is stepped in this "
            f"process, as {reason}. To use them anyway, set workers."
        )

    def _settle(self) -> None:
        self._is_settled, self._history, self._timings = True, [], []


def count_processes(seconds: float, busy: float, size: int, expected_steps: float) -> int:
    """This one included, if a step of `size` copies is `busy` for so many of its `seconds`."""
    most = available_cores()
    if (seconds - busy) / size > WAITING_SECONDS and seconds > 4 * busy:
        most = max(most, MAX_WAITING_PROCESSES)
    count = max(min(most, size, int(seconds / MIN_SHARE_SECONDS)), 1)
    share = math.ceil(size / count)
    saved = expected_steps / size * seconds * (1 - share / size)
    return math.ceil(size / share) if saved >= MIN_SAVED_SECONDS else 1
