import json

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector import SyncVectorEnv
from gymnasium.vector.utils import iterate
from hypothesis import given, settings
from hypothesis import strategies as st

import surefoot
from surefoot.envs.actions import ActionLayout
from surefoot.envs.observations import ObservationLayout
from surefoot.envs.spaces import space_from_json, space_to_json

from helpers import assert_exports, first_rollout, sample_batch, train
from tasks import Anything

shapes = st.lists(st.integers(1, 3), max_size=2).map(tuple)
float_bounds = [
    (-1, 1),
    (0.1, 0.3),
    (2, 2),
    (-np.inf, np.inf),
    (100, np.inf),
    (-np.inf, -7),
    (-3e4, 3e4),
]
floats = st.builds(
    lambda bounds, shape, dtype: Box(*(np.full(shape, b, dtype) for b in bounds), shape, dtype),
    st.sampled_from(float_bounds),
    shapes,
    st.sampled_from([np.float16, np.float32, np.float64]),
)
integers = st.builds(
    lambda low, width, shape, dtype: Box(low, low + width, shape, dtype),
    st.integers(0, 20),
    st.integers(0, 100),
    shapes,
    st.sampled_from([np.uint8, np.int8, np.int32, np.int64]),
)
choices = st.builds(Discrete, st.integers(1, 5), start=st.integers(-9, 9))
many_choices = st.sampled_from([[3], [2, 4, 1], [[2, 3], [4, 2]]]).flatmap(
    lambda counts: st.integers(-3, 3).map(
        lambda start: MultiDiscrete(counts, start=np.add(counts, start))
    )
)
bits = st.sampled_from([1, 3, (2, 2)]).map(MultiBinary)
flags = st.just(Box(0, 1, (2,), bool))
images = st.sampled_from([(16, 18), (3, 17, 16), (16, 16, 2), (2, 16, 17, 3)]).map(
    lambda s: Box(0, 255, s, np.uint8)
)


def nested(parts):
    def wrap(children):
        pairs = st.lists(children, min_size=1, max_size=3)
        return pairs.map(Tuple) | pairs.map(
            lambda found: Dict(list(zip("zam", found, strict=False)))
        )

    return st.recursive(parts, wrap, max_leaves=4)


plain = floats | integers | choices | many_choices | bits | flags


@given(nested(plain | images))
def test_any_space_survives_json(space):
    text = json.dumps(space_to_json(space), allow_nan=False)
    restored = space_from_json(json.loads(text))
    assert restored == space
    assert repr(restored) == repr(space)


@given(nested(plain))
def test_packing_equals_gymnasiums_flattening_alone_and_in_a_batch(space):
    batch, layout = sample_batch(space), ObservationLayout(space)
    singles = list(iterate(gymnasium.vector.utils.batch_space(space, 8), batch))
    expected = np.array([spaces.flatten(space, single) for single in singles], np.float32)
    np.testing.assert_array_equal(layout.pack(batch, (8,)), expected)
    np.testing.assert_array_equal([layout.pack(single) for single in singles], expected)


@given(nested(plain), st.booleans(), st.sampled_from([0.1, 3, 1e30]))
def test_any_sample_decodes_to_a_valid_action(space, rescale, std):
    layout, rng = ActionLayout(space, rescale=rescale), np.random.default_rng(0)
    rows = layout.draw_uniform(rng, 5, None)
    rows[:, : layout.continuous] = rng.normal(0, std, (5, layout.continuous))
    assert all(space.contains(action) for action in layout.decode_each(rows))
    again = layout.decode(layout.encode(layout.decode(rows), (5,)))
    assert gymnasium.vector.utils.batch_space(space, 5).contains(again)


@pytest.mark.slow
@settings(max_examples=12)
@given(nested(plain | images), nested(plain), st.booleans())
def test_random_spaces_train_save_and_export(observation_space, action_space, vector):
    def make():
        return Anything(observation_space, action_space)

    policy = train(SyncVectorEnv([make] * 4) if vector else make, 64, learning_rate=0.01, epochs=1)
    policy.save("policy.safetensors")
    loaded = surefoot.load("policy.safetensors")
    for deterministic in (True, False):
        assert action_space.contains(
            loaded.predict(observation_space.sample(), deterministic=deterministic)[0]
        )
    assert_exports(loaded)


def test_images_stay_bytes_in_the_batch():
    space = Dict(view=Box(0, 255, (3, 16, 20), np.uint8), speed=Box(-1, 1, (2,)))
    assert first_rollout(lambda: Anything(space, Discrete(2))).observation.nbytes == 64 * (960 + 8)
    layout, observation = ObservationLayout(space), space.sample()
    row = layout.pack(observation)
    np.testing.assert_array_equal(layout.vector(row), observation["speed"])
    np.testing.assert_array_equal(layout.images(row)[0], observation["view"].transpose(1, 2, 0))


def test_the_convolutions_learn_to_see():
    class Spot(gymnasium.Env):
        observation_space, action_space = Box(0, 255, (16, 16, 1), np.uint8), Discrete(2)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.side, row = self.np_random.integers([2, 12])
            self.image = np.zeros((16, 16, 1), np.uint8)
            self.image[row : row + 4, 10 * self.side : 10 * self.side + 4] = 255
            return self.image, {}

        def step(self, action):
            return self.image, float(action == self.side), True, False, {}

    policy = train(Spot, 1280, learning_rate=1e-3, curiosity="rnd", curiosity_weight=0.01)
    assert surefoot.evaluate(policy, Spot, 40).mean_return == 1


@pytest.mark.parametrize(
    "part",
    [
        spaces.Text(4),
        spaces.Graph(Discrete(2), None),
        spaces.Sequence(Discrete(2)),
        spaces.OneOf([Discrete(2)]),
    ],
)
def test_a_space_with_no_fixed_size_is_refused_by_name(part):
    space, kind = Dict(robot=Tuple([Discrete(2), part])), type(part).__name__
    with pytest.raises(ValueError, match=rf"observation\.robot\.1 is a {kind} space"):
        train(lambda: Anything(space, Discrete(2)))
    with pytest.raises(ValueError, match=rf"action\.robot\.1 is a {kind} space"):
        train(lambda: Anything(Discrete(2), space))


def test_an_enormous_space_is_refused_at_once():
    for pair in ((Discrete(10**12), Discrete(2)), (Discrete(2), Discrete(10**12))):
        with pytest.raises(ValueError, match="1,000,000"):
            train(lambda pair=pair: Anything(*pair))
