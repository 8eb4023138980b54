"""A small dense quadratic program, by the dual active-set method of Goldfarb and Idnani (1983).

    minimise g . s + s . H^-1 s / 2   such that   low <= s <= high  and  lower <= A s <= upper

With the bounds as further rows of A, all the work is on the table A H A^T, whose active rows are
swept (Goodnight, 1979): adding or dropping one is an update of rank 1. A ridge on its diagonal
makes rows elastic, so that redundant ones do no harm and conflicting ones are met by least squares.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxswarm.core.score import select, take
from jaxswarm.moves.common import columns
from jaxswarm.moves.linalg import diagonal, product, with_diagonal

# Powers of the rounding unit. Bounds give way less than the other rows.
_RIDGE, _BOUND_RIDGE = 0.62, 0.8
_DEPENDENT = 100  # In ridges: a row with a smaller pivot depends on the active ones.
_PIVOTS_A_ROW, _REFINEMENTS = 4, 2
_WHOLE = 1e-3  # In units, how near to whole a step counts as whole.


class Program(NamedTuple):
    """The limits are those of the variables, and then of the rows."""

    inverse_hessian: Array
    slope: Array
    rows: Array  # (rows, dimension)
    lower: Array
    upper: Array


class Lattice(NamedTuple):
    """Steps that must be whole numbers of `unit`, where that is above 0.

    They are made so by diving: the fractional variable that is first by `order` is rounded up if
    its fraction passes its `threshold`, and the method goes on from there.
    """

    unit: Array
    order: Array
    threshold: Array


class _Table(NamedTuple):
    """Rows are scaled so that the unswept table has a unit diagonal."""

    entries: Array
    activity: Array
    multipliers: Array
    side: Array  # 1 at the upper limit, -1 at the lower, and 0 if not active.
    lower: Array
    upper: Array
    entering: Array  # The row that is being made active, or -1.
    pivots: Array
    done: Array


def solve(program: Program, lattice: Lattice | None = None) -> tuple[Array, Array]:
    """The step, and a multiplier for each limit: above 0 on an upper one."""
    inverse, slope, rows, lower, upper = program
    n, eps = len(slope), float(jnp.finfo(slope.dtype).eps)
    images = jnp.concatenate([inverse, product(rows, inverse)])
    entries = jnp.concatenate([images, product(images, rows.T)], 1)
    lengths = jnp.sqrt(diagonal(entries))
    scale = jnp.where(lengths > 0, 1 / lengths, 0)
    ridge = np.where(np.arange(len(lower)) < n, eps**_BOUND_RIDGE, eps**_RIDGE).astype(slope.dtype)
    lower, upper = jnp.where(scale > 0, scale * lower, -1), jnp.where(scale > 0, scale * upper, 1)

    def activity_of(step: Array) -> Array:
        return scale * jnp.concatenate([step, (rows * step).sum(1)])

    def shift_by(multipliers: Array) -> Array:
        return -(images * (scale * multipliers)[:, None]).sum(0)

    def pivot(table: _Table) -> _Table:
        entering = _entering(table, ridge, size)
        if lattice is None:
            return _pivoted(table._replace(done=entering < 0), entering, ridge)
        table, branched = lax.cond(
            entering < 0,
            lambda: _branched(table, lattice, rows, scale),
            lambda: (table, entering),
        )
        return _pivoted(table._replace(done=branched < 0), branched, ridge)

    step, zeros = -(inverse * slope).sum(1), jnp.zeros_like(lower)
    entries = with_diagonal(scale[:, None] * entries * scale, ridge)
    table = _Table(
        entries,
        activity_of(step),
        zeros,
        zeros,
        lower,
        upper,
        jnp.int32(-1),
        jnp.int32(0),
        jnp.bool_(False),
    )
    size = abs(table.activity).max()  # Rounding and the ridge's bias are shares of this.
    most = _PIVOTS_A_ROW * (len(lower) + (0 if lattice is None else 2 * n))
    table = lax.while_loop(lambda table: ~table.done & (table.pivots < most), pivot, table)

    multipliers, active = table.multipliers, table.side != 0
    step += shift_by(multipliers)
    for _ in range(_REFINEMENTS):  # These take out the ridge's bias as well as rounding.
        miss = activity_of(step) - jnp.where(table.side > 0, table.upper, table.lower)
        change = jnp.where(active, -(table.entries * jnp.where(active, miss, 0)).sum(1), 0)
        multipliers, step = multipliers + change, step + shift_by(change)
    return step, scale * multipliers


def _entering(table: _Table, ridge: Any, size: Array) -> Array:
    """The row under way, or else the most violated one, or -1."""
    excess = jnp.maximum(table.activity - table.upper, table.lower - table.activity)
    dependent = diagonal(table.entries) < _DEPENDENT * ridge.max()
    noise = jnp.where(dependent, _DEPENDENT * ridge.max(), jnp.finfo(size.dtype).eps) * size
    excess = jnp.where((table.side == 0) & (excess > noise), excess, 0)
    worst = jnp.where(excess.max() > 0, lax.argmax(excess, 0, jnp.int32), -1)
    return jnp.where(table.entering >= 0, table.entering, worst)


def _pivoted(table: _Table, entering: Array, ridge: Any) -> _Table:
    """Raises a row's multiplier until the row holds, or another's falls to 0 and it is dropped."""
    index, row = columns(len(table.side)), jnp.maximum(entering, 0)
    own = index == entering
    above, below = take(table.activity - table.upper, row), take(table.lower - table.activity, row)
    sign = jnp.where(above > below, 1, -1).astype(above.dtype)
    column, least = table.entries[row], take(jnp.asarray(ridge), row)
    full = jnp.maximum(jnp.maximum(above, below), 0) / jnp.maximum(take(column, row), least)
    falls = (table.side * sign * column > 0) & (table.lower < table.upper)
    reaches = jnp.where(falls, abs(table.multipliers / column), jnp.inf)
    drops = reaches.min() < full
    length = jnp.where(entering < 0, 0, sign * jnp.minimum(full, reaches.min()))
    active, swept = table.side != 0, jnp.where(drops, lax.argmin(reaches, 0, jnp.int32), row)
    turned = (index == swept) & (entering >= 0)

    line = table.entries[swept]
    pivot = jnp.where(drops, take(line, swept), jnp.maximum(take(line, swept), least))
    ratios = lax.optimization_barrier(jnp.where(entering < 0, 0, line / pivot))
    edge = jnp.where(turned, -1 / pivot, jnp.where(drops, -ratios, ratios))
    entries = table.entries - line[:, None] * ratios
    entries = jnp.where(turned[:, None], edge, jnp.where(turned, edge[:, None], entries))
    multipliers = table.multipliers + length * jnp.where(own, 1, jnp.where(active, -column, 0))
    return table._replace(
        entries=entries,
        activity=table.activity - length * jnp.where(active, 0, column),
        multipliers=jnp.where(turned & drops, 0, multipliers),
        side=jnp.where(turned, jnp.where(drops, 0, sign), table.side),
        entering=jnp.where(drops, entering, -1),
        pivots=table.pivots + 1,
    )


def _branched(table: _Table, lattice: Lattice, rows: Array, scale: Array) -> tuple[_Table, Array]:
    """The table with a new limit on a fractional variable, and that variable or -1."""
    n, unit = len(lattice.unit), lattice.unit
    spacing = jnp.where(unit > 0, unit * scale[:n], 1)
    units = table.activity[:n] / spacing
    fractional = (unit > 0) & (table.side[:n] == 0) & (abs(units - jnp.round(units)) > _WHOLE)
    variable = lax.argmax(jnp.where(fractional, lattice.order, -1), 0, jnp.int32)
    chosen = (columns(n) == variable) & fractional
    low, high = table.lower[:n], table.upper[:n]
    up = jnp.where(chosen, jnp.ceil(units) * spacing, low)
    down = jnp.where(chosen, jnp.floor(units) * spacing, high)

    def shortfall(low: Array, high: Array) -> Array:
        """By how much the rows must fail within these bounds, each taken alone."""
        slopes = scale[n:, None] * rows * jnp.where(scale[:n] > 0, 1 / scale[:n], 0)
        least, most = (
            pick(slopes * low, slopes * high).sum(1) for pick in (jnp.minimum, jnp.maximum)
        )
        return jnp.maximum(jnp.maximum(least - table.upper[n:], table.lower[n:] - most), 0).sum()

    lean = shortfall(low, down) - shortfall(up, high)
    drawn = take(units - jnp.floor(units) > lattice.threshold, variable)
    rises = jnp.where(abs(lean) > _WHOLE**2 * take(spacing, variable), lean > 0, drawn)
    low, high = select(rises, (up, high), (low, down))
    return table._replace(
        lower=jnp.concatenate([low, table.lower[n:]]),
        upper=jnp.concatenate([high, table.upper[n:]]),
    ), jnp.where(fractional.any(), variable, -1)
