"""Real games of ALE, and MiniGrid."""

from pathlib import Path

import ale_py
import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import MultiDiscrete
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

import surefoot
from surefoot.envs import atari
from surefoot.envs.episodes import Episode
from surefoot.envs.factory import EnvFactory
from surefoot.envs.make import make_vec_env
from surefoot.envs.packages import ATARI
from surefoot.envs.vec_env import VecEnvOptions

from helpers import rows, train

INVADERS = "ALE/SpaceInvaders-v5"


def first_game(envs):
    """The rewards that learning sees in the first copy's first game, and each life's last info."""
    rng, rewards, lives = np.random.default_rng(0), [], []
    envs.reset(0)
    while not lives or Episode.ended_by(lives[-1], 0, 0) is None:
        step = envs.step(envs.actions.draw_uniform(rng, envs.size, None))
        rewards.append(step.reward[0])
        lives += [step.final_info[0]] if 0 in step.final_info else []
    return rewards, lives


@pytest.mark.parametrize("copies", [1, 2], ids=["one game", "ALE's vector"])
def test_lives_are_episodes_and_the_score_is_the_games(copies):
    envs = make_vec_env(EnvFactory.of(INVADERS), range(copies), VecEnvOptions(True, True))
    assert envs.observations.space.shape == (4, 84, 84)
    assert isinstance(envs.envs, atari._Games) == (copies > 1)
    rewards, lives = first_game(envs)
    envs.close()
    assert (len(lives), set(rewards)) == (3, {0, 1})
    game = Episode.ended_by(lives[-1], 0, 0)
    assert game.length == len(rewards)
    assert game.score % 5 == 0  # An invader is worth 5 points or more.
    assert game.score >= 5 * sum(rewards) > 0


def test_one_game_and_the_vector_show_the_same_frames():
    kwargs = {"game": "breakout", "repeat_action_probability": 0.0, "frameskip": 4}
    one = atari.preprocess(gymnasium.make("ALE/Breakout-v5", **kwargs))
    many = atari.make_vector(kwargs, 2)
    frames = one.reset(seed=0)[0], many.reset(seed=0)[0][0]
    assert np.abs(np.subtract(*(each[-1] for each in frames), dtype=float)).mean() < 1


def test_a_game_that_waits_for_fire_ends_without_it():
    env = EnvFactory.of("ALE/Breakout-v5").make(0)
    env.reset(seed=0)
    assert any(env.step(ale_py.Action.NOOP.value)[2] for _ in range(100))


@pytest.mark.slow
def test_the_preset_records_its_preprocessing_and_logs_whole_scores():
    surefoot.train(INVADERS, 2048, out="run", num_envs=2, epochs=1, eval_episodes=1)
    assert ATARI in Path("run/run.json").read_text()
    scores = [row["episode_return"] for row in rows("run") if row["episodes"]]
    assert min(scores) >= 20  # Clipped, and for one life, it would be about 3.
    assert rows("run")[-1]["eval_return"] % 5 == 0


@pytest.mark.slow
def test_sb3s_usual_wrappers_give_whole_scores_too():
    train(VecFrameStack(make_atari_env(INVADERS, 1), 4), 1536, out="run", rollout_steps=512)
    assert min(row["episode_return"] for row in rows("run") if row["episodes"]) >= 20


@pytest.mark.slow
def test_raw_frames_get_a_warning_and_ram_needs_no_cnn():
    with pytest.warns(UserWarning, match="frames of 210 x 160"):
        surefoot.PPO(INVADERS, wrappers=[]).init()
    with pytest.warns(UserWarning, match="cnn='nature' has no effect"):
        policy = surefoot.train(INVADERS, 1024, env_kwargs={"obs_type": "ram"}, eval_episodes=0)
    assert (policy.observation_space.shape, policy.agent.spec.hidden_sizes) == ((128,), (64, 64))


def test_minigrid_needs_no_wrapper():
    policy = train("MiniGrid-Empty-5x5-v0", 64)
    assert isinstance(policy.observation_space, MultiDiscrete)
    assert policy.observation_space.shape == (7, 7, 3)
