"""A fitted curve with its confidence band."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxswarm.fitting.curves import Misfit
from jaxswarm.fitting.fit import Fit
from jaxswarm.fitting.readings import read_predictors, read_readings
from jaxswarm.problem import precision
from jaxswarm.problem.layout import Layout, named_entries

_GRID = 400
_STEP = 1e-3  # In standard errors.


class Curve(NamedTuple):
    t: np.ndarray
    y: np.ndarray
    sigma: np.ndarray | None
    residuals: np.ndarray
    grid: np.ndarray
    values: np.ndarray
    band: np.ndarray  # Its lower and upper edge; NaN where the data do not determine the curve.


def confidence_band(
    fit: Fit,
    model: Callable[..., Any],
    t: Any,
    *,
    row: Any = None,
    args: tuple[Any, ...] = (),
    level: float = 0.95,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The fitted curve at any `t`, and the lower and upper edge of its confidence band.

    The band reaches Student's t times sqrt(J C J^T), for the model's slopes J and the covariance
    C. It is NaN where the data do not determine the curve. `model` and `args` are as `curve_fit`
    had them, and `row` picks a fit of a batch, by its place or by a label that is not an integer.
    """
    import scipy.stats

    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, not {level}")
    fit, t = _picked(fit, row)[0], read_predictors(t)
    layout = Layout.of(fit.x)
    x = layout.flatten_points(fit.x, "x")[0]
    places = named_entries(layout.unflatten(np.arange(layout.dimension)))
    order = [places[name] for name in fit.names] if isinstance(fit.x, Mapping) else range(len(x))

    def predict(x: np.ndarray) -> np.ndarray:
        return _predicted(model, layout.unflatten(x), t, args)

    values, errors = predict(x), np.sqrt(np.diag(fit.covariance))
    if values.dtype.kind == "c":
        raise ValueError("a band needs a model with real values")
    with np.errstate(all="ignore"):
        steps = np.eye(len(x))[order] * (_STEP * np.where(errors < np.inf, errors, 0))[:, None]
        changes = np.stack([predict(x + step) - values for step in steps], -1) / _STEP
        correlation = np.where(
            np.outer(errors, errors) == 0, 0, fit.covariance / np.outer(errors, errors)
        )
        reach = np.sqrt((changes * (changes @ correlation)).sum(-1))
    reach *= scipy.stats.t.ppf((1 + level) / 2, fit.dof)
    return values, values - reach, values + reach


def curve_of(
    fit: Fit,
    model: Callable[..., Any],
    t: Any,
    y: Any,
    sigma: Any,
    row: Any,
    args: Any,
    level: float,
) -> Curve:
    """What a plot shows of one fit."""
    fit, place = _picked(fit, row)
    data = read_readings(t, y, sigma, lambda t: np.shape(t)[-1:])
    own = place[min(fit.rows_axis, len(place) - len(data.rows)) :][: len(data.rows)]
    index = np.ravel_multi_index(own, data.rows) if data.rows else None
    t, y, sigma = (
        a if axis is None else a[index] for a, axis in zip(data[:3], data.axes, strict=True)
    )
    if np.shape(t) != y.shape or y.dtype.kind == "c" or (sigma is not None and sigma.ndim > 1):
        raise ValueError(
            "a fit is drawn for real readings of one predictor, with independent errors"
        )
    known = t[~np.isnan(y)]
    # The readings' own places, with the gaps filled in, suit any spacing.
    grid = np.interp(np.linspace(0, len(known) - 1, _GRID), np.arange(len(known)), np.sort(known))
    values, *band = confidence_band(fit, model, grid, args=args, level=level)
    return Curve(t, y, sigma, y - _predicted(model, fit.x, t, args), grid, values, np.array(band))


def _predicted(model: Callable[..., Any], x: Any, t: Any, args: Any) -> np.ndarray:
    with precision.computing_in(precision.FLOAT64):
        values = np.asarray(Misfit(model).predict(x, t, *args))
    return values if values.ndim else np.full(np.shape(jax.tree.leaves(t)[0]), values)


def _picked(fit: Fit, row: Any) -> tuple[Fit, tuple[int, ...]]:
    """One fit of a batch, and its place there."""
    if not isinstance(fit, Fit):
        raise TypeError(f"expected a Fit, not {type(fit).__name__}")
    place = () if row is None else tuple(np.atleast_1d(row))
    if place and np.asarray(row).dtype.kind not in "iu":
        labels = [] if fit.labels is None else list(fit.labels.index)
        if labels.count(row) != 1:
            raise ValueError(f"row must be a place, or the label of just one fit; got {row!r}")
        place = (labels.index(row),)
    if len(place) != np.ndim(fit.fun):
        raise ValueError(f"row must pick one of the fits, which have shape {np.shape(fit.fun)}")
    fit = jax.tree.map(lambda leaf: np.asarray(leaf)[place], fit)
    if not fit.success:
        raise ValueError(f"there is no curve. {fit.message}")
    return fit, place
