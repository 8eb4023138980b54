"""The global least sum of squares."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxswarm.fitting.errors import errors_of, evaluations_for_errors
from jaxswarm.fitting.fit import Fit
from jaxswarm.problem.bounds import read_bounds
from jaxswarm.problem.layout import is_traced, join, named_entries
from jaxswarm.problem.losses import Loss
from jaxswarm.running.batch import search_batch
from jaxswarm.running.options import Options, shows_options
from jaxswarm.running.result import Status
from jaxswarm.running.single import search_once

MOST_PARAMETERS = 5000  # The covariance is a dense matrix.


@shows_options
def least_squares(
    residuals: Callable[..., Any],
    bounds: Any,
    *,
    loss: str = "linear",
    f_scale: float = 1.0,
    absolute_sigma: bool = False,
    **options: Any,
) -> Fit:
    """Finds the least sum of squares of `residuals(x, *args)` in a box, and the errors of `x`.

    It takes the keywords of `minimize_batch`, and is a batch if any of them asks for one. It stops
    once enough starts agree; `agreement=None` spends the whole budget.

    Args:
        residuals: Returns real or complex numbers: an array, or a list or dict of arrays.
        loss, f_scale: "linear", or "soft_l1", "huber" or "cauchy", which give less weight to
            residuals above `f_scale`, as in SciPy.
        absolute_sigma: Whether the residuals are already in standard deviations. If not, the
            errors are scaled by how well the model fits.

    Examples:
        >>> t, y = np.arange(4.0), np.array([1.1, 2.9, 5.1, 6.9])
        >>> fit = least_squares(lambda p: p[0] * t + p[1] - y, [(-9, 9)] * 2)
        >>> fit.x.round(2), fit.stderr.round(2)
        (array([1.96, 1.06]), array([0.06, 0.11]))
    """
    own = ["loss", "f_scale", "absolute_sigma"]
    read = Options.of("least_squares", {"agreement": "auto"} | options, own)
    return fitted(residuals, bounds, read, Loss(loss, f_scale), absolute_sigma)


def fitted(
    fun: Callable[..., Any],
    bounds: Any,
    options: Options,
    loss: Loss,
    absolute: bool,
    readings: Any = None,
) -> Fit:
    """The search and its errors. `readings` counts each row's residuals that are not missing."""
    if not isinstance(absolute, bool | np.bool_):
        raise TypeError(f"absolute_sigma must be True or False, not {absolute!r}")
    dimension = read_bounds(bounds, options.bounds_axes).layout.dimension
    if dimension > MOST_PARAMETERS:
        raise ValueError(f"a fit takes up to {MOST_PARAMETERS:,} parameters, not {dimension:,}")
    reserved = 0 if options.jit else evaluations_for_errors(dimension)
    options = dataclasses.replace(options, loss=loss, reserved_evals=reserved)
    if options.is_batch:
        plan, result, notes = search_batch(fun, bounds, options)
        job, rows = plan.job, plan.tickets(np.arange(plan.total)).row
    elif options.devices is not None:
        raise ValueError("devices needs a batch")
    else:
        (job, result, notes), rows = search_once(fun, bounds, options), np.zeros(1, int)
    job, layout, shape = (
        dataclasses.replace(job, traced=is_traced(result)),
        job.setup.layout,
        np.shape(result.fun),
    )
    xp = jnp if job.traced else np
    with job.running():
        found = result if job.traced else jax.device_get(result)
        x = join([xp.reshape(leaf, (len(rows), -1)) for leaf in jax.tree.leaves(found.x)])
        errors = errors_of(job, x, rows, readings, absolute)
        errors = jax.tree.map(lambda leaf: leaf.reshape(shape + leaf.shape[1:]), errors)
        if found.fun_stderr is not None:  # Slopes of a model that is itself noisy mean nothing.
            blank = xp.where(found.fun_stderr > 0, np.nan, 0).astype(errors.stderr.dtype)[..., None]
            errors = errors._replace(
                stderr=errors.stderr + blank, covariance=errors.covariance + blank[..., None]
            )
        status = found.status
        if options.skipped is not None:
            status = xp.where(
                options.skipped[rows].reshape(shape), np.int32(Status.TOO_FEW_READINGS), status
            )
        places = named_entries(_ordered_like(bounds, layout.unflatten(np.arange(dimension))))
        order = np.array(list(places.values()))
        if (order != np.arange(dimension)).any():
            errors = errors._replace(covariance=errors.covariance[..., order[:, None], order])
        fields = {field.name: getattr(found, field.name) for field in dataclasses.fields(found)}
        fit = Fit(
            **fields
            | {"status": status, "nfev": found.nfev + np.int32(reserved) * (found.nfev > 0)},
            stderr=layout.unflatten(errors.stderr),
            covariance=errors.covariance,
            dof=errors.dof
            if options.skipped is None
            else xp.where(options.skipped[rows].reshape(shape), 0, errors.dof),
            on_limit=layout.unflatten(errors.on_limit),
            names=tuple(places),
        )
        return in_order(job.presented(fit if job.traced else job.delivered(fit), notes), bounds)  # type: ignore[arg-type]


def in_order(fit: Fit, bounds: Any) -> Fit:
    """The fit with its dicts in the order of the bounds, which is that of its covariance."""
    return fit.replace(
        **{name: _ordered_like(bounds, getattr(fit, name)) for name in ("x", "stderr", "on_limit")}
    )


def _ordered_like(bounds: Any, tree: Any) -> Any:
    if not isinstance(bounds, Mapping):
        return tree
    return {name: _ordered_like(part, tree[name]) for name, part in bounds.items()}
