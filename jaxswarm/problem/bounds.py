"""Reads the forms of `bounds`."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxswarm.problem.layout import Layout, as_numbers, is_number_list, is_traced, join, rows_first
from jaxswarm.problem.precision import round_inward
from jaxswarm.problem.tables import is_table
from jaxswarm.problem.variables import Choice, Codec, Int, Variable

MAX_DIMENSION = 10_000_000
_LIMIT_LABELS = r"(?i)(min|lo|lb).*|0?\.\d+|[\d.]+%", r"(?i)(max|hi|up|ub).*|[01]?\.\d+|[\d.]+%"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bounds:
    """Lower and upper limits, as arrays or as pytrees of one structure.

    The objective's argument and `Result.x` take that structure. A single number stands for
    every variable: `Bounds(0, {"rate": 1.0, "weights": np.ones(3)})`.
    """

    lower: Any
    upper: Any


class Limits(NamedTuple):
    """Flat limits, float64 unless traced, with a first axis of rows if each has its own."""

    layout: Layout
    lower: Any
    upper: Any
    logarithmic: Any = None  # A mask, or None.
    is_open: bool = False  # Whether a limit that is not traced is infinite.
    codec: Codec | None = None  # If there is an `Int` or a `Choice`.


def read_bounds(bounds: Any, axes: Any = None) -> Limits:
    """The limits in any of the forms of `bounds`. `axes` is `bounds_axes`."""
    variables = [leaf for leaf in jax.tree.leaves(bounds) if isinstance(leaf, Variable)]
    pairs = _with_lows(bounds, [variable.low for variable in variables]) if variables else bounds
    layout, lower, upper = _flat_limits(pairs, axes)
    written = lower, upper
    if is_traced(pairs):
        # Python numbers beside the traced ones must still be rounded inward.
        written = _flat_limits(_untraced(pairs, np.nan), axes)[1:]
        least, most = round_inward(*written, jax.dtypes.canonicalize_dtype(float))
        lower = jnp.where(np.isnan(least), lower, least)
        upper = jnp.where(np.isnan(most), upper, most)
    limits = Limits(layout, lower, upper, is_open=any(np.isinf(side).any() for side in written))
    if not variables:
        return limits

    def lows(numbers: Iterable[int]) -> np.ndarray:
        marks = [
            np.full(np.shape(v.low), float(n))[()] for v, n in zip(variables, numbers, strict=False)
        ]
        return np.atleast_2d(_flat_limits(_untraced(_with_lows(bounds, marks), 0), axes)[1])[0]

    # Each variable's number, as its low, shows which coordinates are its own.
    with np.errstate(invalid="ignore"):
        numbers = np.nan_to_num(lows(itertools.count(1)) - lows(itertools.repeat(0))).astype(int)
    owners = [variables[number - 1] if number else None for number in numbers]
    logarithmic = np.array([owner is not None and owner.log for owner in owners])
    codec = Codec(layout, owners, isinstance(bounds, list | tuple))
    return limits._replace(
        logarithmic=logarithmic if logarithmic.any() else None,
        codec=codec if codec.mask(Int, Choice).any() else None,
    )


def _with_lows(bounds: Any, lows: list[Any]) -> Any:
    """The bounds with a pair in place of each variable."""
    each = iter(lows)
    return jax.tree.map(lambda a: (next(each), a.high) if isinstance(a, Variable) else a, bounds)


def _untraced(bounds: Any, filler: float) -> Any:
    return jax.tree.map(lambda a: np.full(a.shape, filler) if is_traced(a) else a, bounds)


def _flat_limits(bounds: Any, axes: Any) -> tuple[Layout, Any, Any]:
    lower, upper = (
        jax.tree.map(lambda leaf: as_numbers(leaf, "bounds"), side, is_leaf=is_number_list)
        for side in _sides(bounds, by_row=axes is not None)
    )
    lower, upper = _spread(lower, upper), _spread(upper, lower)
    structure: Any = jax.tree.structure(lower)
    if structure != jax.tree.structure(upper):
        raise ValueError("bounds: lower and upper must have the same pytree structure")
    xp = jnp if is_traced((lower, upper)) else np
    try:
        leaves = zip(jax.tree.leaves(lower), jax.tree.leaves(upper), strict=True)
        sides: Any = list(
            zip(*(xp.broadcast_arrays(low, high) for low, high in leaves), strict=True)
        )
    except ValueError as error:
        raise ValueError(f"bounds: lower and upper must have the same shapes: {error}") from None
    sides, rank = sides or [(), ()], int(axes is not None)
    if axes is not None:
        sides = [rows_first(structure.unflatten(side), axes, "bounds") for side in sides]
    layout = Layout(structure, tuple(low.shape[rank:] for low in sides[0]))
    if not 1 <= layout.dimension <= MAX_DIMENSION:
        raise ValueError(
            f"bounds must give from 1 to {MAX_DIMENSION:,} variables, not {layout.dimension:,}"
        )
    lower, upper = (join([a.reshape(*a.shape[:rank], -1) for a in side]) for side in sides)
    return layout, lower, upper


def _spread(side: Any, other: Any) -> Any:
    return jax.tree.map(lambda _: side, other) if getattr(side, "shape", None) == () else side


def _sides(bounds: Any, by_row: bool = False) -> tuple[Any, Any]:
    if isinstance(bounds, Bounds):
        return _opened(bounds.lower, bounds.upper)
    if hasattr(bounds, "lb") and hasattr(bounds, "ub"):
        return bounds.lb, bounds.ub
    if isinstance(bounds, Mapping):
        named = {name: _named_sides(name, pair) for name, pair in bounds.items()}
        return {k: v[0] for k, v in named.items()}, {k: v[1] for k, v in named.items()}
    if by_row and _has_columns(bounds):
        limits = [as_numbers(limit, "bounds") for pair in bounds for limit in _opened(*pair)]
        table: Any = jnp.stack if is_traced(limits) else np.stack
        limits = table(rows_first(limits, 0, "bounds"), -1)
        return limits[:, ::2], limits[:, 1::2]
    if (
        isinstance(bounds, tuple)
        and len(bounds) == 2
        and all(isinstance(side, list) or getattr(side, "ndim", 0) for side in bounds)
    ):
        raise ValueError(
            "bounds is a tuple of two lists or arrays, which may mean (lower, upper): write "
            "jaxswarm.Bounds(lower, upper), or a list of (low, high) pairs"
        )
    pairs = as_numbers(_with_infinities(bounds), "bounds")
    if is_table(bounds) and pairs.ndim == 2 and _limits_are_rows(bounds):
        pairs = pairs.T
    if by_row and pairs.shape[2:] != (2,):
        raise ValueError(
            "with bounds_axes, bounds must have shape (rows, variables, 2), or be pairs whose "
            f"limits are arrays with an entry for each row; got shape {pairs.shape}"
        )
    if not by_row and pairs.shape[1:] != (2,):
        raise ValueError(
            "bounds must be a (low, high) pair for each variable, or jaxswarm.Bounds(lower, "
            f"upper); got shape {pairs.shape}"
        )
    return pairs[..., 0], pairs[..., 1]


def _opened(low: Any, high: Any) -> tuple[Any, Any]:
    return -np.inf if low is None else low, np.inf if high is None else high


def _with_infinities(pairs: Any) -> Any:
    if not isinstance(pairs, list | tuple):
        return pairs
    if len(pairs) == 2 and any(limit is None for limit in pairs):
        return _opened(*pairs)
    return [_with_infinities(pair) for pair in pairs]


def _has_columns(bounds: Any) -> bool:
    """Whether it is a `(low, high)` tuple for each variable, with arrays among the limits."""
    return (
        isinstance(bounds, list | tuple)
        and all(isinstance(pair, tuple) and len(pair) == 2 for pair in bounds)
        and any(getattr(limit, "ndim", 0) for pair in bounds for limit in pair)
    )


def _limits_are_rows(frame: Any) -> bool:
    """As in `frame.agg(["min", "max"])`, which its shape cannot show for two variables."""
    rows, columns = (
        len(labels) == 2 and all(map(re.fullmatch, _LIMIT_LABELS, map(str, labels)))
        for labels in frame.axes
    )
    if frame.shape == (2, 2) and rows == columns and frame.columns.dtype.kind not in "iu":
        raise ValueError(
            "bounds is a 2 x 2 DataFrame, whose rows may be the variables or the limits; label "
            'the limits "min" and "max", or write jaxswarm.Bounds(lower, upper)'
        )
    return not columns and (rows or frame.shape[0] == 2 != frame.shape[1])


def _named_sides(name: Any, pair: Any) -> tuple[Any, Any]:
    if isinstance(pair, Mapping | Bounds):
        return _sides(pair)
    is_pair = isinstance(pair, list | tuple) and len(pair) == 2
    if not is_pair or any(isinstance(limit, str) for limit in pair):
        raise ValueError(
            f"bounds[{name!r}] must be a (low, high) pair, not {pair!r}; for a list of options, "
            "use jaxswarm.Choice"
        )
    return _opened(*pair)
