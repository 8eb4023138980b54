"""How points are ranked: feasible before infeasible, then by value, non-finite last."""

from __future__ import annotations

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jax.typing import ArrayLike

Tree = TypeVar("Tree")
# Past this size a swarm is ranked a few particles at a time, so that memory stays linear in it.
_MOST_AT_ONCE, _FEW_AT_ONCE = 2048, 128


def select(condition: ArrayLike, chosen: Tree, other: Tree) -> Tree:
    """`jnp.where` over two pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, other)


class Score(struct.PyTreeNode):
    """Values and constraint violations of any shape. Never NaN: a failed point is infinite.

    `violation` is None without constraints, so those searches pay nothing for them. A point
    that `keep_feasible` barred has its violation, and an infinite value.
    """

    value: Array
    violation: Array | None = None

    def __getitem__(self, index: Any) -> Score:
        return jax.tree.map(lambda leaf: leaf[index], self)

    @property
    def standing(self) -> Array:
        """One number that tells a best score from the next, though not how they rank."""
        if self.violation is None:
            return self.value
        return jnp.where(self.violation > 0, self.violation, self.value)

    @property
    def feasible_value(self) -> Array:
        """The value, or infinity where a constraint is violated."""
        if self.violation is None:
            return self.value
        return jnp.where(self.violation == 0, self.value, jnp.inf)

    def take(self, index: Array) -> Score:
        """The scores at indices that are known to be in range, without the cost of a check."""
        return jax.tree.map(lambda leaf: take(leaf, index), self)

    def worst(self, shape: tuple[int, ...] = ()) -> Score:
        """Scores of this kind that every finite one beats."""
        return jax.tree.map(lambda leaf: jnp.full(shape, jnp.inf, leaf.dtype), self)

    def beats(self, other: Score) -> Array:
        """Where this score is strictly better than the other."""
        lower = self.value < other.value
        if self.violation is None or other.violation is None:
            return lower
        return (self.violation < other.violation) | ((self.violation == other.violation) & lower)

    def argbest(self) -> Array:
        """The index of the best of a vector of scores, the first among equals."""
        value: Array = self.value
        tied: Array | bool = True
        if self.violation is not None:
            tied = self.violation == self.violation.min()
            value = jnp.where(tied, value, jnp.inf)
        # Two plain reductions vectorise; `argmin` does not.
        index = lax.iota(jnp.int32, value.size)
        return jnp.where((value == value.min()) & tied, index, value.size - 1).min()

    def ranks(self) -> Array:
        """A permutation with 0 for the best of a vector of scores; ties go by position.

        Counting beats sorting at swarm sizes, and needs no multi-key sort, which Apple's GPU
        backend gets wrong.
        """
        index = lax.iota(jnp.int32, self.value.size)

        def count_ahead(own: Score, place: Array) -> Array:
            rows = self[:, None]
            ahead = jnp.where(index[:, None] < place, ~own.beats(rows), rows.beats(own))
            return ahead.sum(0, dtype=jnp.int32)

        if len(index) <= _MOST_AT_ONCE:
            return count_ahead(self[None, :], index)
        return lax.map(lambda one: count_ahead(*one)[0], (self, index), batch_size=_FEW_AT_ONCE)


def take(array: Array, index: Array) -> Array:
    """`array[..., index]` for indices that are known to be in range."""
    return array.at[..., index].get(mode="promise_in_bounds", wrap_negative_indices=False)
