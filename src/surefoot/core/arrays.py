"""The losses, advantages and statistics run on JAX or NumPy arrays, whichever they are given.

XLA spends about ten milliseconds compiling each small operation. So what happens once a rollout
is done in NumPy, and only what happens once a minibatch is compiled, from the same source.
"""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

if TYPE_CHECKING:
    Array = Any  # The two libraries' stubs agree on too little.
else:
    Array = jax.Array | np.ndarray


def namespace(*arrays: Any) -> Any:
    """`jax.numpy` if any of `arrays` is JAX's, and otherwise NumPy."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np
