"""A curve fit's data as plain arrays: which axes are rows, and what is missing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxswarm.problem.layout import is_number_list, is_traced
from jaxswarm.problem.tables import is_table, stand_in


class Readings(NamedTuple):
    """`y` is NaN where a reading is missing. With rows, it has them along one first axis."""

    t: Any
    y: Any
    sigma: Any
    axes: tuple[int | None, ...]  # Of the three above: 0 where each row has its own.
    rows: tuple[int, ...]  # The leading axes of `y` as it was given.
    labels: Any = None

    @property
    def counts(self) -> Any:
        """Each row's real numbers that are not missing."""
        xp = jnp if is_traced(self.y) else np
        y = self.y.reshape(len(self.y) if self.rows else 1, -1)
        return (~xp.isnan(y)).sum(1, dtype=np.int32) * np.int32(2 if y.dtype.kind == "c" else 1)


def read_readings(
    t: Any, y: Any, sigma: Any, shape_at: Callable[[Any], tuple[int, ...]]
) -> Readings:
    """`shape_at(t)` is the shape that the model returns."""
    _check_labels(t, y, sigma)
    if is_table(y) and y.ndim == 2 and _runs_down(t, y, shape_at):
        y, sigma = y.T, sigma.T if getattr(sigma, "shape", None) == y.shape else sigma
    labels = y.index if is_table(y) and y.ndim == 2 else None
    t, y = read_predictors(t), _numbers(y, "y")
    if not y.ndim or not y.size:
        raise ValueError(f"y must be an array of readings, not of shape {y.shape}")
    rank, own_t = _rank_of_a_row(t, y, shape_at)
    rows, row = y.shape[: y.ndim - rank], y.shape[y.ndim - rank :]
    if not is_traced(y) and np.isinf(y).any():
        raise ValueError("y holds an infinity; mark a missing reading with NaN")
    if getattr(t, "shape", None) in (y.shape, row):
        t, y = _without_gaps(t, y)
    if sigma is not None:
        sigma = _read_sigma(_numbers(sigma, "sigma"), y, row)
    own_sigma = bool(rows) and sigma is not None and sigma.shape == y.shape
    t, y, sigma = (
        a.reshape(-1, *row) if own else a for a, own in ((t, own_t), (y, rows), (sigma, own_sigma))
    )
    axes = tuple(0 if own else None for own in (own_t, rows, own_sigma))
    return Readings(t, y, sigma, axes, rows, labels if rows else None)


def read_predictors(t: Any) -> Any:
    """An array, or a tuple or dict of them. A DataFrame becomes a dict of its columns."""
    if is_table(t) and t.ndim == 2:
        t = dict(t.items())
    return jax.tree.map(
        lambda a: _numbers(a, "t"), t, is_leaf=lambda a: is_number_list(a) or isinstance(a, range)
    )


def _numbers(values: Any, name: str) -> Any:
    if is_traced(values):
        return jnp.asarray(values) * 1.0
    try:
        array = np.asanyarray(np.asarray(stand_in(values)) if is_table(values) else values)
        if array.dtype.kind in "mM":
            raise TypeError(
                f"it holds {array.dtype}; subtract an origin and divide by a unit of time"
            )
        if array.dtype.kind not in "fc":
            array = array.astype(float)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be numbers in a regular array: {error}") from None
    return np.asarray(np.ma.filled(array, np.nan))


def _check_labels(t: Any, y: Any, sigma: Any) -> None:
    """pandas would pair these by their labels, and arrays by their places."""
    for name, other in ("t", t), ("sigma", sigma):
        if is_table(y) and is_table(other) and y.shape == other.shape:
            same = all(one.equals(two) for one, two in zip(y.axes, other.axes, strict=True))
            shuffled = all(
                set(one) == set(two) for one, two in zip(y.axes, other.axes, strict=True)
            )
            if shuffled and not same:
                raise ValueError(f"{name} and y have their labels in different orders; align them")


def _runs_down(t: Any, frame: Any, shape_at: Callable[[Any], tuple[int, ...]]) -> bool:
    """Whether each column of a DataFrame is a series of its own, as where its index is the time."""
    if np.shape(t) != frame.shape[:1] or shape_at(read_predictors(t)) == frame.shape:
        return False
    if len(frame) != frame.shape[1]:
        return True
    down, across = (
        np.array_equal(t, labels) or (is_table(t) and t.index.equals(labels))
        for labels in frame.axes
    )
    if down == across:
        raise ValueError(
            "y is a square DataFrame, whose series may be its rows or its columns; label just one "
            "of its axes with t, or pass y.to_numpy() for rows and y.to_numpy().T for columns"
        )
    return down


def _rank_of_a_row(t: Any, y: Any, shape_at: Callable[[Any], tuple[int, ...]]) -> tuple[int, bool]:
    """How many of y's last axes the model gives, and whether each row has its own t."""
    if y.ndim == 1:
        return 1, False
    if getattr(t, "shape", None) == y.shape:
        try:
            if shape_at(t[(0,) * (y.ndim - 1)]) == y.shape[-1:]:
                return 1, True
        except (TypeError, ValueError, IndexError):  # Then t holds several predictors.
            pass
    shape = shape_at(t) or y.shape[-1:]
    if shape != y.shape[-len(shape) :]:
        raise ValueError(
            f"the model returns shape {shape}, but y has shape {y.shape}, which must end in that; "
            "its leading axes are rows"
        )
    return len(shape), False


def _without_gaps(t: Any, y: Any) -> tuple[Any, Any]:
    """A reading without its t is missing. The model gets another t there, for finite slopes."""
    xp = jnp if is_traced((t, y)) else np
    gaps = xp.isnan(t)
    if xp is np and not gaps.any():
        return t, y
    latest = xp.where(gaps, -np.inf, t).max(-1, keepdims=True)
    return xp.where(gaps, xp.where(latest > -np.inf, latest, 0), t), xp.where(gaps, np.nan, y)


def _read_sigma(sigma: Any, y: Any, row: tuple[int, ...]) -> Any:
    """Shaped like y or like a row; or, for a covariance matrix, the inverse of its factor."""
    xp = jnp if is_traced((sigma, y)) else np
    if sigma.shape == row * 2 and len(row) == 1 and y.shape != sigma.shape:
        if xp is np and (np.isnan(y).any() or not np.linalg.eigvalsh(sigma).min() > 0):
            raise ValueError("a matrix sigma must be positive definite, and y must miss no reading")
        return xp.linalg.inv(xp.linalg.cholesky(sigma))
    try:
        whole = xp.broadcast_to(sigma, y.shape)
    except ValueError:
        raise ValueError(
            f"sigma has shape {sigma.shape}, which does not fit y's {y.shape}"
        ) from None
    if sigma.dtype.kind == "c" or (
        xp is np and not (((whole > 0) & (whole < np.inf)) | np.isnan(y)).all()
    ):
        raise ValueError("sigma must be positive and finite wherever y has a reading")
    sigma = xp.where(sigma > 0, sigma, 1)
    return xp.broadcast_to(sigma, row if sigma.ndim <= len(row) else y.shape)
