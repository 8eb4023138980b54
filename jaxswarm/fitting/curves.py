"""Fits a model to one series of readings, or to each of many."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxswarm.fitting.fit import Fit, Labels
from jaxswarm.fitting.readings import Readings, read_readings
from jaxswarm.fitting.squares import fitted, in_order
from jaxswarm.problem import precision
from jaxswarm.problem.arguments import read_arguments
from jaxswarm.problem.bounds import Limits, read_bounds
from jaxswarm.problem.constraints import read_constraints
from jaxswarm.problem.functions import as_array
from jaxswarm.problem.layout import is_traced
from jaxswarm.problem.losses import Loss
from jaxswarm.problem.tracing import call_traced
from jaxswarm.running.options import Options, shows_options


@shows_options
def curve_fit(
    model: Callable[..., Any],
    t: Any,
    y: Any,
    bounds: Any,
    *,
    sigma: Any = None,
    absolute_sigma: bool = False,
    loss: str = "linear",
    f_scale: float = 1.0,
    **options: Any,
) -> Fit:
    """Finds the parameters with which `model(t, ...)` best fits `y`, and their errors.

    The other keywords are those of `least_squares`.

    Args:
        model: Takes `t`, the parameters, and then any `args`. It gets the parameters by position
            if `bounds` is a list, and by name if it is a dict.
        t: The predictor: an array, or a tuple or dict of them. Shaped like `y`, each row has
            its own.
        y: The readings, with NaN for a missing one. Axes before those that the model returns are
            rows, which are fitted separately.
        sigma: Each reading's standard deviation, in any shape that broadcasts to `y`, or the
            covariance matrix of a row.
    """
    if not callable(model):
        raise TypeError(f"model must be a function, not {type(model).__name__}")
    own = ["sigma", "absolute_sigma", "loss", "f_scale"]
    read = Options.of("curve_fit", {"agreement": "auto"} | options, own)
    args = read.args if isinstance(read.args, tuple) else (read.args,)
    misfit, limits = Misfit(model, read.vectorized), read_bounds(bounds, read.bounds_axes)
    data = read_readings(t, y, sigma, functools.partial(_shape_at, misfit, limits, read, args))
    if len(data.rows) > 1 and dataclasses.replace(read, runs=None, policy=None).is_batch:
        raise ValueError(
            f"y has rows along {len(data.rows)} axes; reshape it to one axis of rows, which "
            "in_axes, bounds_axes and x0_axes then refer to"
        )
    counts, too_few = _count(data, limits, read)
    in_axes = (
        tuple(read.in_axes)
        if isinstance(read.in_axes, list | tuple)
        else (read.in_axes,) * len(args)
    )
    read = dataclasses.replace(
        read,
        args=((data.t, data.y, data.sigma), *args),
        in_axes=(data.axes, *in_axes) if data.rows or read.in_axes is not None else None,
        constraints=_without_data(read.constraints),
        features=_without_data(read.features),
        skipped=too_few,
    )
    fit = fitted(misfit, bounds, read, Loss(loss, f_scale), absolute_sigma, counts)
    first = int(isinstance(read.policy, list | tuple))
    fit = fit.replace(names=_positional_names(model, limits) or fit.names, rows_axis=first)
    if data.labels is not None:
        return fit.replace(labels=Labels(data.labels))
    if len(data.rows) <= 1:
        return fit
    fit = jax.tree.map(lambda a: a.reshape(a.shape[:first] + data.rows + a.shape[first + 1 :]), fit)
    return in_order(fit, bounds)


@dataclasses.dataclass(frozen=True)
class Misfit:
    """The residuals (model - y) / sigma, with 0 for each missing reading."""

    model: Callable[..., Any]
    vectorized: bool = False

    def predict(self, x: Any, t: Any, *args: Any) -> Any:
        if not isinstance(x, Mapping):
            return as_array(self.model(t, *x, *args))
        names = list(inspect.signature(self.model).parameters)[1:] if args else []
        others = [name for name in names if name not in x][: len(args)]
        if len(others) < len(args):
            raise TypeError(f"the model has no parameter left for each of the {len(args)} args")
        return as_array(self.model(t, **x, **dict(zip(others, args, strict=True))))

    def __call__(self, x: Any, data: Any, *args: Any) -> Any:
        t, y, sigma = data
        if self.vectorized:  # Each parameter becomes a column, which broadcasts over the readings.
            x = jax.tree.map(lambda a: a.reshape(a.shape + (1,) * y.ndim), x)
            x = x if isinstance(x, Mapping) else x.swapaxes(0, 1)
        predicted = self.predict(x, t, *args)
        if predicted.shape[self.vectorized :] not in (y.shape, ()):
            raise ValueError(
                f"the model returns shape {predicted.shape} for readings of shape {y.shape}"
            )
        if predicted.dtype.kind == "c" and y.dtype.kind != "c":
            raise TypeError("the model returns complex numbers, but y is real")
        xp = jnp if is_traced((predicted, y)) else np
        gaps = xp.where(xp.isnan(y), 0, predicted - y)
        if sigma is None:
            return gaps
        return gaps / sigma if sigma.ndim == y.ndim else (gaps[..., None, :] * sigma).sum(-1)


@dataclasses.dataclass(frozen=True)
class _WithoutData:
    """A constraint or feature function, which gets the user's `args` alone."""

    function: Callable[..., Any]

    def __call__(self, x: Any, data: Any, *args: Any) -> Any:
        return self.function(x, *args)


def _without_data(functions: Any) -> Any:
    if isinstance(functions, list | tuple):
        return list(map(_without_data, functions))
    return _WithoutData(functions) if callable(functions) else functions


def _shape_at(
    misfit: Misfit, limits: Limits, options: Options, args: Any, t: Any
) -> tuple[int, ...]:
    """What the model returns for one row. With jit=False, finding out takes a call."""
    layout, lower, upper, *_ = limits
    if is_traced((lower, upper)):
        point = np.ones(layout.dimension)
    else:
        with np.errstate(invalid="ignore"):
            middles = np.atleast_2d(
                np.where(np.isinf(upper - lower), np.clip(1, lower, upper), lower / 2 + upper / 2)
            )
        point = middles[np.isnan(middles).any(1).argmin()]
    whole = layout.flatten_mask(options.integrality, "integrality")
    point = point if whole is None else np.where(whole, point.round(), point)
    decoded = limits.codec.decoded if limits.codec else lambda x: x
    args = read_arguments(args, options.in_axes, None).of_row(0)
    if not options.jit:
        with np.errstate(all="ignore"):
            return misfit.predict(decoded(layout.unflatten(point)), t, *args).shape
    errors = []
    for dtype in precision.candidates(options.dtype, precision.is_transformed()):
        try:
            with precision.computing_in(dtype):

                def predict(flat: Any, t: Any) -> Any:
                    return call_traced(
                        "the model", misfit.predict, decoded(layout.unflatten(flat)), (t, *args)
                    )

                return jax.eval_shape(predict, point.astype(dtype), t).shape
        except TypeError as error:
            errors.append(error)
    raise errors[0]


def _count(data: Readings, limits: Limits, options: Options) -> tuple[Any, Any]:
    """Each row's readings, and which rows have fewer of them than parameters to fit."""
    xp = jnp if is_traced((data.y, limits.lower, limits.upper)) else np
    counts, free = data.counts, (~(limits.lower == limits.upper)).sum(-1)
    equalities = [
        c.lower == c.upper for c in read_constraints(options.constraints, limits.layout.dimension)
    ]
    needed = xp.maximum(free - sum(int(each.sum()) for each in equalities), 1)
    if data.rows:
        return counts, counts < (needed if np.shape(needed) == counts.shape else xp.max(needed))
    if xp is np and (counts < needed).any():
        raise ValueError(f"y has {counts[0]} readings, too few for {np.max(needed)} parameters")
    return counts[0], None


def _positional_names(model: Callable[..., Any], limits: Limits) -> tuple[str, ...]:
    """The model's own names for a list of parameters, if it has them."""
    layout = limits.layout
    if not jax.tree_util.treedef_is_leaf(layout.structure) or len(layout.shapes[0]) != 1:
        return ()
    try:
        parameters = list(inspect.signature(model).parameters.values())[1 : 1 + layout.dimension]
    except ValueError:
        return ()
    names = tuple(
        p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
    )
    return names if len(names) == layout.dimension else ()
