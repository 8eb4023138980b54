"""Moves points onto linear equalities, within the box."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxswarm.core.box import Box
from jaxswarm.core.score import select
from jaxswarm.moves.linalg import product, sweep, with_diagonal
from jaxswarm.problem.constraints import Constraint

_MOST_STEPS, _FACTOR = 50, 10
_MOST_PLANES = 256


class Planes(NamedTuple):
    """matrix @ x == levels, in rows that are independent and each have a real variable."""

    matrix: Any
    levels: Any


def planes_of(constraints: Sequence[Constraint], box: Box) -> Planes | None:
    rows = [
        np.column_stack([each.matrix, each.limits(len(each.matrix))[0]])[
            np.equal(*each.limits(len(each.matrix)))
        ]
        for each in constraints
        if each.matrix is not None and each.has_equality
    ]
    if not rows:
        return None
    import scipy.linalg

    table = np.concatenate(rows)
    real = table[:, :-1] * (True if box.integral is None else ~np.asarray(box.integral).T)
    for axis in (0, 1):  # So that no unit decides the rank.
        real /= np.where(real.any(axis, keepdims=True), abs(real).max(axis, keepdims=True), 1)
    triangle, order = scipy.linalg.qr(real.T, mode="r", pivoting=True)
    table = table[np.sort(order[: (abs(np.diag(triangle)) > 1e-10).sum()])].astype(box.dtype)
    return Planes(table[:, :-1], table[:, -1]) if 0 < len(table) <= _MOST_PLANES else None


def projected(planes: Planes, box: Box, points: Array) -> Array:
    """The nearest point to each, in widths of the box, that lies in it and on the planes.

    That is x(v) = clip(x - W A^T v), for the multipliers v that maximise a concave dual. Damped
    Newton steps find them, with A W A^T over the variables that no wall holds.
    """
    return jax.vmap(lambda point: _projected(planes, box, point), 1, 1)(box.snap(points))


def _projected(planes: Planes, box: Box, start: Array) -> Array:
    least, most, eps = box.least[:, 0], box.most[:, 0], float(jnp.finfo(box.dtype).eps)
    unit = jnp.where(most - least < jnp.inf, most - least, abs(start) + 1)
    unit = unit if box.integral is None else jnp.where(box.integral[:, 0], 0, unit)
    lengths = abs(planes.matrix * unit).sum(1)
    scale = jnp.where(lengths > 0, 1 / lengths, 0)
    rows = scale[:, None] * planes.matrix * unit
    whole = product(rows, rows.T)

    def at(free: Array, multipliers: Array) -> tuple[Array, ...]:
        """For a point before clipping: the misses, whether they are rounding, and the dual."""
        x = jnp.clip(free, least, most)
        misses = scale * ((planes.matrix * x).sum(1) - planes.levels)
        size = scale * (abs(planes.matrix * x).sum(1) + abs(planes.levels))
        apart = jnp.where(unit > 0, (x - start) / unit, 0)
        dual = (apart**2).sum() / 2 + (multipliers * misses).sum()
        return free, multipliers, misses, (abs(misses) <= 4 * eps * size).all(), dual

    def step(carry: Any) -> Any:
        old, damping, count = carry
        free, multipliers, misses, _, dual = old
        inside = jnp.where((free >= least) & (free <= most), rows, 0)
        matrix = with_diagonal(
            product(inside, inside.T) + damping * whole, jnp.full_like(misses, eps**2)
        )
        change = sweep(matrix, misses[:, None])[0]
        new = at(free - unit * (rows * change).sum(0), multipliers + change[:, 0])
        rose = (new[4] > dual) | (abs(new[2]).max() < abs(misses).max() / 2) & (
            new[4] >= dual * (1 - eps**0.5)
        )
        damping = jnp.where(
            rose, jnp.maximum(damping / _FACTOR**2, eps), jnp.clip(damping * _FACTOR, 0.01, 1)
        )
        return (
            select(rose, new, old),
            damping,
            count + jnp.where(rose | (carry[1] < 1), 1, _MOST_STEPS),
        )

    first = at(start, jnp.zeros_like(scale)), jnp.full((), eps, box.dtype), jnp.int32(0)
    last = lax.while_loop(lambda carry: ~carry[0][3] & (carry[2] < _MOST_STEPS), step, first)
    return jnp.clip(last[0][0], least, most)
