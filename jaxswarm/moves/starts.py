"""Where a local method's attempt begins, and whether it is bound for a known minimum."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxswarm.core.box import Box
from jaxswarm.core.policy import Search
from jaxswarm.core.score import Score, select
from jaxswarm.moves import common
from jaxswarm.moves.decades import Stretch

_FIRST_INDEPENDENT = 3  # Attempts before any hop, since only these can agree.
_REDRAWN = (0.1, 0.6)  # The share of the variables that a hop draws anew.
_JITTERS = (0.003, 0.2)  # How far it moves the others, in widths of the box.


class Start(struct.PyTreeNode):
    """Candidates are the best point, with some variables drawn anew and the others shaken."""

    drawn_anew: Array
    jitter: Array
    is_independent: Array

    @classmethod
    def blank(cls, box: Box) -> Start:
        return cls(jnp.zeros(box.least.shape, bool), jnp.zeros((), box.dtype), jnp.bool_(False))

    @classmethod
    def drawn(cls, search: Search, at_best: Array, hop_odds: Any, restarts: Array) -> Start:
        stream = search.stream
        hops = (stream.uniform("hops", ()) < hop_odds) & (restarts >= _FIRST_INDEPENDENT)
        draws = stream.uniform("redrawn", search.best_x.shape)
        share = jnp.maximum(common.log_uniform(search, "share", *_REDRAWN), draws.min())
        # The best of the opening's uniform points is as independent as any later draw.
        opens = (restarts == 0) & (search.n_starts == 0)
        return cls(
            drawn_anew=~at_best & (~hops | (draws <= share)),
            jitter=common.log_uniform(search, "jitter", *_JITTERS),
            is_independent=jnp.where(at_best, opens, ~hops),
        )

    def candidates(self, search: Search, stretch: Stretch) -> Array:
        """A swarm of them, in the stretch's coordinates."""
        box, uniform = search.box, search.sample("candidates", search.n_points)
        shaken = stretch.inward(box, search.best_x) + 2 * self.jitter * (
            uniform - box.lower - box.width / 2
        )
        return jnp.where(self.drawn_anew, uniform, box.confine(shaken))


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
