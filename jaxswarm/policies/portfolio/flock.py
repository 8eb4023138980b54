"""A population of personal bests, moved by PSO or by differences between its members.

It is several swarms large, and each step moves one swarm's worth of it.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxswarm.core.policy import Feedback, Search
from jaxswarm.core.score import select, take
from jaxswarm.policies import automata, neighbours
from jaxswarm.policies.portfolio import common
from jaxswarm.policies.pso import ACCELERATION, INERTIA, MAX_SPEED
from jaxswarm.policies.swarm import Swarm

SWARMS = 4
_CROSSOVERS = (0.1, 0.6, 1.0)


class Flock(struct.PyTreeNode):
    members: Swarm
    improved: Array
    links: Array | None
    crossover_odds: Array
    steps: Array  # Since it was scattered.
    restarts: Array
    finished: Array


def init(search: Search, count: int, dynamic: bool) -> Flock:
    """Uniform points, which the first `SWARMS` steps evaluate."""
    size = SWARMS * count
    points = search.sample("flock", size)
    return Flock(
        members=Swarm(points, jnp.zeros_like(points), points, search.best.worst((size,))),
        improved=jnp.zeros(size, bool),
        links=neighbours.ring_links(size) if dynamic else None,
        crossover_odds=automata.uniform(len(_CROSSOVERS)),
        steps=jnp.int32(0),
        restarts=jnp.int32(0),
        finished=jnp.bool_(False),
    )


def restart(flock: Flock, search: Search) -> Flock:
    fresh = init(search, flock.improved.size // SWARMS, flock.links is not None)
    return fresh.replace(restarts=flock.restarts + 1)


def _turn(flock: Flock, tree: Swarm | Array) -> Swarm:
    """The part of `tree` that moves in this step."""
    count = flock.improved.size // SWARMS
    start = flock.steps % SWARMS * count
    return jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, count, a.ndim - 1), tree)


def ask_scattered(flock: Flock, search: Search) -> Array:
    return _turn(flock, flock.members).position


def ask_pso(flock: Flock, search: Search, topology: str) -> Array:
    best = search.relax(flock.members.best)
    if topology == "global":
        leaders = jnp.full(best.value.shape, best.argbest())
    elif topology == "ring":
        leaders = neighbours.ring_leaders(best)
    else:
        assert flock.links is not None
        leaders = neighbours.linked_leaders(flock.links, best.ranks())
    followed = neighbours.follow(flock.members.best_x, _turn(flock, leaders))  # type: ignore[arg-type]
    swarm = _turn(flock, flock.members)
    return swarm.accelerate(
        followed, search, INERTIA, ACCELERATION, ACCELERATION, MAX_SPEED
    ).destination


def _crossover(flock: Flock, search: Search) -> Array:
    odds = flock.crossover_odds[:, None] + 0.1
    shape = len(_CROSSOVERS), flock.improved.size // SWARMS
    return automata.choose(jnp.broadcast_to(odds, shape), search.stream, "crossover")


def ask_differential(flock: Flock, search: Search) -> Array:
    """p + F (elite - p) + F (a - b), crossed with p, as in JADE (Zhang and Sanderson, 2009)."""
    box, stream, members = search.box, search.stream, flock.members
    own = _turn(flock, members).best_x
    size, count = flock.improved.size, own.shape[1]
    a, b, *rivals = stream.integers("partners", (6, count), size)
    elite, best = rivals[0], search.relax(members.best)
    for rival in rivals[1:]:
        elite = jnp.where(best.take(rival).beats(best.take(elite)), rival, elite)
    elite, a, b = jnp.split(neighbours.follow(members.best_x, jnp.concatenate([elite, a, b])), 3, 1)
    factor = 0.4 + 0.6 * stream.uniform("factor", (count,), box.dtype)
    mutant = own + factor * (box.difference(elite, own) + box.difference(a, b))
    mutant = jnp.where(box.outside(mutant), own / 2 + box.confine(mutant) / 2, mutant)
    draws = stream.uniform("crossed", own.shape)
    rate = take(jnp.asarray(_CROSSOVERS, jnp.float32), _crossover(flock, search))
    return jnp.where(draws <= jnp.maximum(rate, draws.min(0)), mutant, own)


def tell(flock: Flock, feedback: Feedback, search: Search, differential: Array) -> Flock:
    box, swarm, count = search.box, _turn(flock, flock.members), feedback.live.size
    # Equal scores move too, so that the flock drifts across plateaus.
    moves = ~search.beats(swarm.best, feedback.score)
    improved = search.beats(feedback.score, swarm.best)
    best_x = jnp.where(moves, feedback.points, swarm.best_x)
    velocity = box.difference(feedback.points, swarm.position)
    on_wall = (feedback.points == box.lower) | (feedback.points == box.upper)
    swarm = Swarm(
        position=jnp.where(differential, best_x, feedback.points),
        velocity=jnp.where(differential, 0, jnp.where(on_wall, -velocity, velocity)),
        best_x=best_x,
        best=select(moves, feedback.score, swarm.best),
    )

    def put(whole: Array, part: Array) -> Array:
        start = flock.steps % SWARMS * count
        return lax.dynamic_update_slice_in_dim(whole, part, start, whole.ndim - 1)

    members, recent = jax.tree.map(put, (flock.members, flock.improved), (swarm, improved))
    links = flock.links
    if links is not None:
        links = neighbours.rewire(links, search.relax(members.best).ranks(), recent, search.stream)
    winner = search.relax(feedback.score).argbest()
    taught = differential & take(improved, winner) & (flock.steps >= SWARMS)
    odds = automata.reinforce(
        flock.crossover_odds, take(_crossover(flock, search), winner), taught, 0.05, 0
    )
    spread, best = common.value_range(members.best.value), members.best.value.min()
    settled = (spread <= common.rounding(best)) | (30 * spread < best - search.best.value)
    if members.best.violation is not None:
        settled &= common.value_range(members.best.violation) <= common.rounding(
            members.best.violation.min()
        )
    return Flock(
        members,
        recent,
        links,
        odds,
        flock.steps + 1,
        flock.restarts,
        settled & (flock.steps > 4 * SWARMS),
    )


def elite_centre(flock: Flock, search: Search) -> Array:
    """The mean of the best quarter."""
    members = flock.members
    count = flock.improved.size // 4
    offsets = search.box.difference(members.best_x, search.best_x) / count
    chosen = members.best.ranks() < count
    return search.box.confine(search.best_x + jnp.where(chosen, offsets, 0).sum(1, keepdims=True))


def vitals(flock: Flock, search: Search) -> Array:
    members, box, odds = flock.members, search.box, flock.crossover_odds
    return common.vitals(
        size=abs(box.relative(box.difference(members.best_x, members.best_x[:, :1]))).mean(),
        spread=common.value_range(members.best.value),
        best=members.best.value.min(),
        age=flock.steps * (flock.improved.size // SWARMS),
        restarts=flock.restarts,
        own=(3 * flock.improved.mean(), 3 * odds[0] - 1, 3 * odds[1] - 1),
    )
