import gymnasium
import numpy as np
import pytest

import surefoot  # noqa: F401  Registers the ids.


@pytest.mark.parametrize(("name", "hidden"), [("CartPole", [1, 3]), ("Pendulum", [2])])
def test_velocities_are_hidden_and_nothing_else_changes(name, hidden):
    envs = [gymnasium.make(f"surefoot/{name}{suffix}-v0") for suffix in ("", "NoVel")]
    action = envs[0].action_space.sample()
    (full, *rest), (partial, *partial_rest) = (
        (env.reset(seed=0), env.step(action))[1] for env in envs
    )
    assert full[hidden].all()
    full[hidden] = 0
    np.testing.assert_allclose(partial, full, rtol=1e-6)
    assert rest == partial_rest
