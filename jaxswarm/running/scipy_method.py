"""jaxswarm as a method of `scipy.optimize.minimize`."""

from __future__ import annotations

import contextlib
import functools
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
_EVALS_PER_VARIABLE, _LEAST_EVALS = 1_000, 2_000

# lmfit maps a bounded parameter through a sine, so this reach covers its range from any start.
_LEAST_REACH = np.pi
_NEAR_SIDE = 0.9  # The share of the reach past which a point presses on an open side.
_WIDENING = 10
_MOST_BOXES = 20

# Fields that replace those of a result, under the status codes of SciPy's L-BFGS-B.
_STOPPED = {"status": 99, "success": False, "message": "`callback` raised `StopIteration`."}
_OUT_OF_ITERATIONS = {"status": 1, "success": False, "message": "Used all of maxiter."}
_UNENCLOSED = {
    "status": 1,
    "success": False,
    "message": "The best point is still moving outward; give bounds, or raise max_evals.",
}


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
    from `x0` unless given. Where a bound is missing, the box reaches max(pi, 2 |x0|) from `x0`,
    and grows while the best point lies near that side.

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
    search: Callable[..., Result] = functools.partial(
        minimize, fun, args=args, constraints=_read_constraints(constraints), **keywords
    )
    start, monitor = np.clip(x0, lower, upper), _Monitor(callback, maxiter)
    if np.isinf(lower).any() or np.isinf(upper).any():
        for name in ("history", "checkpoint"):
            if keywords.get(name):
                raise ValueError(f"{name} follows the search of one box; give finite bounds")
        if budget is None:
            budget = max(_EVALS_PER_VARIABLE * len(x0), _LEAST_EVALS)
        result = _search_growing_boxes(search, start, lower, upper, budget, monitor)
    else:
        watcher = None if callback is None and maxiter is None else monitor.should_stop
        result = search(Bounds(lower, upper), x0=start, max_evals=budget, callback=watcher)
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


def _search_growing_boxes(
    search: Callable[..., Result],
    centre: np.ndarray,
    lower: np.ndarray,
    upper: np.ndarray,
    budget: int,
    monitor: _Monitor,
) -> Result:
    """Searches about a point, and starts afresh in a wider box if the best nears an open side."""
    open_below, open_above = np.isneginf(lower), np.isposinf(upper)
    reach = np.maximum(2 * abs(centre), _LEAST_REACH)
    # The best of a box's first points may lie near a side by chance.
    least_stay = budget / _MOST_BOXES
    earlier = dict.fromkeys(_COUNTS, 0)

    def in_all(result: Result) -> Result:
        return result.replace(**{name: earlier[name] + getattr(result, name) for name in _COUNTS})

    def pressing(result: Result) -> np.ndarray:
        offset = (np.asarray(result.x) - centre) / reach
        return open_below & (offset < -_NEAR_SIDE) | open_above & (offset > _NEAR_SIDE)

    def should_leave(result: Result) -> bool:
        total = in_all(result)
        may_move = min(result.nfev, budget - total.nfev) >= least_stay
        return monitor.should_stop(total) or bool(may_move and pressing(result).any())

    for _ in range(_MOST_BOXES):
        box = Bounds(
            np.where(open_below, centre - reach, lower), np.where(open_above, centre + reach, upper)
        )
        left = budget - earlier["nfev"]
        result = in_all(search(box, x0=centre, max_evals=left, callback=should_leave))
        pressed = pressing(result)
        if monitor.ending or result.status == Status.TARGET or not pressed.any():
            return result
        if budget - result.nfev < least_stay:
            break
        centre, reach = np.array(result.x, float), np.where(pressed, _WIDENING * reach, reach)
        earlier = {name: int(getattr(result, name)) for name in _COUNTS}
    monitor.ending = _UNENCLOSED
    return result


def _as_scipy(result: Result, **ending: Any) -> Any:
    from scipy.optimize import OptimizeResult

    found = OptimizeResult(
        x=np.array(result.x, float),
        fun=float(result.fun),
        success=bool(result.success),
        message=result.message,
        violation=float(result.violation),
        **{name: int(getattr(result, name)) for name in ("status", *_COUNTS)},
        **({} if result.history is None else {"history": np.asarray(result.history)}),
    )
    found.update(ending)
    return found
