"""A smooth map from all of space into the box, for methods that know nothing of walls.

It mirrors at each wall and rounds off the crease, so that an optimum there is a smooth bowl;
clipping would put a plateau beyond it. Away from the walls nothing changes. This is the
linear-quadratic transformation of Hansen's pycma.
"""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from jaxswarm.core.box import Box

_MARGIN = 0.025  # How far the rounding reaches on either side of a wall, in widths of the box.


def fold(box: Box, points: Array) -> Array:
    """Points anywhere, as points in the box."""
    low = box.relative(points - box.lower) + _MARGIN
    period = 2 + 4 * _MARGIN
    low = abs(low - period * jnp.round(low / period))
    high = 1 + 2 * _MARGIN - low
    nearest = jnp.minimum(low, high)
    depth = box.width * jnp.where(
        nearest < 2 * _MARGIN, nearest**2 / (4 * _MARGIN), nearest - _MARGIN
    )
    folded = jnp.where(low < high, box.lower + depth, box.upper - depth)
    return jnp.where(_is_clear(box, points), points, folded)


def unfold(box: Box, points: Array) -> Array:
    """The nearest points that `fold` takes to these."""
    low, high = box.relative(points - box.lower), box.relative(box.upper - points)
    depth = box.width * (jnp.sqrt(4 * _MARGIN * jnp.maximum(jnp.minimum(low, high), 0)) - _MARGIN)
    unfolded = jnp.where(low < high, box.lower + depth, box.upper - depth)
    return jnp.where(_is_clear(box, points), points, unfolded)


def _is_clear(box: Box, points: Array) -> Array:
    margin = _MARGIN * box.width
    clear = (points >= box.lower + margin) & (points <= box.upper - margin)
    return clear if box.periodic is None else clear | box.periodic
