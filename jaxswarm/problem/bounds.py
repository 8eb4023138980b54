"""Reads the forms of `bounds` and checks that the working precision can hold them."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxswarm.core.box import Box
from jaxswarm.problem.layout import Layout, as_numbers, is_number_list, is_traced, join
from jaxswarm.problem.precision import FLOAT64_REMEDY
from jaxswarm.problem.tables import is_table

MAX_DIMENSION = 10_000_000
_FEWEST_FLOATS = 256
# A step may overshoot by several widths before it is confined.
_HEADROOM = 8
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


def read_bounds(bounds: Any) -> tuple[Layout, Any, Any]:
    """The layout of a point, and its flat lower and upper limits: float64 unless traced."""
    layout, lower, upper = _flat_limits(bounds)
    if not is_traced(bounds):
        return layout, lower, upper
    # Python numbers beside the traced ones must still be rounded inward.
    _, *written = _flat_limits(
        jax.tree.map(lambda leaf: np.full(leaf.shape, np.nan) if is_traced(leaf) else leaf, bounds)
    )
    least, most = round_inward(written[0], written[1], jax.dtypes.canonicalize_dtype(float))
    return layout, jnp.where(np.isnan(least), lower, least), jnp.where(np.isnan(most), upper, most)


def _flat_limits(bounds: Any) -> tuple[Layout, Any, Any]:
    lower, upper = (
        jax.tree.map(lambda leaf: as_numbers(leaf, "bounds"), side, is_leaf=is_number_list)
        for side in _sides(bounds)
    )
    lower, upper = _spread(lower, upper), _spread(upper, lower)
    structure: Any = jax.tree.structure(lower)
    if structure != jax.tree.structure(upper):
        raise ValueError("bounds: lower and upper must have the same pytree structure")
    xp = jnp if is_traced((lower, upper)) else np
    try:
        leaves = zip(jax.tree.leaves(lower), jax.tree.leaves(upper), strict=True)
        pairs = [xp.broadcast_arrays(low, high) for low, high in leaves]
    except ValueError as error:
        raise ValueError(f"bounds: lower and upper must have the same shapes: {error}") from None
    layout = Layout(structure, tuple(low.shape for low, _ in pairs))
    if not 1 <= layout.dimension <= MAX_DIMENSION:
        raise ValueError(
            f"bounds must give from 1 to {MAX_DIMENSION:,} variables, not {layout.dimension:,}"
        )
    lower, upper = (join([pair[side].ravel() for pair in pairs]) for side in (0, 1))
    return layout, lower, upper


def _spread(side: Any, other: Any) -> Any:
    return jax.tree.map(lambda _: side, other) if getattr(side, "shape", None) == () else side


def _sides(bounds: Any) -> tuple[Any, Any]:
    if isinstance(bounds, Bounds):
        return bounds.lower, bounds.upper
    if hasattr(bounds, "lb") and hasattr(bounds, "ub"):
        return bounds.lb, bounds.ub
    if isinstance(bounds, Mapping):
        named = {name: _named_sides(name, pair) for name, pair in bounds.items()}
        return {k: v[0] for k, v in named.items()}, {k: v[1] for k, v in named.items()}
    if (
        isinstance(bounds, tuple)
        and len(bounds) == 2
        and all(isinstance(side, list) or getattr(side, "ndim", 0) for side in bounds)
    ):
        raise ValueError(
            "bounds is a tuple of two lists or arrays, which may mean (lower, upper): write "
            "jaxswarm.Bounds(lower, upper), or a list of (low, high) pairs"
        )
    pairs = as_numbers(bounds, "bounds")
    if is_table(bounds) and pairs.ndim == 2 and _limits_are_rows(bounds):
        pairs = pairs.T
    if pairs.ndim != 2 or pairs.shape[1] != 2:
        raise ValueError(
            "bounds must be a (low, high) pair for each variable, or jaxswarm.Bounds(lower, "
            f"upper); got shape {pairs.shape}"
        )
    return pairs[:, 0], pairs[:, 1]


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
    if not isinstance(pair, list | tuple) or len(pair) != 2:
        raise ValueError(f"bounds[{name!r}] must be a (low, high) pair, not {pair!r}")
    return pair[0], pair[1]


def make_box(
    layout: Layout, lower: Any, upper: Any, integrality: Any, periodic: Any, dtype: np.dtype
) -> Box:
    """A checked box. Traced limits cannot raise; the loop gives their search a status."""
    integral = layout.flatten_mask(integrality, "integrality")
    wrapped = layout.flatten_mask(periodic, "periodic")
    xp = jnp if is_traced((lower, upper)) else np
    least, most = lower, upper
    if integral is not None:
        least = xp.where(integral, xp.ceil(lower), lower)
        most = xp.where(integral, xp.floor(upper), upper)
    if xp is np:
        with np.errstate(all="ignore"):
            for faulty, complaint in _faults(lower, upper, least, most, integral, dtype):
                for index in np.flatnonzero(faulty)[:1]:
                    pair = f"({lower[index]}, {upper[index]})".replace("nan", "None or NaN")
                    raise ValueError(f"bounds {pair} of {layout.describe(index)} {complaint}")
        least, most = round_inward(least, most, dtype)
    box = Box(least.astype(dtype), most.astype(dtype), integral, wrapped)  # type: ignore[arg-type]
    return jax.tree.map(lambda vector: vector[:, None], box)


def _faults(
    lower: Any, upper: Any, least: Any, most: Any, integral: Any, dtype: np.dtype
) -> list[tuple[Any, str]]:
    whole = np.zeros(len(lower), bool) if integral is None else integral
    overflows, inexact, coarse = precision_faults(least, most, whole, dtype)
    coarse |= precision_faults(*round_inward(least, most, dtype), whole, dtype)[2]
    underflows = (least == most) & (least != 0) & (abs(least) < np.finfo(dtype).tiny)
    remedy = "rescale or shift the variable"
    if dtype == np.float32:
        remedy += f", or {FLOAT64_REMEDY}"
    digits = np.finfo(dtype).nmant + 1
    return [
        (~np.isfinite(lower) | ~np.isfinite(upper), "must be finite; a global search needs a box"),
        (lower > upper, "are reversed; write (low, high)"),
        (least > most, "hold no whole number; widen them or change integrality"),
        (overflows, f"overflow {dtype}; {remedy}"),
        (underflows, f"underflow {dtype}; {remedy}"),
        (inexact, f"pass 2^{digits}, where {dtype} skips integers; {remedy}"),
        (coarse, f"are too close for {dtype} to resolve; {remedy}"),
    ]


def precision_faults(least: Any, most: Any, whole: Any, dtype: Any) -> tuple[Any, Any, Any]:
    """Which variables overflow `dtype`, skip integers in it, or span too few of its numbers."""
    info = np.finfo(dtype)
    xp = jnp if is_traced((least, most, whole)) else np
    size, width = xp.maximum(abs(least), abs(most)), most - least
    spacing = xp.maximum(size * float(info.eps), float(info.tiny / info.eps))
    return (
        ~(size <= float(info.max) / (2 * _HEADROOM)),
        whole & (size > 2.0 ** (info.nmant + 1)),
        ~whole & (width > 0) & (width < _FEWEST_FLOATS * spacing),
    )


def round_inward(lower: np.ndarray, upper: np.ndarray, dtype: Any) -> tuple[Any, Any]:
    """The widest limits in `dtype` that lie within the given ones. Equal limits round as one."""
    fixed = lower == upper
    with np.errstate(over="ignore", under="ignore"):
        return (
            np.where(fixed, lower, round_up(lower, dtype)).astype(dtype),
            np.where(fixed, upper, 0 - round_up(-upper, dtype)).astype(dtype),
        )


def round_up(values: np.ndarray, dtype: Any) -> np.ndarray:
    """The least numbers of `dtype` at or above the values, but for subnormals: XLA drops those."""
    tiny = np.finfo(dtype).tiny
    with np.errstate(over="ignore", under="ignore"):
        rounded = values.astype(dtype)
        rounded = np.where(rounded < values, np.nextafter(rounded, np.inf), rounded)
    return np.where(abs(rounded) < tiny, tiny * (rounded > 0), rounded).astype(dtype)
