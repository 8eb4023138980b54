"""Particle swarm optimisation on the flock."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp

from jaxswarm.core.policy import Feedback, Proposal, Search, static
from jaxswarm.moves import neighbours
from jaxswarm.moves.flock import Flock, FlockMove
from jaxswarm.moves.swarm import ACCELERATION, INERTIA, MAX_SPEED, Swarm


class ParticleMove(FlockMove):
    """v = w v + c1 r1 (p - x) + c2 r2 (n - x), constricted as by Clerc and Kennedy (2002)."""

    topology: str = static("ring")

    def init(self, search: Search) -> Flock:
        flock = Flock.scattered(search)
        links = neighbours.ring_links(flock.improved.size) if self.topology == "dynamic" else None
        return flock.replace(velocity=flock.best_x, links=links).at_rest()

    def ask(self, flock: Flock, search: Search) -> Proposal:
        best = search.relax(flock.best)
        if self.topology == "global":
            leaders = jnp.full(best.value.shape, best.argbest())
        elif self.topology == "ring":
            leaders = neighbours.ring_leaders(best)
        else:
            assert flock.links is not None
            leaders = neighbours.linked_leaders(flock.links, best.ranks())
        followed = neighbours.follow(flock.best_x, flock.moving(leaders))
        members: Any = flock.position, flock.velocity, flock.best_x, flock.best
        swarm = Swarm(*flock.moving(members)).accelerate(
            followed, search, INERTIA, ACCELERATION, ACCELERATION, MAX_SPEED
        )
        return Proposal(flock.unless_unevaluated(swarm.destination))

    def tell(self, flock: Flock, feedback: Feedback, search: Search) -> Flock:
        assert flock.position is not None
        box, points = search.box, feedback.points
        step = box.difference(points, flock.moving(flock.position))
        step = jnp.where((points == box.lower) | (points == box.upper), -step, step)
        position, velocity = flock.moved((flock.position, flock.velocity), (points, step))
        flock, links = flock.selected(feedback, search)[0], flock.links
        if links is not None:
            ranks = search.relax(flock.best).ranks()
            links = neighbours.rewire(links, ranks, flock.improved, search.stream)
        return flock.replace(position=position, velocity=velocity, links=links)
