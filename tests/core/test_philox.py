import jax
import numpy as np

from surefoot.core.philox import SHARDABLE_PHILOX


def test_the_bits_are_those_of_jaxs_own_philox():
    def draw(data, impl):
        key = jax.random.wrap_key_data(data, impl=impl)
        derived = jax.random.split(key, (2, 3)), jax.random.fold_in(key, 7)
        bits = [jax.random.bits(key, (2, 5), dtype) for dtype in ("uint8", "uint32")]
        return [*map(jax.random.key_data, derived), *bits]

    data = np.random.default_rng(0).integers(2**32, size=(50, 2), dtype=np.uint32)
    data[0] = 2**32 - 1
    ours, theirs = (
        jax.jit(jax.vmap(lambda x, impl=impl: draw(x, impl)))(data)
        for impl in (SHARDABLE_PHILOX, "philox4x32")
    )
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(a, b)
