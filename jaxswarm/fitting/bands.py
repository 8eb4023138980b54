"""A fitted curve with its confidence band, as a plot needs it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxswarm.fitting.curves import Misfit
from jaxswarm.fitting.fit import Fit
from jaxswarm.fitting.readings import read_readings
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
    """The band is Student's t times sqrt(J C J^T), for the model's slopes J and covariance C."""
    import scipy.stats

    if not isinstance(fit, Fit):
        raise TypeError(f"expected a Fit, not {type(fit).__name__}")
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, not {level}")
    place = () if row is None else tuple(np.atleast_1d(row))
    if len(place) != np.ndim(fit.fun):
        raise ValueError(f"row must pick one of the fits, which have shape {np.shape(fit.fun)}")
    fit = jax.tree.map(lambda leaf: np.asarray(leaf)[place], fit)
    if not fit.success:
        raise ValueError(f"there is no curve to draw. {fit.message}")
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

    layout, known = Layout.of(fit.x), t[~np.isnan(y)]
    x = layout.flatten_points(fit.x, "x")[0]
    places = named_entries(layout.unflatten(np.arange(layout.dimension)))
    order = [places[name] for name in fit.names] if isinstance(fit.x, Mapping) else range(len(x))
    # The readings' own places, with the gaps filled in, suit any spacing.
    grid = np.interp(np.linspace(0, len(known) - 1, _GRID), np.arange(len(known)), np.sort(known))

    def predict(x: np.ndarray, t: np.ndarray) -> np.ndarray:
        with precision.computing_in(precision.FLOAT64):
            return np.broadcast_to(Misfit(model).predict(layout.unflatten(x), t, *args), t.shape)

    values, errors = predict(x, grid), np.sqrt(np.diag(fit.covariance))
    with np.errstate(all="ignore"):
        steps = np.eye(len(x))[order] * (_STEP * np.where(errors < np.inf, errors, 0))[:, None]
        changes = np.array([predict(x + step, grid) - values for step in steps]) / _STEP
        correlation = np.where(
            np.outer(errors, errors) == 0, 0, fit.covariance / np.outer(errors, errors)
        )
        reach = np.sqrt((changes * (correlation @ changes)).sum(0))
    reach *= scipy.stats.t.ppf((1 + level) / 2, fit.dof)
    return Curve(t, y, sigma, y - predict(x, t), grid, values, values + np.outer([-1, 1], reach))
