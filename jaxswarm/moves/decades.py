"""Variables of one sign, whose best value may be any of many decades.

Limits such as (0, 1e7) or (1e-9, 1) do not say whether the answer is of the size of the box or far
smaller. So each attempt chooses for itself: blindly if it starts anywhere, and otherwise by the
size of the best point. This is skipped at run time where no variable is of one sign.
"""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxswarm.core.box import Box
from jaxswarm.core.policy import Feedback, Search

_LEAST_RATIO = 30  # Of its width to its limit nearer 0, from which a variable may span decades.
_SMALL = 0.02  # In widths of the box, below which the best point shows that one does.
_ROOM = 30  # How much further down than the best point the logarithm then reaches.
_BLIND_DECADES = (2, 12)  # How far down it reaches from the far limit, if the near one is 0.
_MOST_RATE = 70.0  # exp of it fits float32.
# Each attempt draws a share. Above the first it takes logarithms where the limits or the best
# point suggest them, and from the second to the third in ever more variables that start at 0.
_SUGGESTED_FROM, _BLIND_FROM, _BLIND_BY = 0.3, 0.6, 0.85


class Stretch(struct.PyTreeNode):
    """A map of the box onto itself that is linear near the wall toward 0, and then logarithmic.

    With t the share of the way from that wall, it is t -> (exp(rate t) - 1) / (exp(rate) - 1).
    """

    rate: Array  # 0 leaves a variable as it is.

    @classmethod
    def none(cls, box: Box) -> Stretch:
        return cls(jnp.zeros_like(box.least))

    @classmethod
    def drawn(cls, search: Search, blind: Array | bool, count: int = 1) -> Stretch:
        """A stretch for each of `count` attempts."""
        box, shape = search.box, (search.box.dimension, count)

        def rates() -> Array:
            near, stream = abs(_near_wall(box)), search.stream
            share = stream.uniform("stretched", (count,), box.dtype)
            own, depth = stream.uniform_pair("stretch", shape, box.dtype)
            fewest, most = _BLIND_DECADES
            blind_knee = box.width * 10 ** -(fewest + (most - fewest) * depth)
            size = abs(search.best_x) - near
            small = (size < _SMALL * box.width) & (search.best.value < jnp.inf)
            shown = small & ((size > 0) | (own < 0.5))
            knee = jnp.where(shown & (size > 0), size / _ROOM, jnp.where(near > 0, 0, blind_knee))
            knee = jnp.where(blind & (own < 0.5), jnp.minimum(knee, blind_knee), knee)
            suggested = (shown | (near > 0)) & (share > _SUGGESTED_FROM)
            guessed = share > _BLIND_FROM + (_BLIND_BY - _BLIND_FROM) * own
            chosen = may_span_decades(box) & jnp.where(blind, suggested | guessed, shown)
            rate = jnp.minimum(jnp.log1p(box.width / jnp.maximum(knee, near)), _MOST_RATE)
            return jnp.where(chosen, rate, 0)

        return cls(
            lax.cond(may_span_decades(box).any(), rates, lambda: jnp.zeros(shape, box.dtype))
        )

    def outward(self, box: Box, points: Array) -> Array:
        """An attempt's points, as the search's."""
        return self._mapped(box, points, lambda t, rate: jnp.expm1(rate * t) / jnp.expm1(rate))

    def inward(self, box: Box, points: Array) -> Array:
        return self._mapped(box, points, lambda t, rate: jnp.log1p(t * jnp.expm1(rate)) / rate)

    def slope(self, box: Box, points: Array) -> Array:
        """The derivative of `outward`, at points of the search."""

        def derivative() -> Array:
            share = box.relative(abs(points - _near_wall(box)))
            return jnp.where(self.rate > 0, self.rate * (share + 1 / jnp.expm1(self.rate)), 1)

        return lax.cond((self.rate > 0).any(), derivative, lambda: jnp.ones_like(points))

    def heard(self, box: Box, feedback: Feedback) -> Feedback:
        """The feedback, with its points and slopes in the attempt's coordinates."""
        evaluation = feedback.evaluation
        if evaluation is not None and evaluation.slopes is not None:
            slope = self.slope(box, feedback.points[:, :1])
            slopes = jax.tree.map(lambda leaf: leaf * slope, evaluation.slopes)
            evaluation = evaluation.replace(slopes=slopes)
        return feedback.replace(points=self.inward(box, feedback.points), evaluation=evaluation)

    def _mapped(self, box: Box, points: Array, curve: Callable[[Array, Array], Array]) -> Array:
        def bend() -> Array:
            near, rising = _near_wall(box), box.lower >= 0
            span = jnp.where(rising, box.width, -box.width)
            share = jnp.maximum((points - near) / span, 0)
            far = jnp.where(rising, box.upper, box.lower)
            bent = jnp.where(share >= 1, far, near + span * curve(share, self.rate))  # NaN stays.
            return jnp.where(self.rate > 0, bent, points)

        return lax.cond((self.rate > 0).any(), bend, lambda: points)


def best_is_small(search: Search) -> Array:
    """Whether the best point shows that some variable spans decades."""
    box = search.box
    size = abs(search.best_x) - abs(_near_wall(box))
    return (may_span_decades(box) & (size > 0) & (size < _SMALL * box.width)).any()


def may_span_decades(box: Box) -> Array:
    one_sign = (box.lower >= 0) | (box.upper <= 0)
    wide = one_sign & (box.width > _LEAST_RATIO * abs(_near_wall(box)))
    for mask in (box.integral, box.periodic):
        wide = wide if mask is None else wide & ~mask
    return wide


def _near_wall(box: Box) -> Array:
    return jnp.where(box.lower >= 0, box.lower, box.upper)
