"""The coordinates that policies move in, where the user's are logarithmic or have no limit."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxswarm.core.box import Box

_OPEN_SIDE = 4.0
REACH = math.sinh(math.sinh(_OPEN_SIDE))  # How far an open side extends, in its own units.


class Chart(NamedTuple):
    """An increasing map from each variable u of a finite box to the user's x.

    A logarithmic variable is x = m exp(u), with m the geometric mean of its limits. An open one is
    x = origin + unit sinh(sinh(u)), so that half of its box lies within 20 units of the origin.
    The origin is the limit that it has, or else the start; the unit is the start's distance from
    that limit, or else its size, and 1 if that is 0.
    """

    box: Box  # The user's, whose limits may be infinite.
    logarithmic: Any  # A mask, or None.
    start: Any  # None unless a limit is open.

    @property
    def inner(self) -> Box:
        """The box that policies see. An integer that is mapped is a staircase in it."""
        box, bent = self.box, self._is_bent
        lower, upper = self._unbend(box.lower), self._unbend(box.upper)
        return box.replace(
            least=jnp.where(bent, lower, box.least),
            most=jnp.where(bent, upper, box.most),
            integral=None if box.integral is None else box.integral & ~bent,
        )

    def outward(self, u: Array) -> Array:
        """The user's points. Those on a wall are exactly there."""
        box, inner, x = self.box, self.inner, self._bend(u)
        x = jnp.where((u <= inner.lower) & jnp.isfinite(box.least), box.lower, x)
        return box.confine(jnp.where((u >= inner.upper) & jnp.isfinite(box.most), box.upper, x))

    def inward(self, x: Array) -> Array:
        return self.inner.confine(self._unbend(x))

    def slope(self, u: Array) -> Array:
        """dx / du."""
        return jax.jvp(self._bend, (u,), (jnp.ones_like(u),))[1]

    def has_escaped(self, x: Array) -> Array:
        """Whether a point lies at the far end of an open side."""
        if self.start is None:
            return jnp.bool_(False)
        return (self._is_open & (abs(x - self._origin) > REACH / 2 * self._unit)).any()

    @property
    def _is_open(self) -> Array:
        return jnp.isinf(self.box.least) | jnp.isinf(self.box.most)

    @property
    def _is_bent(self) -> Array:
        return self._is_open if self.logarithmic is None else self._is_open | self.logarithmic

    @property
    def _origin(self) -> Array:
        least, most = self.box.lower, self.box.upper
        return jnp.where(jnp.isinf(least), jnp.where(jnp.isinf(most), self.start, most), least)

    @property
    def _unit(self) -> Array:
        free = jnp.isinf(self.box.least) & jnp.isinf(self.box.most)
        distance = abs(self.start - jnp.where(free, 0, self._origin))
        return jnp.where(distance > 0, distance, 1)

    @property
    def _middle(self) -> Array:
        box = self.box
        return jnp.sign(box.lower) * jnp.sqrt(abs(box.lower)) * jnp.sqrt(abs(box.upper))

    def _bend(self, u: Array) -> Array:
        x = u
        if self.logarithmic is not None:
            x = jnp.where(self.logarithmic, self._middle * jnp.exp(jnp.sign(self._middle) * u), x)
        if self.start is not None:
            x = jnp.where(self._is_open, self._origin + self._unit * jnp.sinh(jnp.sinh(u)), x)
        return x

    def _unbend(self, x: Array) -> Array:
        u = x
        if self.logarithmic is not None:
            u = jnp.where(self.logarithmic, jnp.sign(self._middle) * jnp.log(x / self._middle), u)
        if self.start is not None:
            far = jnp.arcsinh(jnp.arcsinh((x - self._origin) / self._unit))
            u = jnp.where(self._is_open, far.clip(-_OPEN_SIDE, _OPEN_SIDE), u)
        return u
