"""Where a local method's attempt begins, and whether it is bound for a known minimum."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from jaxswarm.core.box import Box
from jaxswarm.core.policy import Search
from jaxswarm.core.score import Score, select, take
from jaxswarm.moves import common
from jaxswarm.moves.decades import Stretch

_FIRST_INDEPENDENT = 3  # Attempts before any hop, since only these can agree.
# Independent starts do less in more dimensions. Their share is this over the dimension, in a range.
_INDEPENDENT, _INDEPENDENT_SHARES = 4, (0.1, 0.5)
_MOST_REDRAWN, _MOST_SHARE_REDRAWN = 6, 0.6  # Variables that a hop draws anew.
_NEARNESS = (0.005, 1e4)  # Drawn by decades and held to 1, so that a third of the starts shrink.
_JITTERS = (0.0003, 0.1)  # How far it moves the others, in widths of the box.
# Odds that a hop draws a run of neighbouring variables, and that it moves integers by one alone.
_RUN_ODDS, _NEXT_ODDS = 0.6, 0.7
_COPY_JITTER = 0.5  # The most, as a share of the value.


class Start(struct.PyTreeNode):
    """Candidates are the best point, with some variables drawn anew and the others shaken.

    A model is often a sum of like terms, of which one has gone astray. So a hop favours a
    run of variables, and tries the values of another term.
    """

    drawn_anew: Array
    jitter: Array
    nearness: Array
    is_independent: Array

    @classmethod
    def blank(cls, box: Box) -> Start:
        nought = jnp.zeros((), box.dtype)
        return cls(jnp.zeros(box.least.shape, bool), nought, nought, jnp.bool_(False))

    @classmethod
    def drawn(cls, search: Search, at_best: Array, restarts: Array) -> Start:
        dimension, (hop, block, place) = search.box.dimension, search.stream.uniform("hop", (3,))
        most = min(_MOST_REDRAWN / dimension, _MOST_SHARE_REDRAWN)
        hops = (hop > float(np.clip(_INDEPENDENT / dimension, *_INDEPENDENT_SHARES))) & (
            restarts >= _FIRST_INDEPENDENT
        )
        run = (common.columns(dimension)[:, None] / np.float32(dimension) + place) % 1
        draws = jnp.where(block < _RUN_ODDS, run, search.stream.uniform("redrawn", run.shape))
        chosen = draws <= jnp.maximum(
            common.log_uniform(search, "share", 1 / dimension, most), draws.min()
        )
        # The best of the opening's uniform points is as independent as any later draw.
        opens = (restarts == 0) & (search.n_starts == 0)
        return cls(
            drawn_anew=~at_best & (~hops | chosen),
            jitter=common.log_uniform(search, "jitter", *_JITTERS),
            nearness=jnp.minimum(common.log_uniform(search, "nearness", *_NEARNESS), 1),
            is_independent=jnp.where(at_best, opens, ~hops),
        )

    def candidates(self, search: Search, stretch: Stretch, copy_odds: float) -> Array:
        """A swarm of them, in the stretch's coordinates."""
        box, stream, count = search.box, search.stream, search.n_points

        def hops(uniform: Array) -> Array:
            shakes = 2 * box.relative(uniform - box.lower) - 1
            shaken = stretch.inward(box, search.best_x) + self.jitter * box.width * shakes
            source = (
                common.columns(box.dimension)[:, None]
                + 1
                + stream.integers("source", (count,), max(box.dimension - 1, 1))
            )
            copy, reach = stream.uniform_pair("copy", (count,), box.dtype)
            copied = take(search.best_x[:, 0], source % box.dimension) * (
                1 + _COPY_JITTER * reach**2 * shakes
            )
            copies = (copy < copy_odds) & ~box.outside(copied)
            drawn = jnp.where(copies, stretch.inward(box, box.confine(copied)), uniform)
            points = jnp.where(self.drawn_anew, drawn, box.confine(shaken))
            if box.integral is None:
                return points
            # An integer that is drawn anew takes another value, and mostly the next one.
            rises = (search.best_x <= box.least) | ((search.best_x < box.most) & (shakes > 0))
            near = (box.snap(points) == search.best_x) | (reach < _NEXT_ODDS) & (
                True if box.unordered is None else ~box.unordered
            )
            redrawn = box.integral & self.drawn_anew
            least_shake = jnp.minimum(1 - reach, jnp.where(redrawn, abs(shakes), 0).max(0))
            changed = redrawn & near & (abs(shakes) >= least_shake)
            points = jnp.where(box.integral & near, search.best_x, points)
            return jnp.where(changed, search.best_x + jnp.where(rises, 1, -1), points)

        uniform = search.sample("candidates", count)
        # Limits that straddle 0 are often generous, so some starts keep nearer to it.
        nearer = jnp.where((box.lower < 0) & (box.upper > 0), self.nearness * uniform, uniform)
        return lax.cond(self.is_independent, lambda _: nearer, hops, uniform)


def known_end(
    search: Search, stretch: Stretch, x: Array, score: Score, slope: Array, step: Array
) -> tuple[Array, Array, Score]:
    """Whether a descent at `x` is heading into a known minimum; and that minimum, or else `x`."""
    box, minima = search.box, search.minima
    if minima is None:
        return jnp.bool_(False), x, score
    offsets = box.relative(box.difference(minima.x, x)) / stretch.slope(box, x)
    slot = minima.ahead(offsets, score.value, slope, step)
    return slot >= 0, *select(slot >= 0, minima.at(slot), (x, score))
