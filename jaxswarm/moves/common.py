"""What the moves share."""

from __future__ import annotations

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxswarm.core.policy import Feedback, Search
from jaxswarm.core.score import Tree

# An attempt is given up once the best value leads it by this many times its recent gain.
HOPELESS_LEAD = 30


def when(condition: Array | bool, change: Callable[[Tree], Tree], state: Tree) -> Tree:
    """`change(state)` if the condition holds, and else `state`."""
    return lax.cond(condition, change, lambda state: state, state)


def value_range(values: Array) -> Array:
    """The largest finite value less the smallest; 0 if none is finite."""
    highest = jnp.where(values < jnp.inf, values, -jnp.inf).max()
    return jnp.where(highest > -jnp.inf, highest - values.min(), 0)


def rounding(value: Array) -> Array:
    """The differences that rounding alone makes to a value of this size."""
    return 4 * jnp.finfo(value.dtype).eps * jnp.where(value < jnp.inf, abs(value), 0)


def is_spent(gain: Array, value: Array, search: Search) -> Array:
    """Whether an attempt at `value` that gains this little has converged, or cannot catch up."""
    return (gain <= rounding(value)) | (HOPELESS_LEAD * gain < value - search.bar)


def found_best(feedback: Feedback, search: Search) -> Array:
    """Whether the best point so far is among these."""
    return (feedback.score.standing == search.best.standing).any()


def log_uniform(search: Search, name: str, low: float, high: float) -> Array:
    return low * (high / low) ** search.stream.uniform(name, (), search.box.dtype)


def columns(count: int) -> Array:
    return lax.iota(jnp.int32, count)


def block_of(whole: Array, index: Array, count: int) -> Array:
    """Block `index` of `count` equal blocks along the last axis."""
    return lax.select_n(index, *jnp.split(whole, count, -1))


def with_block(whole: Array, part: Array, index: Array) -> Array:
    """`whole` with `part` as its block `index` along the last axis.

    A mask does what `dynamic_update_slice` would, which under `vmap` is a scatter that Apple's
    backend rejects.
    """
    blocks = whole.reshape(*part.shape[:-1], -1, part.shape[-1])
    chosen = columns(blocks.shape[-2])[:, None] == index
    return jnp.where(chosen, part[..., None, :], blocks).reshape(whole.shape)
