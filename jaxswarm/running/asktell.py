"""Searches whose points the caller evaluates: by hand, on a queue, or in a loop of their own."""

from __future__ import annotations

from collections.abc import Callable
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
from jaxswarm.running import loop
from jaxswarm.running.conclusion import conclude
from jaxswarm.running.options import Options, shows_options
from jaxswarm.running.programs import run_compiled
from jaxswarm.running.result import Result
from jaxswarm.running.setup import make_setup
from jaxswarm.running.state import Setup, State
from jaxswarm.running.steppers import scatter


@shows_options
def init(bounds: Any, *, constrained: bool | tuple[int, int] = False, **options: Any) -> State:
    """Starts a search for `ask` and `tell`. The keywords are those of `minimize`.

    With `constrained=True`, `tell` takes the constraints' values too. Under `jit`, give the
    numbers of inequalities and equalities instead, so that the search can model each. Python or NumPy bounds give
    a float64 search on the CPU; JAX arrays, or an enclosing `jit`, follow JAX's precision.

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
    dtype = precision.candidates(read.dtype, in_jax)[0]
    setup = make_setup(read_bounds(bounds), read, dtype)[0].showing(
        constraints=bool(constrained), unsized=bool(constrained)
    )
    if (tolerance := read_tolerance(read.equality_tolerance)) is not None:
        setup = setup.replace(tolerance=tolerance.astype(dtype))
    if isinstance(constrained, tuple):
        if len(constrained) != 2 or not all(isinstance(n, int) and n >= 0 for n in constrained):
            raise ValueError(
                f"constrained must be True or (inequalities, equalities), not {constrained}"
            )
        setup = _sized(
            setup, _evaluation(np.zeros(1), *(np.zeros((1, n)) if n else None for n in constrained))
        )
    return _call(first_state, setup, None if in_jax or dtype != FLOAT64 else _narrowed(setup.box))


def ask(state: State) -> tuple[Any, State]:
    """The points to evaluate, along a first axis, and the state to `tell` their values to.

    Only the live points come back; under `jit` all do, and `state.live` marks those that count.
    Asking again gives the same points. A finished search has none.
    """
    traced = _is_traced(state)
    state = _checked(state, traced)
    points = _call(_snapped, state.setup, state.pending.points)
    asked: Any = jnp.ones((), bool) if traced else np.True_
    if not traced:
        points = np.asarray(points)[np.asarray(state.live)]
    return state.setup.layout.unflatten(points), state.replace(asked=asked)


def tell(
    state: State,
    values: Any,
    *,
    constraints: Any = None,
    equalities: Any = None,
    features: Any = None,
) -> State:
    """Gives the search one value for each point from `ask`, in order. NaN marks a failure.

    Args:
        constraints: For a constrained search, shape (points,) or (points, m); <= 0 is feasible.
        equalities: The same, for values that must be within `equality_tolerance` of 0.
        features: For a policy with `n_features`, shape (points, n_features, dimension).
    """
    traced = _is_traced(state) or is_traced((values, constraints, equalities, features))
    state = _checked(state, traced)
    setup = state.setup
    if not is_traced(state.asked) and not state.asked:
        raise ValueError("tell needs the state that ask returned: points, state = ask(state)")
    # A compiled `ask` gave every column, even if this `tell` is not compiled.
    padded = traced or (isinstance(state.asked, jax.Array) and np.size(values) == state.live.size)
    count = setup.policy.n_points if padded else int(np.sum(state.live))
    if (constraints is None and equalities is None) == setup.constrained:
        raise ValueError(
            "pass constraints= or equalities= to tell if and only if init had constrained=True"
        )
    if (features is None) == bool(setup.policy.feature_count):
        raise ValueError("pass features= to tell if and only if the policy has n_features")
    values = _shaped(values, "values", (count,))
    constraints, equalities = (
        _table(constraints, "constraints", count),
        _table(equalities, "equalities", count),
    )
    if features is not None:
        shape = (count, setup.policy.feature_count, setup.box.dimension)
        features = _shaped(features, "features", shape).transpose(1, 2, 0)
    evaluation = _evaluation(values, constraints, equalities).replace(features=features)
    if setup.sizes.outline is not None and evaluation.sizes != setup.sizes:
        raise ValueError(
            f"tell must get {setup.sizes.inequalities} constraints and {setup.sizes.equalities} "
            f"equalities at every step, not {evaluation.sizes.inequalities} and {evaluation.sizes.equalities}"
        )
    if evaluation.sizes != setup.sizes and not traced and not state.run.tally.nfev:
        state = _call(_regrown, _sized(setup, evaluation), state)
    elif equalities is not None and "equalities" not in setup.shows:
        raise ValueError(
            "for equalities under jit, pass init constrained=(inequalities, equalities)"
        )
    if not padded:
        evaluation = scatter(evaluation, np.asarray(state.live), setup.box.dtype)
    return _call(_told, state, evaluation)


def result(state: State) -> Result:
    """The result so far of an ask/tell search."""
    state = _checked(state, _is_traced(state))
    return _call(conclude, state.setup, state.run).trimmed()


def first_state(setup: Setup, narrow_box: Box | None) -> State:
    run = loop.start(setup)
    return State(setup, run, loop.propose(setup, run), jnp.zeros((), bool), narrow_box)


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


def _regrown(setup: Setup, state: State) -> State:
    """A search that has been told nothing, begun again with the same points."""
    new = first_state(setup, state.narrow_box)
    return new.replace(pending=new.pending.replace(points=state.pending.points), asked=state.asked)


def _snapped(setup: Setup, points: jax.Array) -> jax.Array:
    return setup.box.snap(points).T


def _told(state: State, evaluation: Evaluation) -> State:
    setup = state.setup
    evaluation = jax.tree.map(lambda leaf: leaf.astype(setup.box.dtype), evaluation)
    if evaluation.equalities is not None:
        samples = jnp.where(state.live, evaluation.equalities, jnp.nan).T
        found = equality_tolerances([Constraint(np.zeros(1), np.zeros(1))], [samples], None, jnp)
        setup = setup.replace(
            tolerance=jnp.where(jnp.isnan(setup.tolerance), found, setup.tolerance)
        )  # type: ignore[arg-type]
    run, _ = loop.absorb(setup, state.run, state.pending, evaluation)
    run = select(state.done, state.run, run)
    return state.replace(
        setup=setup, run=run, pending=loop.propose(setup, run), asked=jnp.zeros((), bool)
    )


def _shaped(values: Any, name: str, shape: tuple[int, ...]) -> Any:
    array = as_numbers(values, name)
    if array.shape != shape:
        raise ValueError(
            f"{name} must have shape {shape} for the points from ask, not {array.shape}"
        )
    return array


def _is_traced(state: State) -> bool:
    return is_traced(state) or is_staging()


def _call(function: Callable[..., Any], *inputs: Any) -> Any:
    """Runs a step; a float64 state stays NumPy, where no JAX setting can round it."""
    first = inputs[0]
    box = (first.setup if isinstance(first, State) else first).box
    in_numpy = isinstance(box.least, np.ndarray) and box.dtype == np.float64
    if in_numpy and not is_traced(inputs) and not is_staging():
        with precision.computing_in(FLOAT64, precision.host_device(), before=False, after=False):
            return precision.to_numpy(run_compiled(function, *inputs))
    return run_compiled(function, *inputs)


def _narrowed(box: Box) -> Box:
    least, most = np.asarray(box.least), np.asarray(box.most)
    whole = np.zeros(least.shape, bool) if box.integral is None else box.integral
    wrecked = np.any(precision_faults(least, most, whole, np.float32, may_be_open=True), axis=0)
    # NaN limits mark the search as invalid, should it ever be rounded to float32.
    least, most = round_inward(np.where(wrecked, np.nan, least), most, np.float32)
    return box.replace(least=least, most=most)


def _checked(state: State, traced: bool) -> State:
    """The state, with a shrunken box if JAX has rounded it to float32 or is about to."""
    if not isinstance(state, State):
        raise TypeError(f"state must come from init, ask or tell, not be a {type(state).__name__}")
    if np.ndim(state.asked):
        raise ValueError("state holds a batch of searches; call this under jax.vmap")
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
