import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from surefoot.envs.task_distribution import TaskDistribution

from tasks import Counter


class SlowSampler(Counter):
    def sample_tasks(self, count):
        tasks = []
        for _ in range(count):
            time.sleep(0.002)  # Lets another thread in.
            tasks.append((np.random.random(), random.random()))
        return tasks

    def set_task(self, task):
        pass


def test_threads_sample_the_tasks_of_their_own_seeds():
    def sample(seed):
        return TaskDistribution.of(SlowSampler).open("auto").sample(5, np.random.default_rng(seed))

    expected = [sample(seed) for seed in range(4)]
    before = random.getstate()
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(sample, range(4))) == expected
    assert random.getstate() == before
