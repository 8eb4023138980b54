"""A Gaussian cloud that adapts its shape: the matrix adaptation evolution strategy."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from jaxswarm.core.policy import Feedback, Proposal, Search
from jaxswarm.core.score import Score, select, take
from jaxswarm.moves import common, walls
from jaxswarm.moves.cloud_rates import MOST_DENSE, Rates, expected_length, weights_and_rates
from jaxswarm.moves.decades import Stretch
from jaxswarm.moves.linalg import product
from jaxswarm.moves.move import Move, Report

# Step sizes, in widths of the box.
_WIDE_SIGMA, _LOCAL_SIGMAS, _MOST_SIGMA = 0.2, (0.003, 0.06), 0.5
_NEAR_ZERO = 1e-3  # Nearer to 0 than this, a variable's resolution counts as if it were here.
_HOLD_ODDS = 0.75  # That a local cloud changes an integer and holds them all.
_RETURN_ODDS = 2 / 3  # That a wide cloud restarts about the best point.
_YOUTH = 10  # Generations, during which an attempt may still take larger ones.
_MOST_ORTHOGONAL = 8
_REACH = 5  # In sigmas, within which its shape describes the function.
_SIZE_CLASSES = (1, 3, 8)  # Swarms to a generation that have an update of their own.


class Cloud(struct.PyTreeNode):
    """One attempt. Its points are `fold(mean + width * sigma * matrix @ z)`, stretched."""

    mean: Array
    sigma: Array
    matrix: Array  # M, with M M^T the covariance: (dimension, dimension), or its diagonal.
    path: Array  # The evolution path p_sigma.
    draws: Array  # This generation's z, one of each mirrored pair.
    scores: Score
    swarms: Array  # Steps to a generation,
    sampled: Array  # and those of this one that are done.
    age: Array
    generation: Array
    best: Score
    spread: Array  # A running range of each generation's values.
    stalled: Array  # Generations since `best` improved.
    restarts: Array
    previous: tuple[Array, Array]
    finished: Array
    stretch: Stretch

    @classmethod
    def waiting(cls, search: Search) -> Cloud:
        """A round cloud that waits for its first start."""
        box, zero, swarms = search.box, jnp.int32(0), most_swarms(search)
        nought, origin = jnp.zeros((), box.dtype), jnp.zeros_like(box.least)
        dense = box.dimension <= MOST_DENSE
        return cls(
            mean=origin,
            sigma=nought,
            matrix=jnp.eye(box.dimension, dtype=box.dtype) if dense else origin + 1,
            path=origin,
            draws=jnp.zeros((box.dimension, swarms * _pairs(search)), box.dtype),
            scores=search.best.worst((swarms * search.n_points,)),
            swarms=zero + swarms,
            sampled=zero,
            age=zero,
            generation=zero,
            best=search.best.worst(),
            spread=nought,
            stalled=zero,
            restarts=zero,
            previous=(nought + jnp.inf, zero),
            finished=jnp.bool_(True),
            stretch=Stretch.none(box),
        )

    def restarted(self, search: Search, centre: Array, sigma: Array, stretch: Stretch) -> Cloud:
        return Cloud.waiting(search).replace(
            mean=walls.unfold(search.box, centre),
            sigma=sigma,
            stretch=stretch,
            draws=self.draws,
            restarts=self.restarts + 1,
            previous=(self.best.value, self.age),
            finished=jnp.bool_(False),
        )


class Clouds(struct.PyTreeNode):
    """The wide and the local cloud share compiled code: one is in use while the other is parked."""

    current: Cloud
    parked: Cloud
    local: Array  # Whether the current one is the local cloud.


class CloudMove(Move):
    """MA-ES (Beyer and Sendhoff, 2017), which needs matrix products alone.

    It has the negative weights of CMA-ES (Hansen, 2016), and draws in mirrored pairs, which cancel
    much of what ripples add to a step. The pairs are orthogonal (Wang et al., 2019), so that none
    repeats what another says. `_adapt` has the formulas.

    Attributes:
        swarms: The most steps that make one generation. Large generations smooth over small
            minima, and small ones converge sooner.
        local: Whether it restarts small about the best point, or wide.
        pace: Times the usual rate at which sigma changes. A slow cloud feels the trend under
            ripples for longer.
    """

    swarms: Any = 1
    local: Any = False
    pace: Any = 1.0

    @property
    def memory_name(self) -> str:
        return "clouds"

    @property
    def report_name(self) -> str:
        return "local cloud" if self.local else "cloud"

    def init(self, search: Search) -> Clouds:
        waiting = Cloud.waiting(search)
        return Clouds(waiting, waiting, jnp.bool_(False))

    def enter(self, clouds: Clouds, search: Search, others: Mapping[str, Any]) -> Clouds:
        local, pair = jnp.asarray(self.local), (clouds.current, clouds.parked)
        cloud, parked = select(local != clouds.local, pair[::-1], pair)
        restart = functools.partial(_restart, local=local, search=search, flock=others["flock"])
        cloud = common.when(cloud.finished, restart, cloud)
        # Past its youth it never grows again: sizes that go up and down do worse than either alone.
        most = jnp.where(cloud.generation < _YOUTH, most_swarms(search), cloud.swarms)
        return Clouds(cloud.replace(swarms=jnp.minimum(most, self.swarms)), parked, local)

    def ask(self, clouds: Clouds, search: Search) -> Proposal:
        box, cloud = search.box, clouds.current
        z = search.stream.normal("cloud", (box.dimension, _pairs(search)), box.dtype)
        # Without the barriers XLA draws each number again for each of its uses.
        z = lax.optimization_barrier(orthogonal(lax.optimization_barrier(z)))
        step = lax.optimization_barrier(box.width * (cloud.sigma * _times(cloud.matrix, z)))
        points = cloud.mean + _mirrored(step, search)
        return Proposal(
            cloud.stretch.outward(box, walls.fold(box, points)), tags=_mirrored(z, search)
        )

    def tell(self, clouds: Clouds, feedback: Feedback, search: Search) -> Clouds:
        cloud = clouds.current
        put = functools.partial(common.with_block, index=cloud.sampled)
        cloud = cloud.replace(
            draws=put(cloud.draws, feedback.tags[:, : _pairs(search)]),
            scores=jax.tree.map(put, cloud.scores, feedback.score),
            sampled=cloud.sampled + 1,
            age=cloud.age + search.n_points,
        )
        adapt = functools.partial(_adapt, search=search, pace=self.pace)
        return clouds.replace(current=common.when(cloud.sampled >= cloud.swarms, adapt, cloud))

    def finished(self, clouds: Clouds) -> Array:
        return clouds.current.finished

    def phase(self, clouds: Clouds) -> Array:
        return jnp.minimum(clouds.current.sampled + 1 - clouds.current.swarms, 0)

    def report(self, clouds: Clouds, search: Search) -> Report:
        cloud = clouds.current
        own = cloud.stalled / 10, (cloud.path**2).mean() - 1, jnp.log2(cloud.swarms) - 1
        return Report(
            cloud.sigma, cloud.spread, cloud.best.value, cloud.age, cloud.restarts, own,
            cloud.previous,
        )  # fmt: skip


def shape_about(clouds: Clouds, search: Search) -> tuple[Array, Array]:
    """The better cloud's sigma M M^T, and whether that holds at the best point."""
    cloud = select(clouds.parked.best.beats(clouds.current.best), clouds.parked, clouds.current)
    away = abs(search.box.relative(search.box.difference(cloud.mean, search.best_x))).max()
    holds = (cloud.generation > 0) & (away < _REACH * cloud.sigma) & ~cloud.stretch.rate.any()
    return cloud.sigma * product(cloud.matrix, cloud.matrix.T), holds


def most_swarms(search: Search) -> int:
    return _SIZE_CLASSES[-1 if search.box.dimension <= MOST_DENSE else -2]


def orthogonal(z: Array) -> Array:
    """Gram-Schmidt on the first few columns. Each keeps its length, and so stays Gaussian."""
    count = min(*z.shape, _MOST_ORTHOGONAL)
    column, turned = common.columns(z.shape[1]), z
    for index in range(count - 1):
        axis = turned[:, index, None]
        along = (axis * turned).sum(0) / (axis * axis).sum()
        turned -= axis * jnp.where((column > index) & (column < count), along, 0)
    turned *= jnp.sqrt((z * z).sum(0) / (turned * turned).sum(0))
    return jnp.where(jnp.isfinite(turned), turned, z)


def _pairs(search: Search) -> int:
    return -(-search.n_points // 2)


def _mirrored(half: Array, search: Search) -> Array:
    return jnp.concatenate([half, -half], 1)[:, : search.n_points]


def _times(matrix: Array, z: Array) -> Array:
    return product(matrix, z) if len(matrix) <= MOST_DENSE else matrix * z


def _restart(old: Cloud, local: Array, search: Search, flock: Any) -> Cloud:
    """Small about the best point; or wide, about the flock's elite, then the best or anywhere."""
    elite = ~local & (old.restarts == 0)
    centre = common.when(elite, lambda _: flock.elite_centre(search), search.sample("centre", 1))
    stretch = Stretch.drawn(search, blind=False)
    best_x = stretch.inward(search.box, search.best_x)
    returns = search.stream.uniform("return", ()) < _RETURN_ODDS
    centre = jnp.where(jnp.where(elite, stretch.rate > 0, returns), best_x, centre)
    sigma = jnp.where(local, common.log_uniform(search, "radius", *_LOCAL_SIGMAS), _WIDE_SIGMA)
    if search.box.integral is None:
        return old.restarted(search, jnp.where(local, best_x, centre), sigma, stretch)
    near, held = _next_integers(search, best_x)
    cloud = old.restarted(search, jnp.where(local, near, centre), sigma, stretch)
    return cloud.replace(matrix=jnp.where(local & held, 0, cloud.matrix))


def _next_integers(search: Search, best_x: Array) -> tuple[Array, Array]:
    """The best point with an integer changed by one, and which variables to hold there.

    Such a change is seldom a gain until the continuous variables have followed it.
    """
    box, integral = search.box, search.box.integral
    assert integral is not None
    draws = jnp.where(integral, search.stream.uniform("neighbour", integral.shape) - 0.5, 0)
    held = integral & ~integral.all() & (search.stream.uniform("hold", ()) < _HOLD_ODDS)
    change = jnp.where(held & (abs(draws) == abs(draws).max()), jnp.sign(draws), 0)
    return box.snap(box.confine(best_x + change)), held


def _tables(search: Search) -> tuple[np.ndarray, np.ndarray]:
    """A row of weights, and a column of rates, for each number of swarms."""
    most, count, dtype = most_swarms(search), search.n_points, search.box.dtype
    rows = [weights_and_rates(search.box.dimension, count * (i + 1)) for i in range(most)]
    weights = [np.pad(row, (0, count * most - len(row))) for row, _ in rows]
    return np.array(weights, dtype), np.array([rates for _, rates in rows], dtype).T


def _recombine(cloud: Cloud, search: Search, table: np.ndarray, swarms: int) -> tuple[Any, ...]:
    """What the first swarms say: sum w z, its variance by chance, sum w z z^T, the best, the range.

    A mirrored pair shares its z z^T, so the sums run over pairs.
    """
    n, count, pairs = search.box.dimension, search.n_points, _pairs(search)
    z, scores = cloud.draws[:, : swarms * pairs], cloud.scores[: swarms * count]
    ranks = search.relax(scores).ranks()
    weights = take(jnp.asarray(table.ravel()), (cloud.sampled - 1) * table.shape[1] + ranks)
    weights = jnp.pad(weights.reshape(swarms, count), ((0, 0), (0, count % 2)))
    plus, minus = (half.ravel() for half in jnp.split(lax.optimization_barrier(weights), 2, 1))
    pull = jnp.maximum(plus, 0) - jnp.maximum(minus, 0)
    # Bad draws repel at a fixed length, or a long one could collapse the matrix.
    repulsion = (jnp.minimum(plus, 0) + jnp.minimum(minus, 0)) * n / ((z * z).sum(0) + 1e-9)
    weighted = lax.optimization_barrier(
        z * (jnp.maximum(plus, 0) + jnp.maximum(minus, 0) + repulsion)
    )
    scatter = product(weighted, z.T) if n <= MOST_DENSE else (weighted * z).sum(1, keepdims=True)
    leader = jax.tree.map(lambda leaf: jnp.where(ranks == 0, leaf, jnp.inf).min(), scores)
    shift = (z * pull).sum(1, keepdims=True)
    return shift, (pull * pull).sum(), scatter, leader, common.value_range(scores.value)


def _adapt(cloud: Cloud, search: Search, pace: Any) -> Cloud:
    """One generation's update, with <.> the weighted sum over its draws.

    mean  <- mean + sigma M <z>
    p     <- (1 - c_sigma) p + sqrt(c_sigma (2 - c_sigma) mu_eff) <z>
    M     <- M (I + c_1 / 2 (p p^T - I) + c_mu / 2 (<z z^T> - <1> I))
    sigma <- sigma exp(pace c_sigma / d_sigma (|p| / E|z| - 1))

    Mirrored draws are not independent, so 1 / mu_eff is the variance that <z> has by chance.
    """
    box, n = search.box, search.box.dimension
    table, all_rates = _tables(search)
    rates = Rates(*take(jnp.asarray(all_rates), cloud.sampled - 1))
    sizes = [size for size in _SIZE_CLASSES if size <= len(table)]
    shift, variance, scatter, leader, value_range = lax.switch(
        sum((cloud.sampled > size).astype(jnp.int32) for size in sizes[:-1]),
        [functools.partial(_recombine, cloud, search, table, size) for size in sizes],
    )
    into_path = jnp.sqrt(rates.c_sigma * (2 - rates.c_sigma) / (variance + 1e-9))
    path = (1 - rates.c_sigma) * cloud.path + into_path * shift
    decay = (rates.c_1 + rates.c_mu * rates.weight_sum) / 2
    if n <= MOST_DENSE:
        change = lax.optimization_barrier((rates.c_mu * scatter + rates.c_1 * path * path.T) / 2)
        matrix = (1 - decay) * cloud.matrix + product(cloud.matrix, change)
    else:
        change = (rates.c_mu * scatter + rates.c_1 * path * path) / 2
        matrix = cloud.matrix * jnp.exp(change - decay)
    excess = jnp.sqrt((path * path).sum()) / expected_length(n) - 1
    # M keeps unit size, so that sigma alone says how large the cloud is.
    size = jnp.sqrt((matrix * matrix).sum() / n)
    growth = jnp.asarray(pace, box.dtype) * rates.sigma_rate * excess
    sigma = cloud.sigma * jnp.exp(jnp.minimum(growth, 1)) * size
    sigma = jnp.minimum(sigma, _MOST_SIGMA)
    mean = cloud.mean + box.width * (cloud.sigma * _times(cloud.matrix, shift))

    improved = search.beats(leader, cloud.best)
    best, stalled = select(improved, leader, cloud.best), jnp.where(improved, 0, cloud.stalled + 1)
    spread = jnp.maximum(value_range, cloud.spread / 2)
    resolution = float(np.finfo(box.dtype).eps) * (box.relative(abs(mean)).max() + _NEAR_ZERO)
    feasible = True if leader.violation is None else search.relax(leader).violation == 0
    converged = common.is_spent(spread, best.value, search) & feasible & (cloud.generation > 2)
    return cloud.replace(
        mean=mean,
        sigma=sigma,
        matrix=matrix / size,
        path=path,
        scores=leader.worst(cloud.scores.value.shape),
        sampled=jnp.int32(0),
        generation=cloud.generation + 1,
        best=best,
        spread=spread,
        stalled=stalled,
        finished=converged
        | ~(sigma > resolution)
        | (stalled > rates.patience + cloud.generation / 3),
    )
