"""A Gaussian process on the ranks of the archive's points, with a length for each variable.

Ranks make cliffs, failures and violated constraints all alike: somewhere bad. The kernel is
Matern's 3/2, k = (1 + r) exp(-r) with r^2 = 3 sum exp(relevance) (x - y)^2. Each fit takes one step
up the posterior of the relevances and the noise (Rasmussen and Williams, 2006, section 5.4).
"""

from __future__ import annotations

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxswarm.core.box import Box
from jaxswarm.core.policy import Search
from jaxswarm.core.score import take
from jaxswarm.moves.common import columns
from jaxswarm.moves.linalg import diagonal, inverse, product, with_diagonal

_MOST_POINTS = 80
_LENGTH = 0.2  # At first, in widths of the box times the root of the dimension.
_LABELS_APART = 0.3  # In widths of the box.
_NOISE, _LEAST_NOISE = 1e-3, 1e-4  # As shares of the variance; the first is the prior's median.
_NOISE_DOUBT = 2.0  # The prior's variance of its logarithm. That of a relevance is 1.
_RATE, _LONGEST_STEP = 0.2, 0.5
_PESSIMISM = 0.5  # Standard deviations by which an unknown place is expected to be worse.
# A point this near a better one is left out, or local searches would fill the model.
_CROWDED = 0.01
_SAME = 1e-6


class Scales(NamedTuple):
    """Both are logarithms."""

    relevance: Array  # Of one over each variable's squared length.
    noise: Array

    @classmethod
    def prior(cls, box: Box) -> Scales:
        relevance = jnp.full(box.dimension, -math.log(_LENGTH**2 * box.dimension), box.dtype)
        return cls(relevance, jnp.asarray(math.log(_NOISE), box.dtype))


class Kriging(NamedTuple):
    box: Box
    scales: Scales
    places: Array  # Of its points in the archive, best first.
    points: Array
    filled: Array
    inverse: Array
    weights: Array
    variance: Array
    means: Array  # At its points; infinite where there is none.
    misfit: Array  # The share of the ranks' variance that predictions miss, leaving one out.
    next_scales: Scales

    def correlations(self, one: Array, other: Array) -> Array:
        return _matern(_distances(_squares(self.box, one, other), self.scales))

    def predict(self, points: Array) -> tuple[Array, Array, Array]:
        """The mean and the deviation at each point, and whether it is one of the model's own."""
        distances = _distances(_squares(self.box, points, self.points), self.scales)
        across = jnp.where(self.filled, _matern(distances), 0)
        left = 1 - (product(across, self.inverse) * across).sum(1)
        deviation = jnp.sqrt(self.variance * jnp.maximum(left, _SAME))
        return (across * self.weights).sum(1), deviation, (self.filled & (distances < _SAME)).any(1)


def _squares(box: Box, one: Array, other: Array) -> Array:
    """Each variable's squared difference in widths of the box: (dimension, one, other)."""
    near, far = (box.relative(each - box.lower) for each in (one, other))
    gaps = near[:, :, None] - far[:, None]
    if box.periodic is not None:  # The chord keeps the kernel positive.
        gaps = jnp.where(box.periodic[..., None], jnp.sin(math.pi * gaps) / math.pi, gaps)
    if box.unordered is not None:
        gaps = jnp.where(box.unordered[..., None], _LABELS_APART * jnp.sign(gaps), gaps)
    return gaps * gaps


def _distances(squares: Array, scales: Scales) -> Array:
    return jnp.sqrt(3 * (jnp.exp(scales.relevance)[:, None, None] * squares).sum(0))


def _matern(distances: Array) -> Array:
    return (1 + distances) * jnp.exp(-distances)


def _chosen(search: Search, points: Array) -> tuple[Array, Array, Array]:
    """The places of the points to model, best first; which are filled; and their ranks."""
    assert search.archive is not None
    score, kept = search.archive.score, search.archive.filled
    beaten = score[:, None].beats(score)  # Row beats column.
    if "noise" not in search.shows:  # There the best of a crowd is only the luckiest.
        units = search.box.relative(points - search.box.lower)
        sizes = (units * units).sum(0)
        crowded = sizes[:, None] + sizes - 2 * product(units.T, units) < _CROWDED**2
        kept &= ~(beaten & crowded).any(0)
    ranks = (kept[:, None] * (1 + jnp.int32(beaten) - beaten.T)).sum(0)  # Ties share one.
    # If there are too many, the better ones are the likelier to stay.
    luck = jnp.where(kept, ranks * search.stream.uniform("modelled", kept.shape), jnp.inf)
    luck, places = lax.sort((luck, columns(len(kept))), num_keys=1, is_stable=False)
    ranks = jnp.where(luck < jnp.inf, take(ranks, places), jnp.inf)[:_MOST_POINTS]
    ranks, places = lax.sort((ranks, places[:_MOST_POINTS]), num_keys=1, is_stable=False)
    filled = ranks < jnp.inf
    return jnp.where(filled, places, places[0]), filled, jnp.where(filled, ranks, 0)


def fitted(search: Search, archived: Array, scales: Scales) -> Kriging:
    """The model of the archive, whose points are given in the coordinates to use."""
    box, (places, filled, ranks) = search.box, _chosen(search, archived)
    points, count = take(archived, places), jnp.maximum(filled.sum(dtype=box.dtype), 1)
    centred = jnp.where(filled, ranks - ranks.sum() / count, 0).astype(box.dtype)
    targets = centred * lax.rsqrt((centred**2).sum() / count + _SAME) - _PESSIMISM * filled

    squares, pairs = _squares(box, points, points), filled[:, None] & filled
    distances, noise = _distances(squares, scales), _LEAST_NOISE + jnp.exp(scales.noise)
    matrix = with_diagonal(jnp.where(pairs, _matern(distances), 0), jnp.where(filled, noise, 1))
    inverted = jnp.where(pairs, inverse(matrix), 0)
    weights = (inverted * targets).sum(1)
    variance = (weights * targets).sum() / count + _SAME

    # The likelihood's slope in any parameter t is the sum of pull * dk/dt.
    pull, prior = (weights[:, None] * weights / variance - inverted) / 2, Scales.prior(box)
    by_relevance = -1.5 * (pull * jnp.exp(-distances) * squares).sum((1, 2))
    slopes = (
        by_relevance * jnp.exp(scales.relevance) - (scales.relevance - prior.relevance),
        diagonal(pull).sum() * jnp.exp(scales.noise) - (scales.noise - prior.noise) / _NOISE_DOUBT,
    )
    steps = (jnp.nan_to_num(_RATE * slope).clip(-_LONGEST_STEP, _LONGEST_STEP) for slope in slopes)
    misses = weights / jnp.where(filled, diagonal(inverted), 1)
    return Kriging(
        box,
        scales,
        places,
        points,
        filled,
        inverted,
        weights,
        variance,
        jnp.where(filled, targets - noise * weights, jnp.inf),
        (misses**2).sum() / count,
        Scales(*(old + step for old, step in zip(scales, steps, strict=True))),
    )
