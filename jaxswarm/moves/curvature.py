"""Estimates of an inverse Hessian by BFGS: whole, or from the last few steps in high dimensions."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from flax import struct
from jax import Array, lax

MOST_DENSE = 200
_REMEMBERED = 10


class Dense(struct.PyTreeNode):
    inverse: Array

    def times(self, vector: Array) -> Array:
        return (self.inverse * vector[:, None]).sum(0)

    def updated(self, step: Array, change: Array, first: Array, rescales: Any = True) -> Dense:
        """H <- (I - s y^T / s.y) H (I - y s^T / s.y) + s s^T / s.y (Nocedal and Wright, 2006).

        s is the `step` and y the `change` that it made to the gradient, with s.y > 0.
        """
        bend = (step * change).sum()
        inverse = jnp.where(first, jnp.eye(len(step), dtype=step.dtype), self.inverse)
        image = (inverse * change[:, None]).sum(0)
        # BFGS soon corrects an estimate that is too large, but one too small only slowly, so
        # that one is scaled up (Al-Baali, 1998).
        ratio = (image * change).sum() / bend
        scale = jnp.where(first | (rescales & (ratio < 1)), 1 / ratio, 1)
        pull = ((1 + scale * ratio) / 2 * step - scale * image) / bend
        return Dense(scale * inverse + pull[:, None] * step + step[:, None] * pull)


class Limited(struct.PyTreeNode):
    """Nocedal's (1980) two-loop recursion. The newest pair is first; unused ones are zero."""

    steps: Array
    changes: Array

    def times(self, vector: Array) -> Array:
        bends = (self.steps * self.changes).sum(1)
        weights = jnp.where(bends > 0, 1 / bends, 0)

        def back(vector: Array, pair: tuple[Array, ...]) -> tuple[Array, Array]:
            step, change, weight = pair
            amount = weight * (step * vector).sum()
            return vector - amount * change, amount

        def forth(vector: Array, pair: tuple[Array, ...]) -> tuple[Array, None]:
            step, change, weight, amount = pair
            return vector + (amount - weight * (change * vector).sum()) * step, None

        pairs = self.steps, self.changes, weights
        vector, amounts = lax.scan(back, vector, pairs)
        vector *= bends[0] / (self.changes[0] ** 2).sum()
        return lax.scan(forth, vector, (*pairs, amounts), reverse=True)[0]

    def updated(self, step: Array, change: Array, first: Array) -> Limited:
        def pushed(new: Array, old: Array) -> Array:
            return jnp.concatenate([new[None], jnp.where(first, 0, old[:-1])])

        return Limited(pushed(step, self.steps), pushed(change, self.changes))


def blank(dimension: int, dtype: jnp.dtype) -> Dense | Limited:
    """An estimate that means nothing until it is `updated` with `first`."""
    if dimension <= MOST_DENSE:
        return Dense(jnp.zeros((dimension, dimension), dtype))
    return Limited(*jnp.zeros((2, _REMEMBERED, dimension), dtype))
