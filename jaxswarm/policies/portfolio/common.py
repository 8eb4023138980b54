"""What the moves share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxswarm.core.policy import Search
from jaxswarm.core.score import Tree

_SMALL_PRODUCT = 2048


def when(condition: Array, change: Callable[[Tree], Tree], state: Tree) -> Tree:
    """`change(state)` if the condition holds, and else `state`."""
    return lax.cond(condition, change, lambda state: state, state)


def briefly_when(condition: Array, change: Callable[[Tree], Tree], state: Tree) -> Tree:
    """`when` for little work, as a loop that runs once: on a CPU, XLA makes that one kernel."""
    once = lambda carry: (jnp.bool_(False), change(carry[1]))  # noqa: E731
    return lax.while_loop(lambda carry: carry[0], once, (condition, state))[1]


def product(left: Array, right: Array) -> Array:
    """A matrix product at full precision, which NVIDIA GPUs do not give unasked."""
    if left.size * right.shape[1] <= _SMALL_PRODUCT:
        return (left[:, :, None] * right).sum(1)  # Cheaper than a call to a matrix kernel.
    return jnp.matmul(left, right, precision="highest")


def vitals(
    *,
    size: Any,
    spread: Any,
    best: Any,
    age: Any,
    restarts: Any,
    own: tuple[Any, Any, Any],
    previous: Any = (jnp.inf, 0),
) -> Array:
    """A move's report to the controller.

    Args:
        size: How far its points lie apart, in widths of the box.
        spread: How far their values lie apart.
        best: The best value of its current attempt.
        age: Evaluations spent on that attempt.
        restarts: Attempts so far.
        own: Three figures near 1 that are particular to the move.
        previous: The `best` and `age` at which the attempt before ended.
    """
    figures = size, spread, best, age, restarts, *own, *previous
    return jnp.stack([jnp.asarray(figure, best.dtype) for figure in figures])


def value_range(values: Array) -> Array:
    """The largest finite value less the smallest; 0 if none is finite."""
    finite = values < jnp.inf
    highest = jnp.where(finite, values, -jnp.inf).max()
    return jnp.where(finite.any(), highest - values.min(), 0)


def rounding(value: Array) -> Array:
    """The differences that rounding alone makes to a value of this size."""
    return 4 * jnp.finfo(value.dtype).eps * jnp.where(value < jnp.inf, abs(value), 0)


def log_uniform(search: Search, name: str, low: float, high: float) -> Array:
    return low * (high / low) ** search.stream.uniform(name, (), search.box.dtype)


def columns(count: int) -> Array:
    return lax.iota(jnp.int32, count)
