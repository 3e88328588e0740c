import jax
import numpy as np
import pytest
from jax.test_util import check_grads

from surefoot.core.layers import Dense, orthogonal


@pytest.mark.parametrize("shape", [(3, 8), (8, 3)])
def test_orthogonal_weights_stretch_by_their_gain(shape):
    weight = orthogonal(np.random.default_rng(0), *shape, gain=2.0)
    assert weight.shape == shape
    np.testing.assert_allclose(np.linalg.svd(weight)[1], 2, rtol=1e-5)


def test_the_hand_written_gradient_matches_finite_differences_to_second_order():
    rng = np.random.default_rng(0)
    layer, x = Dense(rng.normal(size=(3, 4)), rng.normal(size=3)), rng.normal(size=(4, 20))
    with jax.enable_x64(True):
        np.testing.assert_allclose(layer.apply_transposed(x).T, layer(x.T))
        check_grads(
            lambda layer, x: jax.numpy.tanh(layer.apply_transposed(x)), (layer, x), 2, ["rev"]
        )
