"""Runs beside an accelerator. `test_devices.py` starts each.

Without SUREFOOT_REQUIRE_GPU, a second CPU device plays the accelerator: it is the default device,
and takes the code that is meant for one.
"""

import os
import sys

import jax
import numpy as np
import pytest
from jax._src import compiler

import surefoot
from surefoot.core import devices
from surefoot.meta import task_worker
from surefoot.ppo import blocks

import families
from helpers import rows, same, small, train
from tasks import Aim, Screen

IS_REAL = bool(os.environ.get("SUREFOOT_REQUIRE_GPU"))
TOLERANCE = 2e-2 if IS_REAL else 1e-4  # A GPU multiplies in TF32.
used = set()
"""The devices that something was compiled for."""


def set_up(has_cpu):
    compile_or_get_cached = compiler.compile_or_get_cached

    def record(backend, computation, assigned, *rest, **options):
        used.update(assigned.flat)
        return compile_or_get_cached(backend, computation, assigned, *rest, **options)

    compiler.compile_or_get_cached = record
    if IS_REAL:
        return jax.devices("gpu")[0]
    cpu, gpu = jax.devices()
    jax.config.update("jax_default_device", gpu)
    devices._visible = lambda name: [gpu] if name != "cpu" else [cpu] * has_cpu
    devices._is_accelerator = lambda device: device == gpu
    return gpu


def left_alone():
    """Its first allocation would reserve most of its memory."""
    put, on_gpu = jax.device_put, []

    def record(*arguments):
        arrays = put(*arguments)
        on_gpu.extend(GPU in x.devices() for x in jax.tree.leaves(arrays))
        return arrays

    jax.device_put = record
    train(Aim, eval_episodes=2)
    cpu = {"device": "cpu", "eval_episodes": 2}
    train("CartPole-v1", out="run", curiosity="rnd", optimizer="optax:adamw", **cpu)
    surefoot.resume("run", 192)
    train("surefoot/CartPole-v0", backend="gymnasium", **cpu)
    surefoot.export(train(Screen, **cpu), "policy.onnx")
    families.meta_train("navigation", 2, device="cpu", horizon=5, eval_tasks=2)
    assert used
    assert GPU not in used
    assert not any(on_gpu)
    assert not IS_REAL or GPU.memory_stats()["peak_bytes_in_use"] == 0


def ppo():
    policy = surefoot.train("CartPole-v1", out="run")
    assert used == {GPU}
    assert rows("run")[-1]["eval_return"] > 400
    assert surefoot.export(policy, "policy.onnx") <= 1e-5

    sizes, population = [], blocks.Population.__init__
    blocks.Population.__init__ = lambda self, all: sizes.append(len(all)) or population(self, all)
    grid, config = {"learning_rate": [1e-3, 1e-2]}, small(eval_episodes=2)
    surefoot.sweep("CartPole-v1", 192, seeds=2, grid=grid, config=config, out="sweep")
    assert sizes == [4]
    settings = {"seed": 1, "learning_rate": 1e-2, "eval_episodes": 2, "end_on_best": False}
    unbroken = train("CartPole-v1", 192, out="alone", **settings)
    first = rows("sweep/learning_rate=0.01/seed-1")[0]
    assert first == pytest.approx(rows("alone")[0], abs=TOLERANCE / 10)
    with jax.transfer_guard("disallow"):
        train("CartPole-v1", 192, out="stopped", callback=lambda *_: True, **settings)
        resumed = surefoot.resume("stopped")
    assert IS_REAL or same(resumed, unbroken)
    assert rows("stopped")[-1]["loss"] == pytest.approx(rows("alone")[-1]["loss"], abs=TOLERANCE)


def images():
    policy = train(Screen, out="gpu", eval_episodes=2)
    assert used == {GPU}
    train(Screen, out="cpu", eval_episodes=2, device="cpu")
    assert rows("gpu")[0]["loss"] == pytest.approx(rows("cpu")[0]["loss"], abs=TOLERANCE)
    assert surefoot.export(policy, "policy.onnx") <= 1e-5


def meta():
    """The tasks' episodes differ in length, and some take several rounds."""
    sizes, adapt = [], task_worker.TaskWorker._adapt
    task_worker.TaskWorker._adapt = lambda *all: sizes.append(len(all[2])) or adapt(*all)
    settings = {"vary": {"sutton_barto_reward": (0, 1)}, "tasks": 3}
    settings |= {"baseline": "critic", "finite_horizon": False}
    for family, more in (("navigation", {"tasks": 3}), ("CartPole-v1", settings)):
        sizes.clear()
        together = families.meta_train(family, 1, **more)
        assert sizes[-1] == 3
        alone = families.meta_train(family, 1, device="cpu", **more)
        np.testing.assert_allclose(families.flat(together), families.flat(alone), atol=TOLERANCE)


def without_a_cpu():
    """As under JAX_PLATFORMS=cuda."""
    policy = train(Aim, eval_episodes=2)
    assert np.isfinite(surefoot.evaluate(train("CartPole-v1"), "surefoot/CartPole-v0").mean_return)
    assert surefoot.export(policy, "policy.onnx") <= 1e-5
    assert used == {GPU}
    with pytest.raises(ValueError, match="Add cpu to JAX_PLATFORMS"):
        train(Aim, device="cpu")


if __name__ == "__main__":
    GPU = set_up(has_cpu=sys.argv[1] != "without_a_cpu")
    globals()[sys.argv[1]]()
    print("passed")
