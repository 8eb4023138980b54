"""The end of a noisy search: fresh evaluations of its best estimate, for an honest value."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxswarm.core.score import Score
from jaxswarm.problem.layout import is_traced

_SHARE, _FEWEST, _MOST = 16, 5, 400
_RETRY_AFTER = 4  # Times their number, after they have shown that a target was luck.


def confirming_evals(max_evals: Any) -> Any:
    """A 16th of the budget, from 5 to 400, and never over half."""
    xp = jnp if is_traced(max_evals) else np
    return xp.minimum(xp.clip(max_evals // _SHARE, _FEWEST, _MOST), max_evals // 2).astype(np.int32)


class Confirmation(struct.PyTreeNode):
    x: Array
    tried: Array
    count: Array  # Of those that did not fail.
    mean: Score
    squares: Array  # Of the values' differences from their mean.
    retry_at: Array

    @classmethod
    def blank(cls, x: Array, score: Score) -> Confirmation:
        zero, nought = jnp.int32(0), jnp.zeros_like(score.value)
        return cls(
            x, zero, zero, Score(nought, None if score.violation is None else nought), nought, zero
        )

    def added(self, x: Array, score: Score, live: Array, nfev: Array) -> Confirmation:
        """With more evaluations, by Chan, Golub and LeVeque's (1979) update."""
        good = live & (score.value < jnp.inf)
        tried = self.tried + live.sum(dtype=jnp.int32)
        count = self.count + good.sum(dtype=jnp.int32)

        def mean_with(mean: Array, values: Array) -> Array:
            return mean + jnp.where(good, values - mean, 0).sum() / jnp.maximum(count, 1).astype(
                mean.dtype
            )

        mean = jax.tree.map(mean_with, self.mean, score)
        squares = (
            self.count * (self.mean.value - mean.value) ** 2
            + jnp.where(good, (score.value - mean.value) ** 2, 0).sum()
        )
        return Confirmation(
            x, tried, count, mean, self.squares + squares, nfev + _RETRY_AFTER * tried
        )

    @property
    def stderr(self) -> Array:
        """Of the mean, widened toward Student's t so that two of them cover 95% however few."""
        freedom = (self.count - 1).astype(self.squares.dtype)
        widening = 1 + 1.25 / freedom + 2 / freedom**2 + 2 / freedom**6
        return jnp.where(
            freedom > 0, widening * jnp.sqrt(self.squares / freedom / (freedom + 1)), jnp.inf
        )
