"""Two-dimensional convolutions whose gradients are fast on a CPU, also inside a loop.

XLA has a quick kernel only for convolutions in one layout, and rewrites others into it only outside
loops. A gradient's convolutions are in other layouts, so in a loop they take 15 times as long.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.extend.core import primitives

from surefoot.core.arrays import Array, PyTree
from surefoot.core.devices import targets_accelerator

Pair = tuple[int, int]

CHUNK_FLOATS = 1 << 19
"""About how much of the patches' matrix is built at once, so that it stays in the cache."""
_LAYOUT = ("NHWC", "HWIO", "NHWC")


def convolve(
    x: Array, kernel: Array, strides: Pair, padding: Sequence[Pair] = ((0, 0),) * 2
) -> Array:
    """Images with their channels last, by a kernel of shape (height, width, inputs, outputs)."""
    x, kernel = jnp.asarray(x), jnp.asarray(kernel, x.dtype)
    if targets_accelerator():
        return lax.conv_general_dilated(x, kernel, strides, padding, dimension_numbers=_LAYOUT)
    x = lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), *((*pair, 0) for pair in padding), (0, 0, 0)])
    # In tiles of one stride (space to depth), any convolution has a stride of 1.
    spans = [math.ceil(size / stride) for size, stride in zip(kernel.shape, strides, strict=False)]
    lengths = zip(x.shape[1:3], kernel.shape, strides, spans, strict=False)
    tiles = [(length - size) // stride + span for length, size, stride, span in lengths]
    kernel = _to_tiles(jnp.moveaxis(kernel, 3, 0), spans, strides)
    return _convolve_by_one(_to_tiles(x, tiles, strides), jnp.moveaxis(kernel, 0, 3))


def _to_tiles(x: Array, counts: Sequence[int], strides: Pair) -> Array:
    """Cut or padded with zeros to `counts` tiles, each of which becomes one pixel."""
    extra = [
        (0, n * s - length, 0) for n, s, length in zip(counts, strides, x.shape[1:3], strict=True)
    ]
    x = lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), *extra, (0, 0, 0)])
    x = x.reshape(len(x), counts[0], strides[0], counts[1], -1)
    return x.swapaxes(2, 3).reshape(len(x), *counts, -1)


@jax.custom_vjp
def _convolve_by_one(x: Array, kernel: Array) -> Array:
    window, matrix = kernel.shape[:2], kernel.reshape(-1, kernel.shape[-1])
    products = lax.map(lambda chunk: _patches(chunk, window) @ matrix, _chunks(x, kernel))
    return products.reshape(len(x), x.shape[1] - window[0] + 1, -1, kernel.shape[-1])


def _gradients(saved: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    x, kernel, cotangent = map(jnp.asarray, (*saved, cotangent))
    outputs, full = kernel.shape[-1], [(size - 1, size - 1) for size in kernel.shape[:2]]
    flipped = kernel[::-1, ::-1].swapaxes(2, 3)
    of_x = lax.conv_general_dilated(cotangent, flipped, (1, 1), full, dimension_numbers=_LAYOUT)

    def add(total: jax.Array, chunk: tuple[Array, Array]) -> tuple[jax.Array, None]:
        # XLA takes twice as long over a product whose left side it has not transposed first.
        left = lax.optimization_barrier(chunk[1].reshape(-1, outputs).T)
        return total + left @ _patches(chunk[0], kernel.shape[:2]), None

    chunks = _chunks(x, kernel)
    pairs = chunks, cotangent.reshape(*chunks.shape[:2], -1)
    of_kernel = lax.scan(add, jnp.zeros_like(kernel).reshape(outputs, -1), pairs)[0]
    return of_x, of_kernel.T.reshape(kernel.shape)


_convolve_by_one.defvjp(lambda x, kernel: (_convolve_by_one(x, kernel), (x, kernel)), _gradients)


def _chunks(x: Array, kernel: Array) -> Array:
    most = max(CHUNK_FLOATS // (math.prod(x.shape[1:]) * math.prod(kernel.shape[:2])), 1)
    size = max(n for n in range(1, min(most, len(x)) + 1) if len(x) % n == 0)
    return x.reshape(-1, size, *x.shape[1:])


def _patches(x: Array, window: Sequence[int]) -> Array:
    """A row for each place of the window in each image (im2col)."""
    count, height, width, channels = x.shape
    if channels >= 64 and math.prod(window) <= 9:  # A few wide slices are quicker than a gather.
        rows, columns = height - window[0] + 1, width - window[1] + 1
        slices = [x[:, i : i + rows, j : j + columns] for i, j in np.ndindex(*window)]
        return jnp.concatenate(slices, axis=-1).reshape(count * rows * columns, -1)
    pixels = np.arange(height * width).reshape(height, width)
    places = np.lib.stride_tricks.sliding_window_view(pixels, tuple(window)).ravel()
    patches = (
        jnp.asarray(x).reshape(count, -1, channels).at[:, places].get(mode="promise_in_bounds")
    )
    return patches.reshape(-1, math.prod(window) * channels)


def with_fast_convolutions(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """`function(*arguments)`, with `convolve` in place of its convolutions in 1 or 2 dimensions."""
    if targets_accelerator():
        return function(*arguments)
    program, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    results = core.jaxpr_as_fun(_rewrite(program))(*jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _rewrite(part: Any) -> Any:
    """A jaxpr, or any parameter of one of its equations, with the convolutions replaced."""
    if type(part) is tuple:
        return tuple(map(_rewrite, part))
    if isinstance(part, core.Jaxpr):
        return part.replace(eqns=list(map(_rewrite_equation, part.eqns)))
    return part.replace(jaxpr=_rewrite(part.jaxpr)) if isinstance(part, core.ClosedJaxpr) else part


def _rewrite_equation(equation: Any) -> Any:
    params, operands = equation.params, [each.aval for each in equation.invars]
    if (
        equation.primitive is not lax.conv_general_dilated_p
        or params["batch_group_count"] > 1
        or len(params["window_strides"]) not in (1, 2)
        or equation.outvars[0].aval.dtype != operands[0].dtype
    ):
        return equation.replace(params={name: _rewrite(value) for name, value in params.items()})
    shapes = (jax.ShapeDtypeStruct(each.shape, each.dtype) for each in operands)
    program = jax.make_jaxpr(partial(_convolve_general, params))(*shapes)
    return equation.replace(primitive=primitives.closed_call_p, params={"call_jaxpr": program})


def _convolve_general(params: dict[str, Any], x: Array, kernel: Array) -> Array:
    """`lax.conv_general_dilated`. Dilating is padding between the entries."""
    (batch, feature, *space), (outputs, inputs, *window), order = params["dimension_numbers"]
    zero, kept = np.zeros((), x.dtype), (0, 0, 0)
    edges = zip(params["padding"], params["lhs_dilation"], strict=True)
    x = x.transpose(batch, *space, feature)
    x = lax.pad(x, zero, [kept, *((*pair, step - 1) for pair, step in edges), kept])
    kernel = kernel.transpose(*window, inputs, outputs)
    kernel = lax.pad(kernel, zero, [*((0, 0, n - 1) for n in params["rhs_dilation"]), kept, kept])
    strides: Pair = (1, *params["window_strides"])[-2:]  # type: ignore[assignment]
    groups = params["feature_group_count"]
    if len(space) == 1:
        x, kernel = x[:, None], kernel[None]
    if groups == 1:
        y = convolve(x, kernel, strides)
    else:
        parts = (each.reshape(*each.shape[:3], groups, -1) for each in (x, kernel))
        y = jax.vmap(partial(convolve, strides=strides), 3, 3)(*parts)
        y = y.reshape(*y.shape[:3], -1)
    y = y[:, 0] if len(space) == 1 else y
    return jnp.moveaxis(y, list(range(y.ndim)), [order[0], *order[2:], order[1]])
