"""The distinct minima that a search has found, and how many starts agree on the best."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxswarm.core.box import Box
from jaxswarm.core.score import Score, select, take

USUAL_AGREEMENT = 12  # Starts that convince a fit which has no other sign of being the best.
_QUIET_FOR_A_START = 40  # For a fit, this many attempts that find nothing better count as one.
_SAME_PLACE = 1e-3  # In widths of the box.
# Values agree to these powers of the rounding unit: of their size, and of a descent's height.
_DIGITS_OF_SIZE, _DIGITS_OF_HEIGHT = 0.42, 0.75
# A descent is heading into a known minimum if that is this near, in widths of the box, and both
# its next step and its slope foretell it to within this share.
_NEAR, _FORETOLD = 0.03, 0.3


class Arrival(NamedTuple):
    """Where an attempt has ended."""

    x: Array
    score: Score
    is_minimum: Any  # False if it was given up, or never found a way down.
    started_at: Any = jnp.inf  # Its first value, if it began independently of all others.
    convincing: Any = USUAL_AGREEMENT  # How many starts must agree on it before a fit stops.
    leeway: Any = 0  # How much lower the equalities' tolerance lets a value be near it.


class Minima(struct.PyTreeNode):
    """Slots in no order. Empty ones score infinity."""

    x: Array  # (dimension, slots)
    score: Score
    bar: Array  # The value of the last one that the user asked for.
    height: Array  # The least fall of an independent start: the scale for values near 0.
    agreed_on: Array
    agreeing: Array
    quiet: Array  # Attempts since that value fell.
    convincing: Array
    leeway: Array

    @classmethod
    def empty(cls, slots: int, point: Array, score: Score) -> Minima:
        unset, zero = score.worst().value, jnp.int32(0)
        points = jnp.zeros((len(point), slots), point.dtype)
        return cls(
            points,
            score.worst((slots,)),
            unset,
            unset,
            unset,
            zero,
            zero,
            zero + USUAL_AGREEMENT,
            jnp.zeros_like(unset),
        )

    def add(self, arrival: Arrival, box: Box, wanted: int) -> Minima:
        """The minima with a new one in place of its twin, or else of the worst."""
        score = arrival.score
        usable = score.feasible_value < jnp.inf
        fall = arrival.started_at - score.value
        counts = usable & (fall > 0) & (fall < jnp.inf)
        minima = self.replace(height=jnp.where(counts, jnp.minimum(self.height, fall), self.height))
        agrees = minima.agree(score.value, self.agreed_on)
        leads = usable & (score.value < self.agreed_on)
        minima = minima.replace(
            agreed_on=jnp.where(leads, score.value, self.agreed_on),
            agreeing=jnp.where(leads & ~agrees, 0, self.agreeing) + (counts & (agrees | leads)),
            quiet=jnp.where(leads & ~agrees, 0, self.quiet + 1),
            convincing=jnp.where(leads, jnp.int32(arrival.convincing), self.convincing),
            leeway=jnp.where(leads, arrival.leeway, self.leeway),
        )
        return minima.including(
            arrival.x, select(usable & arrival.is_minimum, score, score.worst()), box, wanted
        )

    def including(self, x: Array, score: Score, box: Box, wanted: int) -> Minima:
        apart, ranks = abs(box.difference(self.x, x)), self.score.ranks()
        # Minima that are decades apart may both lie near a wall at 0, but differ in value then.
        alike = (apart <= _SAME_PLACE * abs(x)).all(0) | self.agree(
            score.value, self.score.value, 0.5
        )
        twins = (box.relative(apart) <= _SAME_PLACE).all(0) & alike & (self.score.value < jnp.inf)
        place = jnp.where(twins.any(), jnp.where(twins, ranks, ranks.size).min(), ranks.size - 1)
        x, score = select(
            (ranks == place) & score.beats(self.score), (x, score), (self.x, self.score)
        )
        if wanted <= 1:
            return self.replace(x=x, score=score)
        bar = jnp.where(score.ranks() == wanted - 1, score.value, jnp.inf).min()
        return self.replace(x=x, score=score, bar=bar)

    def agree(self, value: Array, other: Array, strictness: float = 1) -> Array:
        """Whether two values are the same, but for how far a descent converges."""
        eps = float(jnp.finfo(value.dtype).eps)
        height = jnp.where(self.height < jnp.inf, self.height, 0)
        tolerance = eps ** (strictness * _DIGITS_OF_SIZE) * jnp.minimum(abs(value), height)
        tolerance += (
            self.leeway + eps ** (strictness * _DIGITS_OF_HEIGHT) * height + 16 * eps * abs(value)
        )
        return (abs(value - other) <= tolerance) & (value < jnp.inf)

    def are_agreed(self, best: Score, count: Array) -> Array:
        """Whether `count` starts have reached the best value. With 0, as many as convince a fit."""
        convinced = self.agreeing + self.quiet // _QUIET_FOR_A_START >= self.convincing
        enough = jnp.where(count > 0, self.agreeing >= count, convinced)
        return enough & self.agree(best.value, self.agreed_on)

    def ahead(self, offsets: Array, value: Array, slope: Array, step: Array) -> Array:
        """The slot that a descent is heading into, or -1. Lengths are in widths of the box.

        On a quadratic bowl whose floor lies at an offset d, f - f(floor) = -slope . d / 2.
        """
        above, distance = value - self.score.value, abs(offsets).max(0)
        foretold = abs(above + (slope[:, None] * offsets).sum(0) / 2) < _FORETOLD * above
        aimed = abs(offsets - step[:, None]).max(0) < _FORETOLD * distance
        slot = lax.iota(jnp.int32, len(above))
        return jnp.where(foretold & aimed & (distance < _NEAR), slot, -1).max()

    def at(self, slot: Array) -> tuple[Array, Score]:
        # With a gather, XLA would work out `slot` again for each coordinate, one lane at a time.
        chosen = lax.iota(jnp.int32, self.x.shape[1]) == slot
        x, score = jax.tree.map(
            lambda leaf: jnp.where(chosen, leaf, 0).sum(-1), (self.x, self.score)
        )
        return x[:, None], score

    def in_order(self, count: int) -> tuple[Array, Score]:
        """The best few, best first."""
        slot = lax.iota(jnp.int32, self.score.value.size)
        order = jnp.where(self.score.ranks() == slot[:count, None], slot, 0).max(1)
        return jax.tree.map(lambda leaf: take(leaf, order), (self.x, self.score))
