"""Turns a call's options into the inputs of the loop."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxswarm.core.box import Box
from jaxswarm.core.policy import FEW_VARIABLES, SLOPES, Policy
from jaxswarm.files.policies import resolve_policy
from jaxswarm.moves import model
from jaxswarm.problem.bounds import Limits
from jaxswarm.problem.boxes import make_box
from jaxswarm.problem.layout import as_numbers, is_traced
from jaxswarm.problem.precision import round_up
from jaxswarm.problem.variables import read_points
from jaxswarm.running.options import MOST_EVALS, Options, read_count, read_seed
from jaxswarm.running.state import Known, Row, Setup

MOST_HISTORY, MOST_MINIMA = 1_000_000, 1000
_EVALS, _FIT_EVALS = 1000, 4000  # The default budget for each variable.
_DEAR_EVALS, _DEAR_RANGE = 100, (500, 1200)  # For each variable, and the least and most in all.
MOST_RECORDED = 10_000_000
_DEFAULT_HISTORY = 10_000


def make_setup(limits: Limits, options: Options, dtype: np.dtype) -> tuple[Setup, Row]:
    """Everything but the user's functions, for the first row; and what each row has of its own.

    Concrete inputs become NumPy arrays.
    """
    layout, skipped = limits.layout, options.skipped
    limits = limits._replace(
        lower=_without_skipped(limits.lower, 2, skipped),
        upper=_without_skipped(limits.upper, 2, skipped),
    )
    box = make_box(limits, options.integrality, options.periodic, dtype, options.x0 is not None)
    stops_itself = options.loss is not None and options.agreement is not None
    default_evals = min(
        (_FIT_EVALS if stops_itself else _EVALS) * max(layout.dimension, 2), MOST_EVALS
    )
    max_evals = read_count(options.max_evals, "max_evals", default_evals) - options.reserved_evals
    known_evals = None if is_traced(max_evals) else int(max_evals)
    if known_evals is not None and known_evals < 1:
        raise ValueError(
            f"max_evals must be above the {options.reserved_evals} evaluations that the errors of "
            "this fit take"
        )
    policy = prepare_policy(options.policy, layout.dimension, known_evals or default_evals, dtype)
    x0 = _read_starts(options, limits, box)
    if x0 is not None and known_evals is not None and x0.shape[-1] > known_evals:
        raise ValueError(f"x0 holds {x0.shape[-1]} points, more than max_evals={known_evals}")
    own = [
        array if array is not None and array.ndim == 3 else None
        for array in (box.least, box.most, x0)
    ]
    rows = Row._make([*own, None if skipped is None else ~skipped])
    history_size, stride = _history_grid(options.history, max_evals, policy.n_points)
    seed, valid = read_seed(options.seed)
    agreement, n_minima = _read_basins(options, policy)
    setup = Setup(
        policy=policy,
        box=box,
        seed=seed,
        x0=x0,
        max_evals=max_evals,
        target=_read_target(options.target, dtype),
        patience=read_count(options.patience, "patience", np.iinfo(np.int32).max),
        valid=valid,
        history_stride=stride,
        layout=layout,
        history_size=history_size,
        agreement=agreement,
        n_minima=n_minima,
        logarithmic=None if limits.logarithmic is None else limits.logarithmic[:, None],
        is_open=limits.is_open and x0 is not None,
    )
    shown = {
        "integers": box.integral is not None,
        "many integers": box.integral is not None and bool(box.integral.mean() >= 1 / 3),
        "few variables": layout.dimension <= FEW_VARIABLES,
    }
    first = jax.tree.map(lambda leaf: leaf[0], rows._replace(valid=None))
    return setup.of_row(first).showing(**shown), rows


def completed(setup: Setup, options: Options, known: Known | None) -> Setup:
    """The setup, once it has all that the functions show."""
    if options.record and (is_traced(setup.max_evals) or setup.max_evals > MOST_RECORDED):
        raise ValueError(f"record=True needs a concrete max_evals of at most {MOST_RECORDED:,}")
    setup = setup.replace(known=known)
    setup = setup.replace(record_size=int(setup.max_evals) + setup.n_known if options.record else 0)
    needs_descents = options.loss or setup.n_minima or setup.agreement is not None
    if needs_descents or not _is_dear(setup):
        return setup
    return setup.showing(
        dear=True, **{"wide steps": resolve_policy(options.policy).n_particles is not None}
    )


def _is_dear(setup: Setup) -> bool:
    """Whether the budget is small, and neither slopes nor residuals offer a quicker way down."""
    dimension, knows_the_way = setup.box.dimension, setup.shows & {*SLOPES, "residuals"}
    if not setup.policy.makes_use_of("dear"):
        return False
    if is_traced(setup.max_evals) or dimension > model.MOST_DIMENSIONS or knows_the_way:
        return False
    return bool(setup.max_evals <= most_dear_evals(dimension))


def most_dear_evals(dimension: int) -> int:
    """The largest budget that counts as small."""
    return int(np.clip(_DEAR_EVALS * dimension, *_DEAR_RANGE))


def _without_skipped(rows: Any, rank: int, skipped: Any) -> Any:
    """Limits and starts that were worked out from no readings give way to another row's."""
    if (
        skipped is None
        or is_traced((rows, skipped))
        or rows.ndim < rank
        or len(rows) != len(skipped)
    ):
        return rows
    return (
        rows[np.where(skipped, skipped.argmin(), np.arange(len(rows)))] if skipped.any() else rows
    )


def _read_basins(options: Options, policy: Policy) -> tuple[Any, int]:
    """The `agreement` and `n_minima` of a setup."""
    agreement = options.agreement
    by_itself = isinstance(agreement, str) and agreement == "auto" and options.loss is not None
    for name, given in ("agreement", None if by_itself else agreement), ("minima", options.minima):
        if given is not None and not policy.keeps_minima:
            raise ValueError(f"{name} needs a Portfolio, not {type(policy).__name__}")
    if is_traced(options.minima):
        raise TypeError("minima fixes the shape of the result, so it cannot be traced")
    n_minima = int(read_count(options.minima, "minima", 0, MOST_MINIMA))
    if by_itself:  # Being sure of the best minimum is no reason to stop looking for the others.
        return np.int32(0) if policy.keeps_minima and n_minima <= 1 else None, n_minima
    return None if agreement is None else read_count(agreement, "agreement", 0), n_minima


def prepare_policy(policy: Any, dimension: int, max_evals: int, dtype: np.dtype) -> Policy:
    """The policy with its sizes set and its Python numbers as arrays of the search's type."""

    def as_array(leaf: Any) -> Any:
        array = leaf if is_traced(leaf) else np.asarray(leaf)
        if not is_traced(leaf) and (array.dtype.kind not in "biuf" or np.isnan(array).any()):
            raise ValueError(f"policy: its settings and weights must be numbers, not {leaf!r}")
        # A Python int is a coefficient, as in `inertia=1`. Weights stay float32.
        return array.astype(dtype) if type(leaf) is int or array.dtype == np.float64 else array

    return jax.tree.map(as_array, resolve_policy(policy).prepare(dimension, max_evals))


def sized_like(policy: Any, prepared: Policy) -> Policy:
    """The policy with the sizes that it leaves open taken from a prepared one of its class."""
    given = resolve_policy(policy)
    if type(given) is not type(prepared):
        return given
    sizes = {
        field.name: getattr(prepared, field.name)
        for field in dataclasses.fields(given)
        if not field.metadata.get("pytree_node", True) and getattr(given, field.name) is None
    }
    return given.replace(**sizes)


def _read_target(target: Any, dtype: np.dtype) -> Any:
    value = as_numbers(-np.inf if target is None else target, "target")
    if value.ndim or (not is_traced(value) and np.isnan(value)):
        raise ValueError(f"target must be one number, not {target!r}")
    return value.astype(dtype) if is_traced(value) else -round_up(-value, dtype)


def _read_starts(options: Options, limits: Limits, box: Box) -> Any:
    """Shape (dimension, starts), after a first axis of rows if `x0` or the bounds have one."""
    layout, axes = limits.layout, options.mapped_x0_axes
    if options.x0 is None:
        if axes is not None:
            raise ValueError("x0_axes needs x0")
        return None
    points = read_points(options.x0, layout, limits.codec, "x0", axes)
    points = _without_skipped(points, 3, options.skipped)
    points, lower, upper = points.swapaxes(-1, -2), limits.lower[..., None], limits.upper[..., None]
    if points.ndim == lower.ndim == 3 and len(points) != len(lower):
        raise ValueError(f"x0 has {len(points)} rows, but bounds has {len(lower)}")
    if is_traced((points, lower)):
        starts = points.astype(box.dtype)
        # A start on a wall as the user wrote it may lie one rounding outside the box.
        inside = jnp.clip(starts, box.least, box.most)
        near = abs(starts - inside) <= 2 * float(np.finfo(box.dtype).eps) * abs(inside)
        return jnp.where(near, inside, starts)
    # A float32 result may rest on a fixed variable's limit as float32 rounds it.
    inside = (((lower <= points) & (points <= upper)) | (points == box.least)) & np.isfinite(points)
    whole = True if box.integral is None else ~box.integral | (points == np.round(points))
    for place in map(tuple, np.argwhere(~(inside & whole))[:1]):
        value, low, high = (array[place] for array in np.broadcast_arrays(points, lower, upper))
        row = f" in row {place[0]}" * (len(place) > 2)
        raise ValueError(
            f"x0 has {layout.describe(place[-2])} = {value}{row}, "
            f"which must be {'a whole number in' if inside[place] else 'inside'} its bounds "
            f"({low}, {high})"
        )
    return np.clip(points.astype(box.dtype), box.least, box.most)


def _history_grid(history: Any, max_evals: Any, per_step: int) -> tuple[int, Any]:
    is_switch = history is None or isinstance(history, bool | np.bool_)
    if is_switch and not history:
        return 0, np.int32(1)
    if is_traced(history):
        raise TypeError("history fixes the shape of the result, so it cannot be traced")
    if not is_switch:
        size = int(read_count(history, "history", 0, MOST_HISTORY))
        return size, (max_evals - 1) // size + 1
    if is_traced(max_evals):
        raise ValueError("history=True needs a concrete max_evals; give a number of entries")
    stride = per_step * -(-int(max_evals) // (per_step * _DEFAULT_HISTORY))
    return -(-int(max_evals) // stride), np.int32(stride)
