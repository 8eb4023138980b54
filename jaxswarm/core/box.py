"""The region that is searched."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array


class Box(struct.PyTreeNode):
    """Limits and masks, each a column of shape (dimension, 1) that broadcasts over particles.

    Policies move in the continuous range from `lower` to `upper`. For an integer variable that
    reaches half a unit past `least` and `most`, so that every whole number has an equal share.
    """

    least: Array
    most: Array
    integral: Array | None = None
    periodic: Array | None = None
    unordered: Array | None = None  # Integers that stand for labels.

    @property
    def dimension(self) -> int:
        return self.least.shape[-2]

    @property
    def dtype(self) -> np.dtype:
        return self.least.dtype

    @property
    def lower(self) -> Array:
        if self.integral is None:
            return self.least
        return jnp.where(self.integral, self.least - 0.5, self.least)

    @property
    def upper(self) -> Array:
        if self.integral is None:
            return self.most
        return jnp.where(self.integral, self.most + 0.5, self.most)

    @property
    def width(self) -> Array:
        return self.upper - self.lower

    def relative(self, step: Array) -> Array:
        """A displacement in widths of the box, which is free of the variables' units."""
        return step / jnp.where(self.width > 0, self.width, 1)

    def difference(self, to: Array, start: Array) -> Array:
        """`to - start`, the short way round for periodic variables."""
        step = to - start
        if self.periodic is None:
            return step
        return jnp.where(self.periodic, step - self.width * jnp.round(self.relative(step)), step)

    def outside(self, points: Array) -> Array:
        """Which coordinates have passed a wall. Periodic variables have no walls."""
        passed = (points < self.lower) | (points > self.upper)
        return passed if self.periodic is None else passed & ~self.periodic

    def allows(self, points: Array) -> Array:
        """Which coordinates lie within their limits, and are whole if they must be."""
        whole = True if self.integral is None else ~self.integral | (points == points.round())
        return (self.least <= points) & (points <= self.most) & whole

    def confine(self, points: Array) -> Array:
        """Wraps periodic variables and clips the rest. NaN lands on the lower wall."""
        if self.periodic is not None:
            turns = jnp.floor(self.relative(points - self.lower))
            points = jnp.where(self.periodic, points - turns * self.width, points)
        points = jnp.where(points > self.lower, points, self.lower)
        return jnp.where(points < self.upper, points, self.upper)

    def spread_points(self, count: int) -> Array:
        """Fixed points across the box, from a Kronecker sequence, with whole integer variables."""
        steps = np.sqrt(np.arange(self.dimension)[:, None] + np.e)
        shares = (steps * np.arange(1, count + 1) % 1).astype(self.dtype)
        points = (self.least + (self.most - self.least) * shares).clip(self.least, self.most)
        if self.integral is None:
            return points
        return points.round() * self.integral + points * ~self.integral

    def snap(self, points: Array) -> Array:
        """Confined points as the objective sees them, with whole integer variables."""
        if self.integral is None:
            return points
        return jnp.where(self.integral, jnp.clip(jnp.round(points), self.least, self.most), points)
