"""Spread the evaluations of `minimize` over a running Ray cluster.

python ray_executor.py HOST:PORT
"""

import sys
from concurrent.futures import Executor

import ray

import surefoot


class RayExecutor(Executor):
    def __init__(self):
        self._call = ray.remote(lambda work, *arguments: work(*arguments))

    def submit(self, work, *arguments):
        return self._call.remote(work, *arguments).future()


def cost(x):
    return (x[0] - 1) ** 2 + 10 * (x[0] - x[1]) ** 2


if __name__ == "__main__":
    ray.init(sys.argv[1])
    workers = RayExecutor(), int(ray.cluster_resources()["CPU"])
    result = surefoot.minimize(cost, bounds=[(-5, 5)] * 2, budget=200, workers=workers)
    print(f"{result.fun:.3g} at {result.x}")
