"""Searches whose points the caller evaluates: by hand, on a queue, or in a loop of their own."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxswarm.core.box import Box
from jaxswarm.core.evaluation import Evaluation
from jaxswarm.core.score import select
from jaxswarm.problem import precision
from jaxswarm.problem.bounds import read_bounds
from jaxswarm.problem.constraints import (
    Constraint,
    constraint_fields,
    equality_tolerances,
    read_tolerance,
)
from jaxswarm.problem.layout import as_numbers, is_traced
from jaxswarm.problem.precision import FLOAT64, is_staging, precision_faults, round_inward
from jaxswarm.problem.variables import read_points
from jaxswarm.running import ledger, loop
from jaxswarm.running.conclusion import conclude, presented
from jaxswarm.running.known import read_known
from jaxswarm.running.ledger import on_host
from jaxswarm.running.options import Options, read_count, shows_options
from jaxswarm.running.programs import run_compiled
from jaxswarm.running.result import Result
from jaxswarm.running.setup import completed, make_setup
from jaxswarm.running.state import Batch, Run, Setup, State
from jaxswarm.running.steppers import proposed, scatter


@shows_options
def init(bounds: Any, *, constrained: bool | tuple[int, int] = False, **options: Any) -> State:
    """Starts a search for `ask` and `tell`. The keywords are those of `minimize`.

    With `constrained=True`, `tell` takes the constraints' values too. Under `jit`, give the
    numbers of inequalities and equalities instead, so that the search can model each. Python or
    NumPy bounds give a float64 search on the CPU; JAX arrays, or an enclosing `jit`, follow JAX's
    precision.

    Examples:
        >>> state = init([(-5, 5)] * 2, policy="pso", max_evals=1000)
        >>> while not state.done:
        ...     points, state = ask(state)
        ...     state = tell(state, ((points - 1) ** 2).sum(axis=1))
        >>> result(state).x.round(1)
        array([1., 1.])
    """
    read = Options.of("init", options, own=["constrained"])
    in_jax = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(bounds))
    in_jax = in_jax or is_traced(options) or is_staging()
    dtype, limits = precision.candidates(read.dtype, in_jax)[0], read_bounds(bounds)
    setup = make_setup(limits, read, dtype)[0].showing(
        constraints=bool(constrained), unsized=bool(constrained)
    )
    if (tolerance := read_tolerance(read.equality_tolerance)) is not None:
        setup = setup.replace(tolerance=tolerance.astype(dtype))
    if isinstance(constrained, tuple):
        if len(constrained) != 2 or not all(isinstance(n, int) and n >= 0 for n in constrained):
            raise ValueError(
                f"constrained must be True or (inequalities, equalities), not {constrained}"
            )
        tables = (np.zeros((1, count)) if count else None for count in constrained)
        setup = _sized(setup, _evaluation(np.zeros(1), *tables))
    read.check_modes()
    setup = setup.with_noise() if read.noisy is True else setup
    setup = completed(setup, read, read_known(read.known, setup, limits.codec, None))
    narrow_box = None if in_jax or dtype != FLOAT64 else _narrowed(setup.box)
    return first_state(
        setup if not in_jax and dtype == FLOAT64 else jax.device_put(setup), narrow_box
    ).replace(codec=limits.codec)


def ask(state: State, n: int | None = None) -> tuple[Any, State]:
    """The points to evaluate, along a first axis, and the state to `tell` their values to.

    Without `n`, these are the points of the policy's step and any others that are out, so asking
    again gives the same ones. Under `jit` all columns come back, and `state.live` marks those that
    count. With `n`, they are that many new points, or fewer at the end of the budget.
    """
    traced = _is_traced(state)
    state = _checked(state, traced, loose=n is not None)
    if n is not None:
        points, state = ledger.hand_out(ledger.opened(state), int(read_count(n, "n", 1)))
    elif state.ledger is not None:
        state = ledger.hand_out(state, None)[1]
        assert state.ledger is not None
        points = state.ledger.points
        state = state.replace(ledger=state.ledger.replace(last_asked=len(points)))
    else:
        points = on_host(_snapped, state.setup, state.pending.points)
        points = points if traced else np.asarray(points)[np.asarray(state.live)]
        state = state.replace(asked=jnp.ones((), bool) if traced else np.True_)
    x = state.setup.layout.unflatten(points)
    return x if state.codec is None else state.codec.decoded(x), state


def tell(
    state: State,
    values: Any,
    *,
    points: Any = None,
    constraints: Any = None,
    equalities: Any = None,
    features: Any = None,
) -> State:
    """Gives the search a value for each point from the last `ask`, in order. NaN marks a failure.

    Args:
        points: The points of these values, if they are others: some of those that are out, in any
            order, or ones that were never asked for. One within 5% of the box of a point that is
            out takes its place, so you may tell the rounded settings that you really used.
        constraints: For a constrained search, shape (points,) or (points, m); <= 0 is feasible.
        equalities: The same, for values that must be within `equality_tolerance` of 0.
        features: For a policy with `n_features`, shape (points, n_features, dimension).
    """
    traced = _is_traced(state) or is_traced((values, points, constraints, equalities, features))
    state = _checked(state, traced, loose=points is not None)
    setup, padded = state.setup, False
    if points is not None or state.ledger is not None:
        values = np.atleast_1d(as_numbers(values, "values"))
        if points is not None and not values.size and state.ledger is not None:
            raise ValueError(
                f"tell got no values. {len(state.ledger.points)} points are still out, and hold "
                "their places in the budget; ask(state) lists them"
            )
        points = _told_points(state, points)
        count = len(points)
    elif not is_traced(state.asked) and not state.asked:
        raise ValueError("tell needs the state that ask returned: points, state = ask(state)")
    else:
        # A compiled `ask` gave every column, even if this `tell` is not compiled.
        padded = traced or (
            isinstance(state.asked, jax.Array) and np.size(values) == state.live.size
        )
        count = setup.policy.n_points if padded else int(np.sum(state.live))
    if (constraints is None and equalities is None) == setup.constrained:
        raise ValueError(
            "pass constraints= or equalities= to tell if and only if init had constrained=True"
        )
    if (features is None) == bool(setup.policy.feature_count):
        raise ValueError("pass features= to tell if and only if the policy has n_features")
    tables = _table(constraints, "constraints", count), _table(equalities, "equalities", count)
    evaluation = _evaluation(_shaped(values, "values", (count,)), *tables)
    if features is not None:
        shape = (count, setup.policy.feature_count, setup.box.dimension)
        evaluation = evaluation.replace(
            features=_shaped(features, "features", shape).transpose(1, 2, 0)
        )
    state = _with_sizes(state, evaluation, traced)
    if points is None:
        evaluation = (
            evaluation if padded else scatter(evaluation, np.asarray(state.live), setup.box.dtype)
        )
        run, tolerance = on_host(_told, state.setup, state.run, state.pending, evaluation)
        setup = state.setup.replace(tolerance=tolerance)
        return state.replace(
            setup=setup, run=run, pending=on_host(proposed, setup, run), asked=np.False_
        )
    state = ledger.opened(
        state.replace(setup=_with_tolerance(state.setup, evaluation.equalities, np))
    )
    for i, point in enumerate(points):
        state = ledger.take_in(
            state, point, jax.tree.map(lambda leaf, i=i: leaf[..., i : i + 1], evaluation)
        )
    return state


def result(state: State) -> Result:
    """The result so far of an ask/tell search."""
    state = _checked(state, _is_traced(state))
    return presented(on_host(conclude, state.setup, state.run), state.policy, state.codec)


def first_state(setup: Setup, narrow_box: Box | None = None) -> State:
    run = on_host(loop.start, setup, np.int32(0), np.int32(0), None)
    return State(setup, run, on_host(proposed, setup, run), np.False_, narrow_box)


def _told_points(state: State, points: Any) -> np.ndarray:
    """The flat points of a `tell`; by default those of the last `ask`."""
    setup = state.setup
    if points is None:
        assert state.ledger is not None
        out, count = state.ledger.points, state.ledger.last_asked
        if count > len(out):
            raise ValueError("some points of the last ask have been told; name the rest in points=")
        return out[len(out) - count :]
    flat = read_points(points, setup.layout, state.codec, "points")
    box = jax.device_get(setup.box)
    flat = flat.astype(box.dtype)
    for row, index in np.argwhere(~box.allows(flat.T).T)[:1]:
        raise ValueError(
            f"points has {setup.layout.describe(index)} = {flat[row, index]}, which its bounds "
            "do not allow"
        )
    return flat


def _with_sizes(state: State, evaluation: Evaluation, traced: bool) -> State:
    """The first values show how many constraints there are, unless the state may not change."""
    known, told = state.setup.sizes, evaluation.sizes
    if known.outline is not None and told != known:
        raise ValueError(
            f"tell must get {known.inequalities} constraints and {known.equalities} equalities at "
            f"every step, not {told.inequalities} and {told.equalities}"
        )
    if told != known and not traced and not state.run.tally.nfev:
        return ledger.with_setup(state, _sized(state.setup, evaluation))
    if told.equalities and "equalities" not in state.setup.shows:
        raise ValueError(
            "for equalities under jit, pass init constrained=(inequalities, equalities)"
        )
    return state


def _with_tolerance(setup: Setup, equalities: Any, xp: Any) -> Setup:
    if equalities is None or not equalities.size:
        return setup
    with np.errstate(invalid="ignore"):
        found = equality_tolerances(
            [Constraint(np.zeros(1), np.zeros(1))], [equalities.T], None, xp
        )
    return setup.replace(
        tolerance=xp.where(xp.isnan(setup.tolerance), found, setup.tolerance).astype(
            setup.box.dtype
        )
    )


def _table(values: Any, name: str, count: int) -> Any:
    if values is None:
        return None
    if any(np.result_type(leaf) == np.bool_ for leaf in jax.tree.leaves(values)):
        raise TypeError(f"{name} must be numbers that say how far each holds or fails, not bool")
    values = as_numbers(values, name)
    values = values[:, None] if values.ndim == 1 else values
    return _shaped(values, name, (count, *values.shape[1:2]))


def _evaluation(values: Any, inequalities: Any, equalities: Any) -> Evaluation:
    """`Result.constraints` is then a vector, or a list of two if both kinds are told."""
    told = {
        low: table for low, table in ((-np.inf, inequalities), (0, equalities)) if table is not None
    }
    kinds = [
        Constraint(np.array([low], float), np.zeros(1), is_listed=len(told) > 1) for low in told
    ]
    forms = [np.zeros(table.shape[1], bool) for table in told.values()]
    return Evaluation(values, **constraint_fields(kinds, list(told.values()), forms))


def _sized(setup: Setup, evaluation: Evaluation) -> Setup:
    """A tolerance of NaN is set by the first values."""
    count, tolerance = evaluation.sizes.equalities, setup.tolerance
    if count:
        tolerance = np.ones((count, 1), setup.box.dtype) * (
            np.nan if tolerance is None else tolerance
        )
        tolerance = tolerance.astype(setup.box.dtype)
    setup = setup.replace(tolerance=tolerance if count else None)
    return setup.sized(evaluation.sizes).showing(equalities=count > 0)


def _snapped(setup: Setup, points: jax.Array) -> jax.Array:
    return setup.box.snap(points).T


def _told(setup: Setup, run: Run, pending: Batch, evaluation: Evaluation) -> tuple[Run, Any]:
    """The search after its step, and the equalities' tolerance, which the first values may set."""
    evaluation = jax.tree.map(lambda leaf: leaf.astype(setup.box.dtype), evaluation)
    if evaluation.equalities is not None:
        setup = _with_tolerance(setup, jnp.where(pending.live, evaluation.equalities, jnp.nan), jnp)
    return select(
        run.tally.status != 0, run, loop.absorb(setup, run, pending, evaluation)[0]
    ), setup.tolerance


def _shaped(values: Any, name: str, shape: tuple[int, ...]) -> Any:
    array = as_numbers(values, name)
    if array.shape != shape:
        raise ValueError(
            f"{name} must have shape {shape} for the points from ask, not {array.shape}"
        )
    return array


def _is_traced(state: State) -> bool:
    return is_traced(state) or is_staging()


def _narrowed(box: Box) -> Box:
    least, most = np.asarray(box.least), np.asarray(box.most)
    whole = np.zeros(least.shape, bool) if box.integral is None else box.integral
    wrecked = np.any(precision_faults(least, most, whole, np.float32, may_be_open=True), axis=0)
    # NaN limits mark the search as invalid, should it ever be rounded to float32.
    least, most = round_inward(np.where(wrecked, np.nan, least), most, np.float32)
    return box.replace(least=least, most=most)


def _checked(state: State, traced: bool, loose: bool = False) -> State:
    """The state, with a shrunken box if JAX has rounded it to float32 or is about to."""
    if not isinstance(state, State):
        raise TypeError(f"state must come from init, ask or tell, not be a {type(state).__name__}")
    if np.ndim(state.asked):
        raise ValueError("state holds a batch of searches; call this under jax.vmap")
    if traced and (loose or state.ledger is not None):
        raise ValueError("n and points keep their account in Python, so they cannot run under jit")
    dtype = precision.jax_dtype() if traced else state.setup.box.dtype
    if state.narrow_box is None or dtype == np.float64:
        return state
    return run_compiled(_with_narrow_box, state).replace(asked=state.asked)


def _with_narrow_box(state: State) -> State:
    assert state.narrow_box is not None
    box, x0, tally = state.narrow_box, state.setup.x0, state.run.tally
    setup = state.setup.replace(box=box, x0=x0 if x0 is None else jnp.clip(x0, box.least, box.most))
    tally = tally.replace(best_x=jnp.clip(tally.best_x, box.least, box.most))
    run = loop.reopen(setup, state.run.replace(tally=tally))
    pending = state.pending.replace(
        points=jnp.clip(state.pending.points, box.lower, box.upper),
        live=state.live & (run.tally.status == 0),
    )
    return state.replace(setup=setup, run=run, pending=pending)
