"""Checks a call's options and turns them into the inputs of the loop."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxswarm.core.box import Box
from jaxswarm.core.policy import Policy
from jaxswarm.problem.arguments import Arguments, read_arguments
from jaxswarm.problem.bounds import make_box, read_bounds, round_up
from jaxswarm.problem.constraints import read_constraints
from jaxswarm.problem.layout import Layout, as_numbers, is_key, is_traced
from jaxswarm.problem.traced import Functions, TracedObjective, trace_objective
from jaxswarm.running.policy_files import resolve_policy
from jaxswarm.running.programs import is_staging, working_dtype
from jaxswarm.running.state import Setup

MOST_EVALS = 2_000_000_000
MOST_HISTORY = 1_000_000
_DEFAULT_HISTORY = 10_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `minimize`, which documents them."""

    policy: Any = None
    args: Any = ()
    seed: Any = 0
    max_evals: Any = None
    target: Any = None
    patience: Any = None
    x0: Any = None
    integrality: Any = None
    periodic: Any = None
    constraints: Any = None
    features: Callable[..., Any] | None = None
    gradient: bool | str = "auto"
    jit: bool = True
    workers: Any = None
    vectorized: bool = False
    callback: Callable[..., Any] | None = None
    progress: bool = False
    history: bool | int = False
    checkpoint: Any = None
    resume: bool = False


@dataclasses.dataclass(frozen=True)
class Job:
    """A checked call. `objective` is None with jit=False."""

    options: Options
    setup: Setup
    functions: Functions
    arguments: Arguments
    objective: TracedObjective | None
    traced: bool  # Whether it runs inside one of the user's JAX transformations.


def make_job(fun: Callable[..., Any], bounds: Any, options: Options, in_axes: Any = None) -> Job:
    _check_modes(fun, options)
    dtype = working_dtype() if options.jit else np.dtype(np.float64)
    setup = make_setup(read_bounds(bounds), options, dtype)
    policy, layout = setup.policy, setup.layout
    if (options.features is None) != (policy.feature_count == 0):
        raise ValueError(
            f"this policy reads {policy.feature_count} features; pass features= if and only if "
            "the policy has n_features"
        )
    constraints = read_constraints(options.constraints, layout.dimension)
    if len(layout.shapes) > 1 and any(c.matrix is not None for c in constraints):
        # JAX sorts a dict's keys, so the columns would silently meet the wrong variables.
        raise ValueError(
            "constraints: a LinearConstraint's columns have no order when the bounds are a dict "
            "or other pytree; write the constraint as a function"
        )
    functions = Functions(fun, constraints, options.features, policy.feature_count, layout)
    arguments = read_arguments(options.args, in_axes, dtype if options.jit else None)
    objective = None
    if options.jit:
        gradient = policy.uses_gradient and options.gradient
        objective = trace_objective(functions, arguments, dtype, gradient)
    setup = setup.replace(
        constrained=bool(constraints),
        has_equality=any(constraint.has_equality for constraint in constraints),
        has_gradient=objective is not None and objective.differentiated is not None,
    )
    traced = is_traced((setup, objective, arguments.data, arguments.rows)) or is_staging()
    if traced:
        refuse_python_options(options)
    return Job(options, setup, functions, arguments, objective, traced)


def refuse_python_options(options: Options) -> None:
    """For a call inside one of the user's JAX transformations."""
    given = [name for name in ("callback", "progress", "checkpoint") if getattr(options, name)]
    for name in given if options.jit else ["jit=False"]:
        raise ValueError(f"{name} needs Python, so it cannot run inside jax.jit or vmap")


def _check_modes(fun: Any, options: Options) -> None:
    if not callable(fun):
        raise TypeError(f"fun must be a function of one point, not {type(fun).__name__}")
    for name in ("callback", "features"):
        if getattr(options, name) is not None and not callable(getattr(options, name)):
            raise TypeError(f"{name} must be a function")
    if options.gradient != "auto" and not isinstance(options.gradient, bool):
        raise ValueError(f"gradient must be 'auto', True or False, not {options.gradient!r}")
    parallel = options.workers not in (None, 1)
    for wrong, complaint in (
        (options.jit and parallel, "workers call fun from Python; pass jit=False too"),
        (options.jit and options.vectorized, "vectorized needs jit=False; JAX vectorises itself"),
        (parallel and options.vectorized, "pass workers or vectorized=True, not both"),
        (not options.jit and options.gradient is True, "gradient=True needs JAX; drop jit=False"),
        (options.resume and options.checkpoint is None, "resume=True needs a checkpoint path"),
    ):
        if wrong:
            raise ValueError(complaint)


def make_setup(limits: tuple[Layout, Any, Any], options: Options, dtype: np.dtype) -> Setup:
    """Everything but the user's functions. Concrete inputs become NumPy arrays."""
    layout, lower, upper = limits
    box = make_box(layout, lower, upper, options.integrality, options.periodic, dtype)
    default_evals = min(1000 * max(layout.dimension, 2), MOST_EVALS)
    max_evals = read_count(options.max_evals, "max_evals", default_evals)
    known_evals = None if is_traced(max_evals) else int(max_evals)
    policy = prepare_policy(options.policy, layout.dimension, known_evals or default_evals, dtype)
    x0 = None if options.x0 is None else _read_starts(options.x0, limits, box)
    if x0 is not None and known_evals is not None and x0.shape[1] > known_evals:
        raise ValueError(f"x0 holds {x0.shape[1]} points, more than max_evals={known_evals}")
    history_size, stride = _history_grid(options.history, max_evals, policy.n_points)
    seed, valid = read_seed(options.seed)
    return Setup(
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
    )


def prepare_policy(policy: Any, dimension: int, max_evals: int, dtype: np.dtype) -> Policy:
    """The policy with its sizes set and its Python numbers as arrays of the search's type."""

    def as_array(leaf: Any) -> Any:
        array = leaf if is_traced(leaf) else np.asarray(leaf)
        if not is_traced(leaf) and (array.dtype.kind not in "biuf" or np.isnan(array).any()):
            raise ValueError(f"policy: its settings and weights must be numbers, not {leaf!r}")
        # A Python int is a coefficient, as in `inertia=1`. Weights stay float32.
        return array.astype(dtype) if type(leaf) is int or array.dtype == np.float64 else array

    return jax.tree.map(as_array, resolve_policy(policy).prepare(dimension, max_evals))


def read_count(value: Any, name: str, default: int, most: int = MOST_EVALS) -> Any:
    """A positive int32. Whole floats such as 1e5 are welcome."""
    if value is None:
        return np.int32(default)
    if is_traced(value):
        if np.shape(value):
            raise ValueError(f"{name} must be one number, not shape {np.shape(value)}")
        return jnp.asarray(value, jnp.int32)
    number = as_numbers(value, name)
    if isinstance(value, bool) or number.ndim or not 1 <= number <= most or number % 1:
        raise ValueError(f"{name} must be a whole number from 1 to {most:,}, not {value!r}")
    return np.int32(number)


def read_seed(seed: Any) -> tuple[Any, Any]:
    """The two 32-bit words of a seed, and whether it is valid."""
    if is_key(seed):
        seed = jax.random.key_data(seed)
    if getattr(seed, "shape", None) == (2,) and seed.dtype == np.uint32:
        return (seed if is_traced(seed) else np.asarray(seed)), np.True_
    whole = getattr(seed, "shape", None) == () and seed.dtype.kind in "iu"
    if whole and is_traced(seed):
        high = seed >> 32 if seed.dtype.itemsize == 8 else jnp.zeros_like(seed)
        return jnp.stack([high, seed]).astype(np.uint32), seed >= 0
    if not (whole or isinstance(seed, numbers.Integral)):
        raise TypeError(f"seed must be one integer or one default JAX key, not {seed!r}")
    if not 0 <= int(seed) < 2**64:
        raise ValueError(f"seed must be from 0 to 2**64 - 1, not {seed}")
    return np.array(divmod(int(seed), 2**32), np.uint32), np.True_


def _read_target(target: Any, dtype: np.dtype) -> Any:
    value = as_numbers(-np.inf if target is None else target, "target")
    if value.ndim or (not is_traced(value) and np.isnan(value)):
        raise ValueError(f"target must be one number, not {target!r}")
    return value.astype(dtype) if is_traced(value) else -round_up(-value, dtype)


def _read_starts(x0: Any, limits: tuple[Layout, Any, Any], box: Box) -> Any:
    layout, lower, upper = limits
    points = layout.flatten_points(x0, "x0")
    if is_traced((points, lower)):
        starts = points.T.astype(box.dtype)
        # A start on a wall as the user wrote it may lie one rounding outside the box.
        inside = jnp.clip(starts, box.least, box.most)
        near = abs(starts - inside) <= 2 * float(np.finfo(box.dtype).eps) * abs(inside)
        return jnp.where(near, inside, starts)
    # A float32 result may rest on a fixed variable's limit as float32 rounds it.
    inside = ((lower <= points) & (points <= upper)) | (points == box.least.T)
    whole = True if box.integral is None else ~box.integral.T | (points == np.round(points))
    for row, index in np.argwhere(~(inside & whole))[:1]:
        raise ValueError(
            f"x0 has {layout.describe(index)} = {points[row, index]}, which must be "
            f"{'inside' if not inside[row, index] else 'a whole number in'} its bounds "
            f"({lower[index]}, {upper[index]})"
        )
    return np.clip(points.T.astype(box.dtype), box.least, box.most)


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
