"""A model of the objective and the constraints about one point, from the nearest in the archive.

It is a Gaussian process that is pinned at that centre. With z measured from there, its kernel is

    LINEAR z.w + (z.w)^2 + a (|z - w|^3 - |z|^3 - |w|^3 + 3 z.w (|z| + |w|))

which is a quadratic of least Frobenius norm (Powell, 2004), plus a cubic spline that is flat at the
centre. The weight a, the noise, and a transform of the values are chosen by leave-one-out error.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxswarm.core.archive import Archive
from jaxswarm.core.box import Box
from jaxswarm.core.score import Score, take
from jaxswarm.moves.common import columns
from jaxswarm.moves.linalg import diagonal, inverse, product, with_diagonal

_FEWEST_POINTS, _MOST_POINTS = 24, 110
_LEAST_RIDGE = 0.8  # A power of the rounding unit.
_PURE_QUADRATIC = 1e-9  # The least weight of the spline.


class Kernel(NamedTuple):
    """Chosen on generated problems."""

    linear: Any = 10.0
    slight_spline: Any = 0.03
    full_spline: Any = 1.0
    noise: Any = 0.02  # As a share of the variance at the typical distance.
    doubt: Any = 1e-4  # The noise of a point at twice that distance, as a share of its variance.
    choice: Any = 0.3  # How far apart two labels lie, in widths of the box.
    knee: Any = 0.3  # Of the logarithm, in typical differences of value.


KERNEL = Kernel()


def n_neighbours(dimension: int) -> int:
    return int(np.clip(_quadratic_terms(dimension) + 2 * dimension, _FEWEST_POINTS, _MOST_POINTS))


def _quadratic_terms(dimension: int) -> int:
    return dimension * (dimension + 3) // 2


class Frame(NamedTuple):
    """Measures points from a centre. Labels are corners of a simplex, so they have no order."""

    box: Box
    centre: Array
    metric: Array
    choice: Any

    def offsets(self, points: Array) -> Array:
        offsets = self.box.relative(self.box.difference(points, self.centre))
        return offsets if self.box.unordered is None else jnp.where(self.box.unordered, 0, offsets)

    def products(self, one: Array, other: Array) -> tuple[Array, Array, Array]:
        """The inner product of each pair, and the squared lengths of either set."""
        z, w = (product(self.metric, self.offsets(points)) for points in (one, other))
        inner, squares = product(z.T, w), [(z * z).sum(0), (w * w).sum(0)]
        if self.box.unordered is not None:
            left, right = (self.box.unordered & (points != self.centre) for points in (one, other))
            both = left[:, :, None] & right[:, None]
            shared = (both * (1 + (one[:, :, None] == other[:, None]))).sum(0).astype(inner.dtype)
            inner += self.choice**2 / 2 * shared
            squares = [
                s + self.choice**2 * away.sum(0)
                for s, away in zip(squares, (left, right), strict=True)
            ]
        return inner, squares[0][:, None], squares[1]

    def distances(self, one: Array, other: Array) -> Array:
        inner, own, others = self.products(one, other)
        return jnp.sqrt(jnp.maximum(own + others - 2 * inner, 0))


class Surrogate(NamedTuple):
    frame: Frame  # In units of the typical distance.
    unit: Array  # That distance.
    points: Array
    distances: Array  # From the centre, nearest first; infinite for a place that is not filled.
    spline: Array
    noise: Array
    inverse: Array
    weights: Array  # (points, 1 + constraints)
    constraints: Array  # At the centre.
    deviation_unit: Array
    value_unit: Array  # What a predicted change of 1 is worth near the centre.
    misfit: Array  # The share of the values' variance that predictions miss.

    def covariances(self, points: Array) -> tuple[Array, Array]:
        """Of these points with the model's own, and with themselves."""
        inner, own, others = self.frame.products(points, self.points)
        smooth, rough = _kernel(inner, own, others)
        prior = _kernel(own, own, own)
        return smooth + self.spline * rough + self.noise, (
            prior[0] + self.spline * prior[1] + self.noise
        )[:, 0]

    def predict(self, points: Array) -> Array:
        """The change in value from the centre, and then each constraint: (outputs, points)."""
        changes = product(self.covariances(points)[0], self.weights).T
        return changes + jnp.pad(self.constraints, (1, 0))[:, None]

    def deviation(self, points: Array) -> Array:
        across, prior = self.covariances(points)
        variance = prior - (product(across, self.inverse) * across).sum(1)
        return self.deviation_unit * jnp.sqrt(jnp.maximum(variance, 0))


def _kernel(inner: Array, own: Array, others: Array) -> tuple[Array, Array]:
    """The polynomial's part and the spline's. Square roots stay clear of 0, for their slopes."""
    tiny = float(jnp.finfo(inner.dtype).eps) ** 2
    apart, z, w = (
        jnp.sqrt(jnp.maximum(each, tiny)) for each in (own + others - 2 * inner, own, others)
    )
    return KERNEL.linear * inner + inner**2, apart**3 - z**3 - w**3 + 3 * inner * (z + w)


def fitted(
    box: Box, archive: Archive, centre: Array, score: Score, metric: Array, noisy: bool
) -> Surrogate:
    frame, count = Frame(box, centre, metric, KERNEL.choice), n_neighbours(box.dimension)
    eps, size = float(jnp.finfo(box.dtype).eps), len(archive.filled)
    distances = jnp.sqrt(frame.products(centre, archive.points)[2])
    usable = archive.filled & (archive.score.value < jnp.inf)
    at_centre = usable & (distances <= eps**0.75)
    distances = jnp.where(usable & ~at_centre, distances, jnp.inf)
    distances, order = (
        each[:count] for each in lax.sort((distances, columns(size)), num_keys=1, is_stable=False)
    )
    filled = distances < jnp.inf
    n_filled = filled.sum(dtype=jnp.int32)
    typical = jnp.clip(n_filled, 1, min(_quadratic_terms(box.dimension), count)) - 1
    unit = jnp.where(n_filled > 0, take(distances, typical), 1)
    frame = frame._replace(metric=metric / unit, choice=frame.choice / unit)
    points = jnp.where(filled, take(archive.points, order), centre)
    smooth, rough = _kernel(*frame.products(points, points))

    rises = jnp.where(filled, take(archive.score.value, order) - score.value, 0)
    near = filled & (columns(count) <= typical + box.dimension)
    value_unit = jnp.exp(
        jnp.log(jnp.where(near & (rises != 0), abs(rises), 1)).sum()
        / jnp.maximum((near & (rises != 0)).sum(), 1)
    )
    targets, log_slopes = _transformed(rises / value_unit)

    def judged(spline: Array, noise: Array, doubt: Array) -> tuple[Array, ...]:
        """The inverse, and for each transform the weights, their scale and the error's deviance."""
        matrix = smooth + spline * rough + noise
        ridge = (eps**_LEAST_RIDGE + doubt * jnp.minimum(distances / unit / 2, 30) ** 4) * diagonal(
            matrix
        ) + noise
        matrix = with_diagonal(
            jnp.where(filled[:, None] & filled, matrix, 0), jnp.where(filled, ridge, 1)
        )
        inverted = jnp.where(filled[:, None] & filled, inverse(matrix), 0)
        weights, precision = product(inverted, targets.T).T, jnp.where(near, diagonal(inverted), 1)
        scale = jnp.where(near, weights**2 / precision, 0).sum(1) / near.sum() + eps**2
        deviance = near.sum() * jnp.log(scale) - jnp.where(
            near, jnp.log(precision) + 2 * log_slopes, 0
        ).sum(1)
        misfit = jnp.where(near, weights / precision, 0) ** 2
        return (
            inverted,
            weights,
            scale,
            jnp.where(deviance < jnp.inf, deviance, jnp.inf),
            misfit.sum(1) / (near * targets**2).sum(1),
        )

    splines = _PURE_QUADRATIC, KERNEL.slight_spline, KERNEL.full_spline, KERNEL.full_spline
    noises = (0, 0, 0, KERNEL.noise) if not noisy else KERNEL.noise * np.array([10, 1, 0.01, 1])
    settings = [
        jnp.stack([jnp.asarray(a, box.dtype) for a in each])
        for each in (splines, noises, [0, *[KERNEL.doubt] * 3])
    ]
    inverses, weights, scales, deviances, misfits = lax.map(lambda each: judged(*each), settings)
    # A few points fit any model, so the cautious one stands until there are more.
    pick = jnp.where(
        n_filled > box.dimension + 2, lax.argmin(deviances.ravel(), 0, jnp.int32), 2 * len(targets)
    )
    kind, transform = pick // len(targets), pick % len(targets)

    weights, constraints = weights[kind, transform][:, None], jnp.zeros(0, box.dtype)
    if archive.constraints is not None:
        constraints = take(archive.constraints, lax.argmax(at_centre, 0, jnp.int32))
        changes = jnp.where(filled, take(archive.constraints, order) - constraints[:, None], 0)
        weights = jnp.concatenate([weights, product(inverses[kind], changes.T)], 1)
    return Surrogate(
        frame,
        unit,
        points,
        distances,
        settings[0][kind],
        settings[1][kind],
        inverses[kind],
        jnp.nan_to_num(weights, posinf=0, neginf=0),
        constraints,
        jnp.sqrt(scales[kind, transform]),
        value_unit,
        jnp.nan_to_num(misfits[kind, transform], nan=1),
    )


def _transformed(rises: Array) -> tuple[Array, Array]:
    """The rises as they are and under two logarithms, each with slope 1 at 0; and log slopes."""

    def bent(knee: Any) -> tuple[Array, Array]:
        knee = knee - jnp.minimum(rises.min(), 0)
        return knee * jnp.log1p(rises / knee), -jnp.log1p(rises / knee)

    each = [(rises, jnp.zeros_like(rises)), bent(10 * KERNEL.knee), bent(KERNEL.knee)]
    return jax.tree.map(lambda *rows: jnp.stack(rows), *each)
