import json
import os
from pathlib import Path

import numpy as np
import optax
import pytest

import surefoot
from surefoot.envs.task_distribution import TaskDistribution
from surefoot.meta.inner_loop import InnerLoop
from surefoot.meta.maml import LossWeights

from families import HERE, Bandit, Headed, Line, flat, meta_train, open_training, small
from helpers import rows, same, same_checkpoint


def logged(family, iterations=2, **arguments):
    found = []
    meta_train(family, iterations, callback=lambda row, _: found.append(row), **arguments)
    return found


@pytest.mark.parametrize(
    "settings",
    [
        {},
        pytest.param({"first_order": True, "meta_sgd": True}, marks=pytest.mark.slow),
        pytest.param({"baseline": "critic", "inner_loss": "a2c"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Adapting brought")
def test_it_learns_to_find_the_arm_that_pays(settings):
    """Multi-task PPO with the same update is the control: the gain must come from meta-learning."""
    shared = {"episodes": 10, "learning_rate": 0.02, "gamma": 0.0, "inner_learning_rate": 0.5}
    scores = []
    for own in (settings, {"inner_steps": 0}):
        policy = meta_train(Bandit, 40, **shared | own)
        scores.append(surefoot.adapt(policy, Bandit, 1, 20, tasks=6, progress=False).mean_returns)
    (before, after), (_, control) = scores
    assert before == pytest.approx(5 / 3, abs=0.3)
    assert after > 4 > 3 > control


@pytest.mark.parametrize("settings", [{}, {"baseline": "critic", "finite_horizon": False}], ids=str)
def test_the_first_epoch_replays_the_policies_that_collected(settings):
    for row in logged(Line, 3, epochs=1, inner_steps=2, inner_learning_rate=0.5, **settings):
        assert row["kl"] < 1e-9
        assert row["inner_batch_kl"] < 1e-9
        assert row["step_kl"] > 1e-4


def test_every_step_is_counted_and_every_return_is_filed_under_its_own_number():
    first, second = logged(Bandit, inner_steps=2, eval_tasks=2, entropy_weight=0)
    assert second["step"] - first["step"] == 3 * 3 * 4 * 5
    for prefix in ("", "eval_"):
        names = [name for name in second if name.startswith(f"{prefix}return_")]
        assert names == [f"{prefix}return_{k}" for k in range(3)]
        assert second[f"{prefix}return"] == second[f"{prefix}return_2"]
    assert second["entropy"] == pytest.approx(np.log(3), abs=0.05)


def test_tasks_weigh_equally_and_share_no_statistics():
    with open_training(TaskDistribution.of(Line), small()) as trainer:
        start, scheduler = trainer.init(0).params, trainer.scheduler
        near, far = (
            a._replace(task=t)
            for a, t in zip(trainer._sample_tasks("x", 0, 2), (0.1, 900), strict=True)
        )

        def gradient(*tasks):
            scheduler.rollout(start, tasks, keep=True)
            return scheduler.gradient(start, LossWeights(0.0, 0.0))

        np.testing.assert_allclose(gradient(near, far), (gradient(near) + gradient(far)) / 2)
        np.testing.assert_allclose(gradient(far, near), gradient(near, far))


def test_the_scale_of_rewards_changes_nothing():
    large, plain = (flat(meta_train(Bandit, env_kwargs={"pay": pay})) for pay in (1024.0, 1.0))
    np.testing.assert_allclose(large, plain, atol=1e-5)


def test_validation_plays_other_tasks_and_changes_nothing():
    played = []

    class Watched(Line):
        def set_task(self, task):
            played.append(task)

    plain = meta_train(Watched, baseline="critic")
    trained_on = set(played)
    assert same(meta_train(Watched, baseline="critic", eval_tasks=4, eval_every=1), plain)
    assert len(set(played) - trained_on) == 4


def test_the_outer_gradient_is_clipped():
    sgd = {"optimizer": optax.sgd, "epochs": 1, "normalize_observations": False}
    still, moved = (
        flat(meta_train(Line, 1, learning_rate=rate, max_gradient_norm=0.01, **sgd))
        for rate in (1e-12, 1)
    )
    assert np.linalg.norm(moved - still) == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize(("target", "factor"), [(1e-12, 2), (1.0, 0.5)])
def test_the_kl_weight_follows_its_target_and_the_entropy_weight_decays(target, factor):
    found = logged(Line, 3, target_kl=target, kl_weight=0.1, entropy_weight=0.4, entropy_decay=0.5)
    assert [row["kl_weight"] for row in found] == pytest.approx(0.1 * factor ** np.arange(3))
    assert [row["entropy_weight"] for row in found] == [0.4, 0.2, 0.1]


@pytest.mark.parametrize(
    "family", [pytest.param(f"{HERE}:Line", marks=pytest.mark.slow), "navigation"]
)
def test_a_resumed_run_equals_an_unbroken_one(family):
    moving = {"entropy_weight": 0.1, "entropy_decay": 0.5, "target_kl": 1.0, "meta_sgd": True}
    settings = moving | {"eval_tasks": 2, "learning_rate_schedule": "linear", "horizon": 8}
    whole = meta_train(family, 4, out="whole", **settings)
    meta_train(family, 4, out="run", callback=lambda row, _: row["iteration"] == 2, **settings)
    assert same(surefoot.resume("run", progress=False), whole)
    assert same_checkpoint("run", "whole")
    assert rows("run") == rows("whole")
    assert same(*(surefoot.load(run, best=True) for run in ("run", "whole")))

    with pytest.raises(ValueError, match="at least the 4"):
        surefoot.resume("run", iterations=3)
    with pytest.raises(ValueError, match="eval_env does not apply"):
        surefoot.resume("run", eval_env="CartPole-v1")
    surefoot.resume("run", rows("run")[-1]["step"] + 1, progress=False)
    assert rows("run")[-1]["iteration"] == 5
    assert json.loads(Path("run/run.json").read_text())["iterations"] is None


def test_ctrl_c_and_a_time_limit_leave_a_run_that_resumes():
    def interrupt(row, _):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        meta_train(Line, 3, out="run", callback=interrupt, network=Headed, max_seconds=1e-9)
    assert len(rows("run")) == 1
    surefoot.resume("run", progress=False)
    assert len(rows("run")) == 2
    assert "Meta-training on Line" in Path("run/report.html").read_text()


def test_threads_give_the_result_of_one_worker():
    one, two = (flat(meta_train("navigation", workers=n, horizon=8)) for n in (1, 2))
    np.testing.assert_allclose(two, one, rtol=1e-5, atol=1e-7)


@pytest.mark.slow
def test_a_killed_process_is_replaced_and_changes_nothing():
    kwargs, notices = {"fuse": str(Path("fuse").resolve()), "trainer": os.getpid()}, []
    family = TaskDistribution.of(f"{HERE}:Doomed", kwargs)
    Path("fuse").touch()
    with open_training(family, small(workers=2)) as trainer:
        trainer.scheduler.pool._notify = notices.append
        state = trainer.init(0)
        while len(trainer.scheduler.pool.ready_workers()) < 2 or not notices:
            state, _ = trainer.step(state, 0)
            trainer.scheduler.pool.workers[1].ready(5)
    assert "Restarting it" in notices[0]
    alone = meta_train(Line, state.iteration)
    np.testing.assert_allclose(flat(trainer.model(state)), flat(alone), rtol=1e-5, atol=1e-7)


def test_an_update_is_kept_if_its_validation_raises(monkeypatch):
    expected = meta_train(Line, 1, eval_tasks=0)
    monkeypatch.setattr("surefoot.meta.algorithm.MetaTrainer.evaluate", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        meta_train(Line, 1, eval_tasks=2, out="run")
    assert same(surefoot.load("run"), expected)
    assert [row["iteration"] for row in rows("run")] == [1]


def test_a_start_keeps_its_shape_and_its_learned_rates():
    start = meta_train(Line, 1, meta_sgd=True, hidden_sizes=(5,), inner_learning_rate=0.3)
    still = {"meta_sgd": True, "learning_rate": 1e-9, "inner_learning_rate": 0.01}
    later = meta_train(Line, 1, init=start, out="run", hidden_sizes=(7,), **still)
    assert json.loads(Path("run/run.json").read_text())["config"]["hidden_sizes"] == [5]
    np.testing.assert_allclose(InnerLoop.of(later).rates, InnerLoop.of(start).rates, atol=1e-6)
