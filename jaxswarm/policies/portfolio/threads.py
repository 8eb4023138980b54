"""Routes each step to the move that has the turn, and restarts threads that have finished."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxswarm.core.policy import Feedback, Proposal, Search, static
from jaxswarm.core.score import select, take
from jaxswarm.policies.neighbours import TOPOLOGIES
from jaxswarm.policies.portfolio import cloud, common, descent, flock, probes
from jaxswarm.policies.portfolio.cloud import Cloud
from jaxswarm.policies.portfolio.common import briefly_when, when
from jaxswarm.policies.portfolio.moves import (
    BATCHES_OF,
    CLOUD,
    DESCENT,
    FLOCK,
    LOCAL_CLOUD,
    MOVES,
    PROBES,
    THREAD_OF,
)


def _of_move(table: list[int], move: Array) -> Array:
    """The opening, move -1, is the flock's like move 0."""
    return take(jnp.asarray(table, jnp.int32), jnp.maximum(move, 0))


def thread_of(move: Array) -> Array:
    return _of_move(list(THREAD_OF.values()), move)


def _is_cloud(thread: Array) -> Array:
    return (thread == CLOUD) | (thread == LOCAL_CLOUD)


class Threads(struct.PyTreeNode):
    """The two clouds share their compiled code: one is in use while the other is parked."""

    flock: flock.Flock
    cloud: Cloud
    parked: Cloud
    local: Array  # Whether the one in use is the local cloud.
    probes: probes.Probes
    descent: descent.Descent
    descended_to: Array  # The last best value that a descent found or started from.
    count: int = static(0)
    moves: tuple[str, ...] = static(())

    @classmethod
    def init(cls, search: Search, count: int, moves: tuple[str, ...]) -> Threads:
        waiting = cloud.init(search, count)
        return cls(
            flock.init(search, count, "dynamic" in moves),
            waiting,
            waiting,
            jnp.bool_(False),
            probes.init(search),
            descent.init(search),
            search.best.worst().value,
            count,
            moves,
        )

    def ask(self, move: Array, search: Search) -> Proposal:
        def whole(ask: Callable[..., Array], *inputs: Any) -> Callable[[], Proposal]:
            return lambda: Proposal(ask(*inputs), jnp.ones(self.count, bool), jnp.bool_(False))

        asks = {name: whole(flock.ask_pso, self.flock, search, name) for name in TOPOLOGIES}
        asks["differential"] = whole(flock.ask_differential, self.flock, search)
        asks["probes"] = whole(probes.ask, self.probes, search, self.count)
        clouds = [name for name in MOVES if name.endswith("cloud")]
        asks |= dict.fromkeys(clouds, whole(cloud.ask, self.cloud, search, self.count))
        asks |= dict.fromkeys(
            ("descent", "multistart"), lambda: descent.ask(self.descent, search, self.count)
        )
        scattered = whole(flock.ask_scattered, self.flock, search)
        branches = list(dict.fromkeys([scattered, *(asks[name] for name in self.moves)]))
        places = [branches.index(asks[name]) if name in self.moves else 0 for name in MOVES]
        unevaluated = (thread_of(move) == FLOCK) & (self.flock.steps < flock.SWARMS)
        return lax.switch(jnp.where(unevaluated, 0, _of_move(places, move)), branches)

    def tell(self, move: Array, feedback: Feedback, search: Search) -> Threads:
        thread = thread_of(move)
        led = (thread == DESCENT) & (feedback.score.value == search.best.value).any()
        news: dict[str, Any] = {"feedback": feedback, "search": search}
        tell_flock = functools.partial(
            flock.tell, differential=move == MOVES.index("differential"), **news
        )
        return self.replace(
            flock=when(thread == FLOCK, tell_flock, self.flock),
            cloud=when(_is_cloud(thread), functools.partial(cloud.tell, **news), self.cloud),
            probes=when(thread == PROBES, functools.partial(probes.tell, **news), self.probes),
            descent=briefly_when(
                thread == DESCENT, functools.partial(descent.tell, **news), self.descent
            ),
            descended_to=jnp.where(led, search.best.value, self.descended_to),
        )

    def vitals(self, move: Array, search: Search) -> Array:
        thread = thread_of(move)
        return jnp.select(
            [thread == FLOCK, thread == PROBES, thread == DESCENT],
            [
                flock.vitals(self.flock, search),
                probes.vitals(self.probes),
                descent.vitals(self.descent),
            ],
            cloud.vitals(self.cloud),
        )

    def finished(self, move: Array) -> Array:
        thread = thread_of(move)
        return (
            ((thread == FLOCK) & self.flock.finished)
            | (_is_cloud(thread) & self.cloud.finished)
            | ((thread == DESCENT) & self.descent.finished)
        )

    def hand_over(self, move: Array, search: Search) -> Threads:
        """Makes the thread of `move` ready for the next step."""
        thread = thread_of(move)
        local = jnp.where(_is_cloud(thread), thread == LOCAL_CLOUD, self.local)
        pair = self.cloud, self.parked
        active, parked = select(local != self.local, pair[::-1], pair)
        restart_cloud = functools.partial(self._restart_cloud, local=local, search=search)
        active = when(_is_cloud(thread) & active.finished, restart_cloud, active)
        batches = _of_move([BATCHES_OF.get(name, 1) for name in MOVES], move)
        # A descent leaves its own path for a better point that another move has found.
        overtaken = (move == MOVES.index("descent")) & (search.best.value != self.descended_to)
        return self.replace(
            flock=when(
                (thread == FLOCK) & self.flock.finished,
                functools.partial(flock.restart, search=search),
                self.flock,
            ),
            cloud=cloud.thin(active, jnp.where(_is_cloud(thread), batches, active.batches)),
            parked=parked,
            local=local,
            probes=select(
                self.probes.anchor.value != search.best.value,
                probes.resume(self.probes, search),
                self.probes,
            ),
            descent=when(
                (thread == DESCENT) & (self.descent.finished | overtaken),
                functools.partial(_restart_descent, move=move, overtaken=overtaken, search=search),
                self.descent,
            ),
            descended_to=jnp.where(overtaken, search.best.value, self.descended_to),
        )

    def _restart_cloud(self, old: Cloud, local: Array, search: Search) -> Cloud:
        """Small about the best point; or wide, first about the flock's elite and then anywhere."""
        centre = jnp.where(
            old.restarts == 0, flock.elite_centre(self.flock, search), search.sample("centre", 1)
        )
        step = jnp.where(local, common.log_uniform(search, "radius", 0.003, 0.06), 0.2)
        if search.box.integral is None:
            return cloud.restart(old, search, jnp.where(local, search.best_x, centre), step)
        near, held = _next_integers(search)
        fresh = cloud.restart(old, search, jnp.where(local, near, centre), step)
        return cloud.hold(fresh, local & held)


def _next_integers(search: Search) -> tuple[Array, Array]:
    """The best point with an integer changed by one, and which variables to hold there.

    Such a change is seldom a gain until the continuous variables have followed it.
    """
    box, integral = search.box, search.box.integral
    assert integral is not None
    draws = jnp.where(integral, search.stream.uniform("neighbour", integral.shape) - 0.5, 0)
    held = integral & ~integral.all() & (search.stream.uniform("hold", ()) < 0.75)
    change = jnp.where(held & (abs(draws) == abs(draws).max()), jnp.sign(draws), 0)
    return box.snap(box.confine(search.best_x + change)), held


def _restart_descent(
    old: descent.Descent, move: Array, overtaken: Array, search: Search
) -> descent.Descent:
    """From the best point; once that is done, from near it; or, for multistart, from anywhere."""
    box = search.box
    hop = search.stream.normal("hop", search.best_x.shape, box.dtype)
    hop *= jnp.where(overtaken, 0, common.log_uniform(search, "hop size", 0.01, 0.3))
    near = search.best_x + box.width * hop
    return descent.restart(
        old, search, jnp.where(move == MOVES.index("descent"), near, search.sample("start", 1))
    )
