"""Takes the Jacobian at each point that a search found, and works out its errors."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxswarm.core.box import Box
from jaxswarm.core.evaluation import Evaluation, Slopes
from jaxswarm.fitting.covariance import unscaled_covariance
from jaxswarm.moves import differences
from jaxswarm.moves.linalg import diagonal
from jaxswarm.problem.jaxprs import peak_bytes
from jaxswarm.problem.layout import joined_rows
from jaxswarm.problem.losses import Loss
from jaxswarm.problem.traced import TracedObjective
from jaxswarm.running.job import Job
from jaxswarm.running.programs import run_compiled

_CHUNK_BYTES, _MOST_IN_A_CHUNK = 2**24, 2**12
# Powers of the rounding unit that lie well above the errors of exact slopes, and of differences.
_EXACT_RIDGE, _DIFFERENCE_RIDGE = 0.72, 0.5
_LEAST_SIZE = 1e-3  # In widths of the box, of a parameter that may be 0.
_ON_LIMIT = 1e-4  # In standard errors.


class Spot(NamedTuple):
    """One fit, or several along a first axis."""

    x: Any  # (dimension, 1)
    least: Any
    most: Any
    readings: Any  # None if every residual is one.


class Errors(NamedTuple):
    covariance: Any
    stderr: Any
    dof: Any
    on_limit: Any


class Scaling(NamedTuple):
    """How a Jacobian becomes a covariance."""

    box: Box
    f_scale: Any
    is_absolute: Any


def evaluations_for_errors(dimension: int) -> int:
    return 2 * dimension + 1


def errors_of(job: Job, x: Any, rows: np.ndarray, readings: Any, absolute: bool) -> Errors:
    """The errors at the flat points `x`, which belong to these rows."""
    assert job.functions.loss is not None
    box, loss = job.setup.box, job.functions.loss
    scaling = Scaling(box, jnp.asarray(loss.f_scale, box.dtype), np.bool_(absolute))

    def spots(places: Any) -> Spot:
        own, count = job.setup_of(rows[places]).box, len(places)
        xp = jnp if job.traced else np
        limits = (
            xp.broadcast_to(side, (count, *box.least.shape)) for side in (own.least, own.most)
        )
        counts = (
            None if readings is None else xp.broadcast_to(readings, job.n_rows or 1)[rows[places]]
        )
        return Spot(x[places][..., None], *limits, counts)  # type: ignore[call-arg]

    if job.objective is None:
        return joined_rows(
            [_in_python(job, scaling, spots(np.array([i])), row) for i, row in enumerate(rows)]
        )
    objective = _with_jacobian(job)
    step_bytes = peak_bytes(objective.programs[-1].jaxpr)
    step_bytes *= evaluations_for_errors(box.dimension) if objective.differentiated is None else 4
    size = int(
        np.clip(
            _CHUNK_BYTES // step_bytes, 1, min(_MOST_IN_A_CHUNK, 1 << (len(rows) - 1).bit_length())
        )
    )

    def of(places: np.ndarray) -> Errors:
        data = {index: array[rows[places]] for index, array in job.arguments.rows.items()}
        return run_compiled(
            _compiled, objective, scaling, spots(places), data, name=loss.name, size=size
        )

    if job.traced:
        return of(np.arange(len(rows)))
    # Filled in place, as the covariances of a large batch are most of its memory.
    whole: list[np.ndarray] = []
    for first in range(0, len(rows), size):
        places = np.minimum(np.arange(size) + first, len(rows) - 1)
        chunk = jax.device_get(of(places))
        whole = whole or [np.empty((len(rows), *part.shape[1:]), part.dtype) for part in chunk]
        for array, part in zip(whole, chunk, strict=True):
            array[places] = part
    return Errors(*whole)


def _with_jacobian(job: Job) -> TracedObjective:
    assert job.objective is not None
    wanted = frozenset(
        {"residual slopes", *["constraint slopes"] * ("equalities" in job.setup.shows)}
    )
    if wanted <= job.setup.shows:
        return job.objective
    plain = job.objective.without_slopes
    try:
        return plain.with_slopes(wanted, insist=False) if job.options.gradient else plain
    except ValueError:
        return plain


def _compiled(
    objective: TracedObjective, scaling: Scaling, spots: Spot, data: Any, *, name: str, size: int
) -> Errors:
    def one(inputs: tuple[Spot, Any]) -> Errors:
        spot, row = inputs
        if objective.differentiated is not None:
            return _errors(objective.evaluate(row, spot.x, True), scaling, spot, name, _EXACT_RIDGE)
        evaluation = objective.evaluate(row, _stencil(scaling, spot), False)
        return _differenced(evaluation, scaling, spot, name=name)

    objective, scaling, *inputs = lax.stop_gradient((objective, scaling, spots, data))
    return lax.map(one, tuple(inputs), batch_size=size)


def _in_python(job: Job, scaling: Scaling, spots: Spot, row: int) -> Errors:
    spot, dimension = jax.tree.map(lambda leaf: leaf[0], spots), scaling.box.dimension
    stencil = np.asarray(run_compiled(_stencil, scaling, spot))
    evaluation = None if np.isnan(spot.x).any() else job.evaluate(stencil, row)
    if evaluation is None or evaluation.residuals is None:  # Every call failed.
        blank = np.full(dimension, np.nan, spot.x.dtype)
        errors = Errors(np.outer(blank, blank), blank, np.int32(0), blank > 0)
    else:
        evaluation = jax.tree.map(lambda leaf: leaf.astype(spot.x.dtype), evaluation)
        assert job.functions.loss is not None
        errors = run_compiled(_differenced, evaluation, scaling, spot, name=job.functions.loss.name)
    return jax.tree.map(lambda leaf: np.asarray(leaf)[None], errors)


def _box_of(scaling: Scaling, spot: Spot) -> tuple[Box, Array]:
    """This fit's box, and which parameters are free in it."""
    box = scaling.box.replace(least=spot.least, most=spot.most)
    free = box.least < box.most
    return box, free if box.integral is None else free & ~box.integral


def _offsets(scaling: Scaling, spot: Spot) -> Array:
    (box, free), x = _box_of(scaling, spot), spot.x
    width = jnp.where(box.width < jnp.inf, box.width, jnp.maximum(abs(x), 1))
    may_be_zero = ((box.lower < 0) & (box.upper > 0)) | (x == 0)
    size = jnp.clip(abs(x), may_be_zero * _LEAST_SIZE * width, width)
    eps = float(np.finfo(box.dtype).eps)
    size = jnp.maximum(eps ** (1 / 3) * size, 4 * eps * abs(x))
    return jnp.where(free, differences.offsets_of(box, x, size), 0)


def _stencil(scaling: Scaling, spot: Spot) -> Array:
    """The point, and then each variable moved by its first offset, and by its second."""
    first, second = _offsets(scaling, spot).T
    steps = jnp.concatenate([jnp.zeros_like(spot.x), jnp.diag(first), jnp.diag(second)], 1)
    return jnp.clip(spot.x + steps, spot.least, spot.most)


def _differenced(evaluation: Evaluation, scaling: Scaling, spot: Spot, *, name: str) -> Errors:
    first, second = _offsets(scaling, spot).T

    def slopes(outputs: Array) -> Array:
        rises = jnp.stack(jnp.split(outputs[:, 1:] - outputs[:, :1], 2, 1))
        return differences.parabola_slope(rises, first, second).T

    sloped = jax.tree.map(
        slopes, Slopes(residuals=evaluation.residuals, equalities=evaluation.equalities)
    )
    return _errors(evaluation.replace(slopes=sloped), scaling, spot, name, _DIFFERENCE_RIDGE)


def _errors(
    evaluation: Evaluation, scaling: Scaling, spot: Spot, name: str, ridge: float
) -> Errors:
    """covariance = (J^T J)^-1 sum of squares / dof, or without that factor if sigma is absolute."""
    assert evaluation.slopes is not None
    (box, free), residuals = _box_of(scaling, spot), evaluation.residuals[:, 0]
    jacobian = evaluation.slopes.residuals * Loss(name, scaling.f_scale).weights(residuals, jnp)
    covariance, fitted = unscaled_covariance(
        jacobian, evaluation.slopes.equalities, free[:, 0], float(np.finfo(box.dtype).eps) ** ridge
    )
    dof = jnp.int32(len(residuals) if spot.readings is None else spot.readings) - fitted
    value = evaluation.value[0]
    variance = jnp.where(scaling.is_absolute, 1, jnp.where(dof > 0, value / dof, jnp.inf))
    unknown = (jnp.isinf(covariance) | (variance == jnp.inf)) & free & free.T
    covariance = jnp.where(unknown, jnp.inf, jnp.where(free & free.T, covariance * variance, 0))
    covariance = jnp.where(jnp.isfinite(value) & jnp.isfinite(spot.x).all(), covariance, jnp.nan)
    stderr = jnp.sqrt(diagonal(covariance))
    reach = _ON_LIMIT * jnp.minimum(jnp.where(stderr < jnp.inf, stderr, 0)[:, None], box.width)
    walls = (box.least < box.most) & (True if box.periodic is None else ~box.periodic)
    on_limit = walls & (jnp.minimum(spot.x - box.least, box.most - spot.x) <= reach)
    return Errors(covariance, stderr, dof, on_limit[:, 0])
