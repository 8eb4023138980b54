"""A Gaussian cloud that adapts its shape.

This is matrix adaptation (Beyer and Sendhoff, 2017) with the negative weights of CMA-ES (Hansen,
2016), mirrored draws, and twice the usual rank-mu rate. It learns a factor of the covariance
directly, so it needs matrix products alone. A generation is `batches` steps of the swarm, so its
size can fall as it goes.
"""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from jaxswarm.core.box import Box
from jaxswarm.core.policy import Feedback, Search
from jaxswarm.core.score import Score, select
from jaxswarm.policies.portfolio import common

# Past this dimension a full shape takes longer to learn than most budgets last.
MOST_DENSE = 100
_MARGIN = 0.025


class Cloud(struct.PyTreeNode):
    """Points are `fold(mean + width * step * shape @ z)`, with z standard normal."""

    mean: Array
    step: Array
    shape: Array  # (dimension, dimension), or its diagonal as a column.
    path: Array
    draws: Array  # This generation's z.
    scores: Score
    batches: Array  # Steps to a generation,
    batch: Array  # and those of this one that are done.
    age: Array
    generation: Array
    best: Score
    spread: Array  # A running range of each generation's values.
    stalled: Array  # Generations since `best` improved.
    restarts: Array
    previous: tuple[Array, Array]
    finished: Array


def most_batches(dimension: int) -> int:
    return 8 if dimension <= MOST_DENSE else 3


def _round_shape(box: Box) -> Array:
    dense = box.dimension <= MOST_DENSE
    return jnp.eye(box.dimension, dtype=box.dtype) if dense else jnp.ones_like(box.least)


def init(search: Search, count: int) -> Cloud:
    """A cloud that waits for its first `restart`."""
    box, zero = search.box, jnp.int32(0)
    room, nought = count * most_batches(box.dimension), jnp.zeros((), box.dtype)
    return Cloud(
        mean=jnp.zeros_like(box.least),
        step=nought,
        shape=_round_shape(box),
        path=jnp.zeros_like(box.least),
        draws=jnp.zeros((box.dimension, room), box.dtype),
        scores=search.best.worst((room,)),
        batches=zero + most_batches(box.dimension),
        batch=zero,
        age=zero,
        generation=zero,
        best=search.best.worst(),
        spread=nought,
        stalled=zero,
        restarts=zero,
        previous=(nought + jnp.inf, zero),
        finished=jnp.bool_(True),
    )


def restart(cloud: Cloud, search: Search, centre: Array, step: Array) -> Cloud:
    """A round cloud about `centre`, `step` widths of the box in radius."""
    box = search.box
    return init(search, cloud.draws.shape[1] // most_batches(box.dimension)).replace(
        mean=_unfold(box, centre),
        step=step,
        draws=cloud.draws,
        restarts=cloud.restarts + 1,
        previous=(cloud.best.value, cloud.age),
        finished=jnp.bool_(False),
    )


def hold(cloud: Cloud, held: Array) -> Cloud:
    """Keeps the variables in this mask at the cloud's mean."""
    return cloud.replace(shape=jnp.where(held, 0, cloud.shape))


def thin(cloud: Cloud, batches: Array) -> Cloud:
    """Large generations smooth over small minima, and small ones converge sooner.

    An attempt never grows again: sizes that go up and down do worse than either size alone.
    """
    return cloud.replace(batches=jnp.minimum(cloud.batches, batches))


def ask(cloud: Cloud, search: Search, count: int) -> Array:
    moved = _transform(cloud.shape, _draw(search, count))
    return _fold(search.box, cloud.mean + search.box.width * (cloud.step * moved))


def tell(cloud: Cloud, feedback: Feedback, search: Search) -> Cloud:
    count = feedback.live.size

    def put(whole: Array, part: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(whole, part, cloud.batch * count, whole.ndim - 1)

    cloud = cloud.replace(
        draws=put(cloud.draws, _draw(search, count)),
        scores=jax.tree.map(put, cloud.scores, feedback.score),
        batch=cloud.batch + 1,
        age=cloud.age + count,
    )
    complete = cloud.batch >= cloud.batches
    return lax.cond(complete, lambda: _adapt(cloud, search, count), lambda: cloud)


def vitals(cloud: Cloud) -> Array:
    return common.vitals(
        size=cloud.step,
        spread=cloud.spread,
        best=cloud.best.value,
        age=cloud.age,
        restarts=cloud.restarts,
        own=(cloud.stalled / 10, (cloud.path**2).mean() - 1, jnp.log2(cloud.batches) - 1),
        previous=cloud.previous,
    )


def weights_and_rates(dimension: int, size: int) -> tuple[np.ndarray, dict[str, float]]:
    """The weight of each rank, and the learning rates, for a generation of `size` points."""
    raw = math.log((size + 1) / 2) - np.log(np.arange(size) + 1)
    good, bad = np.maximum(raw, 0), np.maximum(-raw, 0)
    mass, bad_mass = (part.sum() ** 2 / (part**2).sum() for part in (good, bad))
    boost = 1 if dimension <= MOST_DENSE else (dimension + 2) / 3
    rank_one = boost * 2 / ((dimension + 1.3) ** 2 + mass)
    rank_mu = min(
        1 - rank_one, boost * 4 * (mass - 1.75 + 1 / mass) / ((dimension + 2) ** 2 + mass)
    )
    path = (mass + 2) / (dimension + mass + 5)
    damping = 1 + path + 2 * max(0, math.sqrt((mass - 1) / (dimension + 1)) - 1)
    repulsion = min(
        1 + rank_one / rank_mu,
        1 + 2 * bad_mass / (mass + 2),
        (1 - rank_one - rank_mu) / (dimension * rank_mu) * 2,
    )
    weights = good / good.sum() - repulsion * bad / bad.sum()
    return weights, {
        "keep_path": 1 - path,
        "into_path": math.sqrt(path * (2 - path)),
        "rank_one": rank_one / 2,
        "rank_mu": rank_mu / 2,
        "keep_shape": 1 - (rank_one + rank_mu * weights.sum()) / 2,
        "step": 1.3 * path / damping,
        "patience": 15 + 40 * dimension / size,
    }


def _tables(dimension: int, count: int, dtype: np.dtype) -> tuple[Array, list[str], Array]:
    """A row of weights, and one of rates, for each number of batches."""
    most = most_batches(dimension)
    rows = [weights_and_rates(dimension, count * (i + 1)) for i in range(most)]
    weights = np.array([np.pad(row, (0, count * most - len(row))) for row, _ in rows])
    rates = np.array([list(rates.values()) for _, rates in rows])
    return jnp.asarray(weights, dtype), list(rows[0][1]), jnp.asarray(rates, dtype)


def _weigh(cloud: Cloud, search: Search, table: Array, count: int, used: int) -> tuple[Array, ...]:
    """What the first `used` draws say: a shift, its size by chance, a new shape, and the best."""
    z, dimension = cloud.draws[:, :used], search.box.dimension
    ranks = search.relax(cloud.scores[:used]).ranks()
    weight = table.at[cloud.batch - 1, ranks].get(mode="promise_in_bounds")
    pull = jnp.maximum(weight, 0)
    # Bad draws repel at a fixed length, or a long one could collapse the shape.
    pushed = z * weight * jnp.where(weight < 0, dimension / ((z * z).sum(0) + 1e-9), 1)
    if dimension <= MOST_DENSE:
        scatter = common.product(pushed, z.T)
    else:
        scatter = (pushed * z).sum(1, keepdims=True)
    leader = jnp.where(ranks == 0, common.columns(used), 0).sum(dtype=jnp.int32)
    return (z * pull).sum(1, keepdims=True), _variance_of_shift(pull, count), scatter, leader


def _adapt(cloud: Cloud, search: Search, count: int) -> Cloud:
    box, dimension = search.box, search.box.dimension
    table, names, rates = _tables(dimension, count, box.dtype)
    rate = dict(zip(names, rates[cloud.batch - 1], strict=True))
    shift, chance, scatter, first = lax.cond(
        cloud.batch == 1,
        lambda: _weigh(cloud, search, table, count, count),
        lambda: _weigh(cloud, search, table, count, table.shape[1]),
    )
    path = rate["keep_path"] * cloud.path + rate["into_path"] * lax.rsqrt(chance + 1e-9) * shift
    if dimension <= MOST_DENSE:
        change = rate["rank_mu"] * scatter + rate["rank_one"] * path * path.T
        shape = rate["keep_shape"] * cloud.shape + common.product(cloud.shape, change)
    else:
        change = rate["rank_mu"] * scatter + rate["rank_one"] * path * path
        shape = cloud.shape * jnp.exp(rate["keep_shape"] - 1 + change)
    expected_length = math.sqrt(dimension) * (1 - 1 / (4 * dimension) + 1 / (21 * dimension**2))
    growth = jnp.exp(jnp.minimum(rate["step"] * (jnp.linalg.norm(path) / expected_length - 1), 1))
    # The shape keeps unit size, so that `step` alone says how large the cloud is.
    size = jnp.sqrt((shape * shape).sum() / dimension)
    step = jnp.minimum(cloud.step * growth * size, 0.5)
    mean = cloud.mean + box.width * (cloud.step * _transform(cloud.shape, shift))

    leader = cloud.scores.take(first)
    improved = search.beats(leader, cloud.best)
    best, stalled = select(improved, leader, cloud.best), jnp.where(improved, 0, cloud.stalled + 1)
    spread = jnp.maximum(common.value_range(cloud.scores.value), 0.5 * cloud.spread)
    eps = float(np.finfo(box.dtype).eps)
    resolution = eps * (box.relative(abs(mean)).max() + 1e-3)
    feasible = True if leader.violation is None else search.relax(leader).violation == 0
    settled = (spread <= common.rounding(best.value)) | (
        30 * spread < best.value - search.best.value
    )
    return cloud.replace(
        mean=mean,
        step=step,
        shape=shape / size,
        path=path,
        scores=leader.worst(cloud.scores.value.shape),
        batch=jnp.int32(0),
        generation=cloud.generation + 1,
        best=best,
        spread=spread,
        stalled=stalled,
        finished=~(step > resolution)
        | (stalled > rate["patience"] + cloud.generation / 3)
        | (settled & feasible & (cloud.generation > 2)),
    )


def _draw(search: Search, count: int) -> Array:
    """Pairs of opposite draws, which cancel much of what ripples and noise add to a step."""
    z = search.stream.normal("cloud", (search.box.dimension, -(-count // 2)), search.box.dtype)
    return jnp.concatenate([z, -z], 1)[:, :count]


def _variance_of_shift(weight: Array, count: int) -> Array:
    """The variance that chance alone gives a weighted sum of draws."""
    weight = jnp.pad(weight.reshape(-1, count), ((0, 0), (0, count % 2)))
    return (jnp.subtract(*jnp.split(weight, 2, 1)) ** 2).sum()


def _transform(shape: Array, z: Array) -> Array:
    return common.product(shape, z) if len(shape) <= MOST_DENSE else shape * z


def _fold(box: Box, points: Array) -> Array:
    """Mirrors at the walls and rounds off the crease, so that an optimum there is a smooth bowl.

    Clipping would put a plateau beyond each wall. Away from the walls nothing changes.
    """
    low = box.relative(points - box.lower) + _MARGIN
    period = 2 + 4 * _MARGIN
    low = abs(low - period * jnp.round(low / period))
    high = 1 + 2 * _MARGIN - low
    nearest = jnp.minimum(low, high)
    depth = box.width * jnp.where(
        nearest < 2 * _MARGIN, nearest**2 / (4 * _MARGIN), nearest - _MARGIN
    )
    folded = jnp.where(low < high, box.lower + depth, box.upper - depth)
    return jnp.where(_is_clear(box, points), points, folded)


def _unfold(box: Box, points: Array) -> Array:
    low, high = box.relative(points - box.lower), box.relative(box.upper - points)
    depth = box.width * (jnp.sqrt(4 * _MARGIN * jnp.maximum(jnp.minimum(low, high), 0)) - _MARGIN)
    unfolded = jnp.where(low < high, box.lower + depth, box.upper - depth)
    return jnp.where(_is_clear(box, points), points, unfolded)


def _is_clear(box: Box, points: Array) -> Array:
    margin = _MARGIN * box.width
    clear = (points >= box.lower + margin) & (points <= box.upper - margin)
    return clear if box.periodic is None else clear | box.periodic
