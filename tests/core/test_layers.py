import jax
import jax.numpy as jnp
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


@pytest.mark.parametrize("inputs", [3, 9])
def test_a_first_layer_has_the_plain_values_and_gradients_whichever_side_it_transposes(inputs):
    rng = np.random.default_rng(0)
    layer, x = Dense.create(rng, inputs, 5), rng.standard_normal((20, inputs), np.float32)
    ours, plain = (
        jax.value_and_grad(lambda *given, f=f: jnp.sin(f(*given)).sum(), (0, 1))(layer, x)
        for f in (Dense.rows_to_columns, Dense.__call__)
    )
    for got, expected in zip(jax.tree.leaves(ours), jax.tree.leaves(plain), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-4)
