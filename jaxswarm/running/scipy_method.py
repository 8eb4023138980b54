"""jaxswarm as a method of `scipy.optimize.minimize`."""

from __future__ import annotations

import contextlib
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxswarm.problem.bounds import Bounds, read_bounds
from jaxswarm.running.result import Result
from jaxswarm.running.single import minimize


def scipy_method(
    fun: Callable[..., Any],
    x0: np.ndarray,
    args: tuple[Any, ...] = (),
    *,
    bounds: Any = None,
    constraints: Any = (),
    callback: Callable[..., Any] | None = None,
    jac: Any = None,
    hess: Any = None,
    hessp: Any = None,
    maxfev: int | None = None,
    disp: bool = False,
    **options: Any,
) -> Any:
    """Pass as `method=`. `options` takes the keywords of `minimize`, with `jit` False by default.

    >>> import scipy.optimize
    >>> found = scipy.optimize.minimize(
    ...     lambda x: (x[0] - 1) ** 2, [0], bounds=[(-5, 5)], method=scipy_method,
    ...     options={"policy": "pso"},
    ... )
    >>> found.x.round(3)
    array([1.])
    """
    if bounds is None:
        raise ValueError("jaxswarm searches a box: pass finite bounds to scipy.optimize.minimize")
    for name in options.keys() & {"tol", "maxiter"}:
        raise ValueError(
            f"{name} cannot be honoured; use the options max_evals, target or patience"
        )
    if any(derivative is not None for derivative in (jac, hess, hessp)):
        warnings.warn("jaxswarm does not use jac, hess or hessp", RuntimeWarning, stacklevel=3)
    if isinstance(bounds, tuple):
        bounds = list(bounds)  # To SciPy these are pairs, whatever they look like.
    _, lower, upper = read_bounds(bounds)
    if lower.size == 1:
        bounds = Bounds(np.full(np.shape(x0), lower), np.full(np.shape(x0), upper))
    listed = constraints if isinstance(constraints, list | tuple) else [constraints]
    defaults: dict[str, Any] = {"jit": False, "max_evals": maxfev, "progress": disp}
    result = minimize(
        fun,
        bounds,
        args=args,
        x0=x0,
        constraints=[_from_dict(c) if isinstance(c, dict) else c for c in listed if c is not None],
        callback=None if callback is None else _adapted(callback),
        **defaults | options,
    )
    return _as_scipy(result)


def _from_dict(constraint: dict[str, Any]) -> Any:
    from scipy.optimize import NonlinearConstraint

    uppers = {"eq": 0.0, "ineq": np.inf}
    if constraint.get("type") not in uppers or "fun" not in constraint:
        raise ValueError("constraints: a dict needs a 'fun', and a 'type' of 'eq' or 'ineq'")
    function, args = constraint["fun"], constraint.get("args", ())
    return NonlinearConstraint(lambda x: function(x, *args), 0.0, uppers[constraint["type"]])


def _adapted(callback: Callable[..., Any]) -> Callable[[Result], Any]:
    """SciPy's two conventions: a point, or a result if the parameter has this name."""
    wants_result = False
    with contextlib.suppress(ValueError):  # Built-ins such as `print` may have no signature.
        wants_result = set(inspect.signature(callback).parameters) == {"intermediate_result"}

    def call(result: Result) -> Any:
        try:
            if wants_result:
                return callback(intermediate_result=_as_scipy(result))
            return callback(np.array(result.x))
        except StopIteration:
            return True

    return call


def _as_scipy(result: Result) -> Any:
    from scipy.optimize import OptimizeResult

    counts = ("status", "nfev", "njev", "nit", "n_nonfinite")
    return OptimizeResult(
        x=np.array(result.x, float),
        fun=float(result.fun),
        success=bool(result.success),
        message=result.message,
        violation=float(result.violation),
        **{name: int(getattr(result, name)) for name in counts},
        **({} if result.history is None else {"history": np.asarray(result.history)}),
    )
