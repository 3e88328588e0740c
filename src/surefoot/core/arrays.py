"""The losses, advantages and statistics run on JAX or NumPy arrays, whichever they are given.

XLA spends about ten milliseconds compiling each small operation. So what happens once a rollout
is done in NumPy, and only what happens once a minibatch is compiled, from the same source.
"""

import sys
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    Array = Any  # The two libraries' stubs agree on too little.
else:

    def __getattr__(name: str) -> Any:
        """`Array`, on demand: code that only needs `namespace` then runs without JAX."""
        if name != "Array":
            raise AttributeError(name)
        import jax

        return jax.Array | np.ndarray


def namespace(*arrays: Any) -> Any:
    """`jax.numpy` if any of `arrays` is JAX's, and otherwise NumPy."""
    jax = sys.modules.get("jax")
    return jax.numpy if jax and any(isinstance(array, jax.Array) for array in arrays) else np
