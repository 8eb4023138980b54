"""What a quasi-Newton descent remembers. Slopes and directions are in widths of the box."""

from __future__ import annotations

import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxswarm.core.policy import Search
from jaxswarm.core.score import Score
from jaxswarm.moves import curvature
from jaxswarm.moves.decades import Stretch

# How slopes are found, in the order that they are tried: also the differences for each variable.
EXACT, FORWARD, CENTRAL = 0, 1, 2


class Line(struct.PyTreeNode):
    """The search along `x + length * direction`."""

    direction: Array
    length: Array
    last_step: Array
    failures: Array


class Kink(struct.PyTreeNode):
    """The uphill steps that a descent took since it last made headway."""

    crossings: Array
    rise: Array  # Of the last one.
    x: Array  # The lowest point that any of them left.
    score: Score


class Descent(struct.PyTreeNode):
    x: Array
    score: Score
    slope: Array
    unit: Array  # Slopes are divided by the first one's size, so that squares cannot overflow.
    line: Line
    kink: Kink
    inverse_hessian: curvature.Dense | curvature.Limited
    informed: Array  # Whether that has seen a step, or came from a cloud.
    stiffness: Array  # About the Hessian's largest eigenvalue; 0 until a step has shown it.
    method: Array
    sensed: Array  # Differences taken at x; -1 while searching along the line.
    rises: Array  # Their changes in value: forward in row 0, backward in row 1.
    idle: Array  # Steps in a row whose gain was too small to matter.
    gain: Array  # Of the last step, or the rise of a crossing.
    age: Array
    restarts: Array
    previous: tuple[Array, Array]
    finished: Array
    descended_to: Array  # The last best value that a descent found or started from.
    stretch: Stretch  # Of the box, in which all the above lies.
    started_at: Array  # The first value of an independent attempt; -inf until that is in.

    @classmethod
    def waiting(cls, search: Search) -> Descent:
        box, zero, unscored = search.box, jnp.int32(0), search.best.worst()
        flat, nought = jnp.zeros(box.dimension, box.dtype), jnp.zeros((), box.dtype)
        return cls(
            x=flat[:, None],
            score=unscored,
            slope=flat,
            unit=nought,
            line=Line(flat, nought + 1, flat, zero),
            kink=Kink(zero, nought, flat[:, None], unscored),
            inverse_hessian=curvature.blank(box.dimension, box.dtype),
            informed=jnp.bool_(False),
            stiffness=nought,
            method=zero + (EXACT if search.has_gradient else FORWARD),
            sensed=zero - 1,
            rises=jnp.zeros((2, box.dimension), box.dtype),
            idle=zero,
            gain=nought,
            age=zero,
            restarts=zero,
            previous=(unscored.value, zero),
            finished=jnp.bool_(True),
            descended_to=unscored.value,
            stretch=Stretch.none(box),
            started_at=unscored.value,
        )
