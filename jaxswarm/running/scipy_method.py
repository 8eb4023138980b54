"""jaxswarm as a method of `scipy.optimize.minimize`."""

from __future__ import annotations

import contextlib
import inspect
import warnings
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jaxswarm.problem.bounds import Bounds
from jaxswarm.running.options import Options
from jaxswarm.running.result import Result, Status
from jaxswarm.running.single import minimize

# These judge a local method's convergence. Ignoring them never stops a search too soon.
_TOLERANCES = frozenset({"tol", "ftol", "xtol", "gtol", "fatol", "xatol", "catol"})
_COUNTS = ("nfev", "njev", "nit", "n_nonfinite")
_ASKED_FOR = ("history", "evaluations", "minima")

# Fields that replace those of a result, under the status codes of SciPy's L-BFGS-B.
_STOPPED = {"status": 99, "success": False, "message": "`callback` raised `StopIteration`."}
_OUT_OF_ITERATIONS = {"status": 1, "success": False, "message": "Used all of maxiter."}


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
    maxfev: float | None = None,
    maxfun: float | None = None,
    maxiter: float | None = None,
    disp: bool = False,
    **options: Any,
) -> Any:
    """Pass as `method=`. `options` takes the keywords of `minimize`, with `jit` False by default.

    The least of `max_evals`, `maxfev` and `maxfun` is the budget, and `maxiter` cuts a search
    short. Tolerances are ignored; so are unknown options, with an `OptimizeWarning`. The seed comes
    from `x0` unless given. Where a bound is missing, the search reaches out from `x0`.

    Examples:
        >>> import scipy.optimize
        >>> found = scipy.optimize.minimize(
        ...     lambda x: (x[0] - 1) ** 2, [0], bounds=[(-5, 5)], method=scipy_method,
        ...     options={"policy": "pso"},
        ... )
        >>> found.x.round(3)
        array([1.])
    """
    if any(derivative is not None for derivative in (jac, hess, hessp)):
        warnings.warn("jaxswarm does not use jac, hess or hessp", RuntimeWarning, stacklevel=3)
    x0 = np.asarray(x0, float)
    if not np.isfinite(x0).all():
        raise ValueError(f"x0 must be finite, not {x0}")
    lower, upper = _read_limits(bounds, len(x0))
    # basinhopping changes only x0 between hops, which must not all try the same points.
    defaults = {"jit": False, "progress": bool(disp), "seed": zlib.crc32(x0.tobytes())}
    keywords: dict[str, Any] = defaults | _our_keywords(options)
    caps = (keywords.pop("max_evals", None), maxfev, maxfun)
    budget: Any = min((cap for cap in caps if cap not in (None, np.inf)), default=None)
    monitor = _Monitor(callback, maxiter)
    result = minimize(
        fun,
        Bounds(lower, upper),
        args=args,
        constraints=_read_constraints(constraints),
        x0=np.clip(x0, lower, upper),
        max_evals=budget,
        callback=None if callback is None and maxiter is None else monitor.should_stop,
        **keywords,
    )
    return _as_scipy(result, **monitor.ending)


def _our_keywords(options: dict[str, Any]) -> dict[str, Any]:
    from scipy.optimize import OptimizeWarning

    ours = set(Options.names("minimize"))
    # SciPy may gain parameters, and would pass each as None to those who do not use it.
    given = {name: value for name, value in options.items() if value is not None}
    if unknown := sorted(given.keys() - ours - _TOLERANCES):
        message = f"Unknown solver options: {', '.join(unknown)}"
        warnings.warn(message, OptimizeWarning, stacklevel=4)
    return {name: value for name, value in given.items() if name in ours}


def _read_limits(bounds: Any, dimension: int) -> tuple[np.ndarray, np.ndarray]:
    """Each variable's lower and upper limit, infinite where there is none."""
    if bounds is None:
        bounds = [(None, None)]
    if isinstance(bounds, Bounds):
        sides = bounds.lower, bounds.upper
    elif hasattr(bounds, "lb"):
        sides = bounds.lb, bounds.ub
    else:
        pairs = list(bounds)
        sides = (
            [-np.inf if low is None else low for low, _ in pairs],
            [np.inf if high is None else high for _, high in pairs],
        )
    lower, upper = (np.asarray(side, float).ravel() for side in sides)
    for size in {lower.size, upper.size} - {1, dimension}:
        raise ValueError(f"bounds have {size} limits a side, but x0 has {dimension} variables")
    return np.full(dimension, lower), np.full(dimension, upper)


def _read_constraints(constraints: Any) -> list[Any]:
    several = isinstance(constraints, Iterable) and not isinstance(constraints, dict)
    listed = constraints if several else [constraints]
    return [_from_dict(c) if isinstance(c, dict) else c for c in listed if c is not None]


def _from_dict(constraint: dict[str, Any]) -> Any:
    from scipy.optimize import NonlinearConstraint

    upper = {"eq": 0.0, "ineq": np.inf}.get(str(constraint.get("type")).lower())
    if upper is None or "fun" not in constraint:
        raise ValueError("constraints: a dict needs a 'fun', and a 'type' of 'eq' or 'ineq'")
    function, args = constraint["fun"], constraint.get("args", ())
    return NonlinearConstraint(lambda x: function(x, *args), 0.0, upper)


class _Monitor:
    """Calls SciPy's callback, holds to `maxiter`, and keeps the reason for an early end."""

    def __init__(self, callback: Callable[..., Any] | None, maxiter: float | None) -> None:
        self.report = None if callback is None else _adapted(callback)
        self.maxiter = np.inf if maxiter is None else maxiter
        self.ending: dict[str, Any] = {}

    def should_stop(self, result: Result) -> bool:
        if result.nit >= self.maxiter and result.status == Status.RUNNING:
            self.ending = _OUT_OF_ITERATIONS
        if self.report is not None:
            try:
                self.report(result)
            except StopIteration:
                self.ending = _STOPPED
        return bool(self.ending)


def _adapted(callback: Callable[..., Any]) -> Callable[[Result], Any]:
    """SciPy's two conventions: a point, or a result if the parameter has this name."""
    with contextlib.suppress(ValueError):  # Built-ins such as `print` may have no signature.
        if set(inspect.signature(callback).parameters) == {"intermediate_result"}:
            return lambda result: callback(intermediate_result=_as_scipy(result))
    return lambda result: callback(np.array(result.x, float))


def _as_scipy(result: Result, **ending: Any) -> Any:
    from scipy.optimize import OptimizeResult

    found = OptimizeResult(
        x=np.array(result.x, float),
        fun=float(result.fun),
        success=bool(result.success),
        message=result.message,
        violation=float(result.violation),
        **{name: int(getattr(result, name)) for name in ("status", *_COUNTS)},
        **{name: getattr(result, name) for name in _ASKED_FOR if getattr(result, name) is not None},
    )
    found.update(ending)
    return found
