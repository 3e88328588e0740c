"""Array types. The losses, advantages and statistics run on JAX or NumPy arrays alike.

XLA spends about ten milliseconds compiling each small operation. So on a CPU, what happens once
per rollout is done in NumPy, and only what happens once per minibatch is compiled, from the same
source.
"""

import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, runtime_checkable

import numpy as np
from jaxtyping import Float

if TYPE_CHECKING:
    import jax

    Array: TypeAlias = jax.Array | np.ndarray
else:

    @runtime_checkable
    class Array(Protocol):
        """Either library's array, described without importing JAX."""

        shape: tuple[int, ...]
        dtype: np.dtype


Scalar: TypeAlias = float | Float[Array, ""]
PyTree: TypeAlias = Any
"""Arrays nested in any containers. JAX has no static type for this."""


def namespace(*arrays: object) -> ModuleType:
    """`jax.numpy` if any of `arrays` is JAX's, and otherwise NumPy."""
    jax = sys.modules.get("jax")
    return jax.numpy if jax and any(isinstance(array, jax.Array) for array in arrays) else np
