"""Topologies: whose personal best each particle follows. A particle is its own neighbour."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array, lax

from jaxswarm.core.score import Score, take
from jaxswarm.core.stream import Stream

TOPOLOGIES = ("global", "ring", "dynamic")
MOST_LINKED = 8192  # A graph's memory grows with the square of the swarm.
_INDEX_BITS = 15


def check_linkable(count: int) -> None:
    if count > MOST_LINKED:
        raise ValueError(
            f"the dynamic topology takes n_particles up to {MOST_LINKED:,}, not {count:,}; use "
            'PSO with topology="ring" or "global" for larger swarms'
        )


def ring_leaders(best: Score) -> Array:
    """The index of the best of each particle and its two neighbours."""
    count = best.value.size
    own = leader = lax.iota(jnp.int32, count)
    for neighbour in (jnp.where(own > 0, own, count) - 1, jnp.where(own < count - 1, own + 1, 0)):
        leader = jnp.where(best.take(neighbour).beats(best.take(leader)), neighbour, leader)
    return leader


def ring_links(count: int) -> Array:
    """The symmetric adjacency matrix of a ring."""
    index = lax.iota(jnp.int32, count)
    apart = abs(index[:, None] - index)
    return (apart <= 1) | (apart == count - 1)


def linked_leaders(links: Array, ranks: Array) -> Array:
    """The index of each particle's best neighbour in a graph."""
    # The index rides in the low bits of the rank, so one minimum finds both.
    tagged = (ranks << _INDEX_BITS) | lax.iota(jnp.int32, ranks.size)
    return jnp.where(links, tagged[:, None], tagged).min(0) & (2**_INDEX_BITS - 1)


def draw_partners(ranks: Array, stream: Stream) -> Array:
    """For each particle the rank of another, by a roulette that weighs the worst 1, the best N."""
    count = ranks.size
    weight = (count - ranks).astype(jnp.float32)
    ticket = jnp.floor(stream.uniform("roulette", (count,)) * (count * (count + 1) / 2 - weight))
    ticket += jnp.where(ticket >= weight * (weight - 1) / 2, weight, 0)  # Skips its own tickets.
    return count - ((1 + jnp.sqrt(1 + 8 * ticket)) / 2).astype(jnp.int32)


def rewire(links: Array, ranks: Array, improved: Array, stream: Stream) -> Array:
    """The dynamic topology of Oliveira et al., with a failure threshold of 1.

    Each particle that did not improve draws a partner. The two link if the partner has just
    improved, and part if not.
    """
    drawn = jnp.where(improved, -1, draw_partners(ranks, stream))
    # Without the barrier XLA repeats the draw for each of the N x N pairs.
    drawn, improved = lax.optimization_barrier((drawn, improved))
    met = (ranks[:, None] == drawn) | (drawn[:, None] == ranks)
    return jnp.where(met, improved[:, None] | improved, links)


def follow(best_x: Array, leaders: Array) -> Array:
    """The personal bests of the leaders."""
    # Without the barriers XLA finds each leader again for every coordinate, and then cannot
    # vectorise the update that uses it.
    return lax.optimization_barrier(take(best_x, lax.optimization_barrier(leaders)))
