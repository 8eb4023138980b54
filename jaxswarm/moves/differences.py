"""Slopes by finite differences within the bounds, a swarm's worth of points at a time."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxswarm.core.box import Box
from jaxswarm.moves.common import columns

# An offset follows the size of its variable, kept between these many widths of the box.
_LEAST_SIZE, _MOST_SIZE = 1e-3, 10


def offsets(box: Box, x: Array, scale: Any = 1) -> Array:
    """Two offsets h ~ scale sqrt(eps) |x| for each coordinate, shape (dimension, 2), in the box.

    An integer's are whole.
    """
    eps = float(np.finfo(box.dtype).eps)
    size = scale * eps**0.5 * jnp.clip(abs(x), _LEAST_SIZE * box.width, _MOST_SIZE * box.width)
    size = jnp.maximum(size, 4 * eps * abs(x))
    return offsets_of(box, x, size if box.integral is None else jnp.where(box.integral, 1, size))


def offsets_of(box: Box, x: Array, size: Array) -> Array:
    """One offset each way, or two the same way beside a wall, as x + h rounds them."""
    first = jnp.where(x + size > box.upper, -size, size)
    second = jnp.where(box.outside(x - first), 2 * first, -first)
    return (x + jnp.concatenate([first, second], 1)) - x


def plan(dimension: int, done: Array, sides: Array, count: int) -> tuple[Array, Array]:
    """Which offset each column takes, as a mask (2, dimension, count), and which take any."""
    turn = done + columns(count)
    needed = turn < dimension * sides
    return (columns(2 * dimension).reshape(2, -1, 1) == turn) & needed, needed


def displacements(box: Box, x: Array, taken: Array, scale: Any = 1) -> Array:
    """What each column of a plan adds to x."""
    h = offsets(box, x, scale)
    return jnp.where(taken[0], h[:, :1], jnp.where(taken[1], h[:, 1:], 0))


def slope(box: Box, x: Array, rises: Array, central: Array, scale: Any) -> Array:
    """From the rises at each offset, shape (2, dimension): rise / h, or that of their parabola."""
    first, second = box.relative(offsets(box, x, scale)).T
    return jnp.where(central, parabola_slope(rises, first, second), rises[0] / first)


def parabola_slope(rises: Array, first: Array, second: Array) -> Array:
    """The slope at 0 of the parabola through 0 and these two rises at these two offsets."""
    return (rises[0] / first * second - rises[1] / second * first) / (second - first)
