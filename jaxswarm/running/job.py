"""A checked call: its precision, its setup and its traced functions."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxswarm.core.evaluation import Evaluation
from jaxswarm.problem import crosscheck, precision
from jaxswarm.problem.arguments import Arguments, read_arguments
from jaxswarm.problem.bounds import read_bounds
from jaxswarm.problem.constraints import (
    TOLERANCE_SAMPLES,
    Constraint,
    equality_tolerances,
    read_constraints,
    read_tolerance,
    signed,
)
from jaxswarm.problem.functions import Functions
from jaxswarm.problem.layout import is_traced
from jaxswarm.problem.program import Program
from jaxswarm.problem.python import PythonObjective
from jaxswarm.problem.traced import (
    TracedObjective,
    constraint_values,
    trace_equalities,
    trace_objective,
)
from jaxswarm.problem.workers import open_workers
from jaxswarm.running.conclusion import presented
from jaxswarm.running.known import read_known
from jaxswarm.running.options import Options
from jaxswarm.running.programs import run_compiled
from jaxswarm.running.projection import planes_of
from jaxswarm.running.records import Notes
from jaxswarm.running.result import Result
from jaxswarm.running.setup import completed, make_setup
from jaxswarm.running.state import Row, Setup

_TWO_WIDTHS = (
    ("float32", "float64"),
    ("int32", "int64"),
    ("complex64", "complex128"),
    ("f32", "f64"),
)


@dataclasses.dataclass(frozen=True)
class Job:
    """`objective` is None with jit=False."""

    options: Options
    setup: Setup  # Of the first row.
    rows: Row
    functions: Functions
    arguments: Arguments
    objective: TracedObjective | None
    traced: bool  # Whether it runs inside one of the user's JAX transformations.
    as_jax: bool = False  # Whether its results are JAX arrays.
    deadline: float = np.inf  # By `time.monotonic`.

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """JAX's settings for this job, and the cure for an error that a callback raises."""
        try:
            device = None if self.options.jit else precision.host_device()
            in_python = not self.options.jit or self.options.callback is not None
            with precision.computing_in(
                self.setup.box.dtype, device, before=False, after=in_python
            ):
                yield
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if "\nKeyboardInterrupt" in str(error):  # Ctrl-C landed in a host callback.
                raise KeyboardInterrupt from None
            if "throw=False" in str(error) or "equinox" in str(error).lower():
                raise ValueError(
                    "a solver inside fun raised an error at one of the points tried. Pass "
                    "throw=False to it (as to diffrax.diffeqsolve), so that it returns a value "
                    "that is not finite there, which ranks last"
                ) from error
            raise

    @property
    def n_rows(self) -> int | None:
        return next(map(len, jax.tree.leaves((self.arguments.rows, self.rows))), None)

    def rows_at(self, index: Any) -> Row:
        return jax.tree.map(lambda leaf: leaf[index], self.rows)

    def setup_of(self, row: Any) -> Setup:
        return self.setup.of_row(self.rows_at(row))

    def delivered(self, tree: Any) -> Any:
        return jax.device_put(tree) if self.as_jax else precision.to_numpy(tree)

    def presented(self, result: Result, notes: Sequence[Notes] = ()) -> Result:
        return presented(result, self.setup.policy, self.functions.codec, notes)

    def evaluate(self, points: np.ndarray, row: int = 0) -> Evaluation:
        """The functions at some columns, outside any search."""
        if self.objective is None:
            # A simulator may run only on an executor's machines. A pool is not worth starting.
            executor = self.options.workers if hasattr(self.options.workers, "submit") else None
            keys = np.zeros((points.shape[1], 2), np.uint32) if self.functions.takes_key else None
            with self.python_objective(workers=executor) as objective:
                return objective.evaluate(points.T, self.arguments.of_row(row), {}, keys=keys)
        data = {index: rows[row] for index, rows in self.arguments.rows.items()}
        return jax.device_get(run_compiled(_evaluate, self.objective.without_slopes, data, points))

    @contextlib.contextmanager
    def python_objective(self, workers: Any, after_call: Any = None) -> Iterator[PythonObjective]:
        options, x64 = self.options, self.setup.box.dtype == precision.FLOAT64
        with open_workers(workers, x64, options.eval_timeout) as opened:
            yield PythonObjective(
                self.functions, opened, options.vectorized, after_call, options.caught
            )

    def constraint_values(self, constraints: Sequence[Constraint], points: np.ndarray) -> list[Any]:
        """What some constraints return at these columns, for the first row: a row for each."""
        arguments = self.arguments
        if self.objective is None:
            python = PythonObjective(self.functions, catch=self.options.caught)
            found = python.constraint_values(constraints, points.T, arguments.of_row(0), {})
            return [
                np.full((points.shape[1], 1), np.nan) if rows is None else rows for rows in found
            ]

        def at(by_name: bool, flat: jax.Array, arrays: Any) -> list[jax.Array]:
            args = arguments.rebuild(arrays, by_name)
            return constraint_values(constraints, flat, self.functions.point(flat), args)[0]

        inputs = points, arguments.data | {i: rows[0] for i, rows in arguments.rows.items()}
        try:
            return jax.device_get(
                jax.jit(jax.vmap(functools.partial(at, False), (1, None)))(*inputs)
            )
        except (TypeError, AttributeError, IndexError):
            return jax.device_get(
                jax.jit(jax.vmap(functools.partial(at, True), (1, None)))(*inputs)
            )

    def violations_at(self, points: np.ndarray) -> np.ndarray:
        constraints = self.functions.constraints
        sides = signed(constraints, self.constraint_values(constraints, points))
        evaluation = Evaluation(None, None, *(None if side is None else side.T for side in sides))
        return evaluation.violation(self.setup.tolerance, np)


def _unset(like: Any) -> np.ndarray:
    return np.full(like.shape, np.nan if like.dtype.kind in "fc" else 0, like.dtype)


def _evaluate(objective: TracedObjective, row: Any, points: jax.Array) -> Evaluation:
    return objective.evaluate(row, points, False)


def make_job(fun: Callable[..., Any], bounds: Any, options: Options) -> Job:
    """The job in the first precision that its functions can be traced in."""
    if not callable(fun):
        raise TypeError(f"fun must be a function of one point, not {type(fun).__name__}")
    options.check_modes()
    deadline = time.monotonic() + (options.max_time or np.inf)
    transformed = options.jit and precision.is_transformed()
    dtypes = precision.candidates(options.dtype, transformed, options.devices)
    errors: list[Exception] = []
    for dtype in dtypes if options.jit else dtypes[:1]:
        try:
            # `detach` forgets the conversions in a trace.
            with precision.computing_in(dtype, after=not options.jit):
                job = _job_in(dtype, fun, bounds, options)
            as_jax = transformed or (options.jit and dtype == precision.FLOAT32)
            return dataclasses.replace(job, as_jax=as_jax, deadline=deadline)
        except (TypeError, ValueError) as error:
            errors.append(error)
            if not _mixes_precisions(errors[0]):
                break
    # If float32 gets past the trace, what it refuses is the thing to mend.
    raise errors[-1] if not _mixes_precisions(errors[-1]) else errors[0]


def _mixes_precisions(error: BaseException) -> bool:
    """Whether it names a type in both widths, as JAX does of a carry or branches that differ."""
    ours = precision.FLOAT64_REMEDY in str(error)
    return not ours and any(all(name in str(error) for name in pair) for pair in _TWO_WIDTHS)


def _job_in(dtype: np.dtype, fun: Any, bounds: Any, options: Options) -> Job:
    limits = read_bounds(bounds, options.bounds_axes)
    setup, rows = make_setup(limits, options, dtype)
    functions = dataclasses.replace(_read_functions(fun, options, setup), codec=limits.codec)
    setup = setup.showing(
        key=functions.takes_key, repeats=not options.jit, loose=options.asynchronous
    )
    if options.noisy is True or (options.noisy == "auto" and functions.takes_key):
        setup = setup.with_noise()
    arguments = read_arguments(options.args, options.in_axes, dtype if options.jit else None)
    _check_rows(arguments, rows, setup, options)
    setup = setup.showing(
        constraints=bool(functions.constraints),
        equalities=bool(functions.with_equalities),
        unsized=bool(functions.constraints or functions.loss),
        guards=any(constraint.guards is not None for constraint in functions.constraints),
    ).replace(planes=planes_of(functions.constraints, setup.box))
    objective = None
    if options.jit:
        objective = trace_objective(functions, arguments, dtype)
        setup = setup.replace(extra=jax.tree.map(_unset, objective.shapes.extra))
        objective, setup = _with_slopes(
            objective, setup.sized(objective.shapes.sizes), options.gradient
        )
    traced = is_traced((setup, rows, objective, arguments.rows)) or precision.is_staging()
    if traced or is_traced(arguments.data):
        options.refuse_python()
    job = Job(options, setup, rows, functions, arguments, objective, traced)
    is_concrete = not is_traced((setup.box, setup.chart, objective, arguments.rows))
    if objective is not None and is_concrete and options.crosschecks:
        boxes = rows._replace(x0=rows.x0 if setup.is_open else None, valid=None)

        def points_of(row: int) -> np.ndarray:
            own = setup.of_row(jax.tree.map(lambda leaf: leaf[row], boxes))
            return np.asarray(own.spread_points(crosscheck.POINTS))

        with jax.core.eval_context():
            crosscheck.crosscheck(functions, arguments, objective, points_of, job.evaluate)
    job = dataclasses.replace(job, setup=setup.replace(tolerance=_tolerances(job)))
    if options.known is not None and job.n_rows is not None:
        raise ValueError("known has the values of one problem, so a batch with rows cannot take it")
    known = read_known(
        options.known, setup, limits.codec, job.violations_at if functions.constraints else None
    )
    return dataclasses.replace(job, setup=completed(job.setup, options, known))


def _check_rows(arguments: Arguments, rows: Row, setup: Setup, options: Options) -> None:
    named = {
        "bounds": rows.least,
        "x0": rows.x0,
        "the data": next(iter(arguments.rows.values()), None),
    }
    sizes = {name: len(array) for name, array in named.items() if array is not None}
    if len(set(sizes.values())) > 1:
        raise ValueError(f"the numbers of rows differ: {sizes}")
    n_starts = 0 if setup.x0 is None else setup.x0.shape[1]
    if isinstance(options.x0_axes, str) and n_starts > 1 and n_starts in sizes.values():
        raise ValueError(
            f"x0 holds {n_starts} starts for as many rows: pass x0_axes=0 to give each row its "
            "own, or x0_axes=None to give every row all of them"
        )


def _read_functions(fun: Any, options: Options, setup: Setup) -> Functions:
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
    return Functions(fun, constraints, options.features, policy.feature_count, layout, options.loss)


def _with_slopes(
    objective: TracedObjective, setup: Setup, gradient: bool | str
) -> tuple[TracedObjective, Setup]:
    subjects = {"constraint slopes": "constraints", "residual slopes": "residuals"}
    possible = {"gradient"} | {name for name, shown in subjects.items() if shown in setup.shows}
    wanted = (
        setup.policy.slopes(setup.shows | possible) & possible
        if gradient and "noise" not in setup.shows
        else frozenset()
    )
    # The objective may have a gradient though a constraint has none.
    for slopes in filter(None, dict.fromkeys([wanted, wanted & {"gradient"}])):
        try:
            objective = objective.with_slopes(slopes, insist=gradient is True)
            return objective, setup.replace(shows=setup.shows | slopes)
        except ValueError as error:
            if gradient is True:
                raise TypeError(
                    f"gradient=True, but JAX cannot differentiate fun; pass 'auto'. {error}"
                ) from error
    return objective, setup


def _tolerances(job: Job) -> Any:
    given = read_tolerance(job.options.equality_tolerance)
    constraints = job.functions.with_equalities
    if not constraints:
        return None
    points = job.setup.spread_points(TOLERANCE_SAMPLES if given is None else 1)
    if job.objective is None:
        samples = job.constraint_values(constraints, np.asarray(points))
        samples = [values.astype(points.dtype) for values in samples]
    else:
        program, constants = trace_equalities(job.functions, points)
        samples = run_compiled(_sample, constants, points, program=program)
    if is_traced((samples, given)):
        return equality_tolerances(constraints, samples, given, jnp)
    with np.errstate(all="ignore"):
        return equality_tolerances(constraints, jax.device_get(samples), given, np)


def _sample(constants: Any, points: jax.Array, *, program: Program) -> Any:
    return program(constants, points)
