"""Against XLA's own convolution, which is right but slow in a loop."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from surefoot.core import convolution
from surefoot.core.convolution import convolve, with_fast_convolutions
from surefoot.core.encoders import _max_pool, create_encoder

LAST = ("NHWC", "HWIO", "NHWC")


def assert_same_with_gradients(ours, theirs, *shapes):
    rng = np.random.default_rng(0)
    arguments = [rng.normal(size=shape).astype(np.float32) for shape in shapes]

    def results(function, *arguments):
        value, pullback = jax.vjp(function, *arguments)
        return value, *pullback(jnp.sin(jnp.arange(value.size)).reshape(value.shape))

    found, expected = (jax.jit(partial(results, f))(*arguments) for f in (ours, theirs))
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4, strict=True)


@pytest.mark.parametrize(
    ("window", "strides", "padding"),
    [
        ((8, 8), (4, 4), ((0, 0), (0, 0))),
        ((3, 3), (1, 1), ((1, 1), (1, 1))),
        ((5, 2), (2, 3), ((2, 0), (0, 1))),
    ],
)
@pytest.mark.parametrize("channels", [2, 64])
def test_the_convolution_and_its_gradients(window, strides, padding, channels, monkeypatch):
    monkeypatch.setattr(convolution, "CHUNK_FLOATS", 15_000)
    where = {"padding": padding, "window_strides": strides, "dimension_numbers": LAST}
    ours = partial(convolve, strides=strides, padding=padding)
    theirs = partial(lax.conv_general_dilated, **where)
    assert_same_with_gradients(ours, theirs, (6, 17, 19, channels), (*window, channels, 3))


@pytest.mark.parametrize(
    ("image", "kernel", "options"),
    [
        ((2, 3, 9, 8), (4, 3, 3, 3), {"window_strides": (2, 1), "padding": "SAME"}),
        ((2, 4, 9, 8), (6, 2, 3, 2), {"feature_group_count": 2, "rhs_dilation": (2, 1)}),
        ((1, 2, 5, 4), (3, 2, 3, 3), {"lhs_dilation": (2, 2), "padding": ((2, -1), (1, 1))}),
        ((2, 3, 11), (4, 3, 3), {"window_strides": (2,)}),
        ((1, 2, 4, 4, 4), (2, 2, 2, 2, 2), {"window_strides": (1, 1, 1)}),
    ],
)
def test_any_convolution_in_a_users_function_keeps_its_values(image, kernel, options):
    options = {"window_strides": (1, 1), "padding": "VALID"} | options
    inner = jax.jit(partial(lax.conv_general_dilated, **options))

    def theirs(x, kernel):
        return lax.map(lambda scale: inner(scale * x, kernel), jnp.arange(1.0, 3.0))

    ours = partial(with_fast_convolutions, theirs)
    assert_same_with_gradients(ours, theirs, image, kernel)
    program = str(jax.make_jaxpr(ours)(np.zeros(image, "f"), np.zeros(kernel, "f")))
    assert ("conv_general_dilated[" in program) == (len(image) == 5)


def test_max_pooling():
    def theirs(x):
        edges = ((0, 0), (1, 1), (1, 1), (0, 0))
        return lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), edges)

    assert_same_with_gradients(_max_pool, theirs, (2, 7, 8, 3))


@pytest.mark.parametrize(("cnn", "parameters"), [("nature", 1_684_128), ("impala", 1_089_232)])
def test_the_networks_have_their_papers_sizes(cnn, parameters):
    encoder = create_encoder(np.random.default_rng(0), cnn, (84, 84, 4))
    assert sum(leaf.size for leaf in jax.tree.leaves(encoder)) == parameters
