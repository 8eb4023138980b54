"""The moves that take part in one search, and the routing of a step to the one with the turn."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxswarm.core.minima import Minima
from jaxswarm.core.policy import Feedback, Proposal, Search, static
from jaxswarm.moves.common import when
from jaxswarm.moves.flock import FlockMove
from jaxswarm.moves.move import Move

OPENING = -1
Memories = dict[str, Any]


def lookup(table: dict[int, Any], index: Array) -> Any:
    """`table[index]`, for a traced index that is among its keys."""
    first, *others = table.values()
    if all(other == first for other in others):
        return first
    found = jnp.asarray(first)
    for key, value in table.items():
        found = found if value == first else jnp.where(index == key, value, found)
    return found


class Share(struct.PyTreeNode):
    """A kin's part of a widened proposal: its tags, and how many columns were its own."""

    tags: Any
    count: int = static(0)


@dataclasses.dataclass(frozen=True)
class Kin:
    """Moves that differ only in their numbers, by their index. They are compiled as one."""

    members: dict[int, Move]

    @property
    def first(self) -> Move:
        return next(iter(self.members.values()))

    @property
    def memory_name(self) -> str:
        return self.first.memory_name

    def has(self, index: Array) -> Array:
        return functools.reduce(jnp.logical_or, [index == key for key in self.members])

    def move(self, index: Array) -> Move:
        """The member with this index."""
        settings = zip(*map(jax.tree.leaves, self.members.values()), strict=True)
        leaves = [lookup(dict(zip(self.members, each, strict=True)), index) for each in settings]
        return jax.tree.unflatten(jax.tree.structure(self.first), leaves)

    def modes(self, search: Search) -> list[Kin]:
        each = zip(*(move.modes(search) for move in self.members.values()), strict=True)
        return [Kin(dict(zip(self.members, moves, strict=True))) for moves in each]

    def enter(self, index: Array, memories: Memories, search: Search) -> Memories:
        memory = self.move(index).enter(memories[self.memory_name], search, memories)
        return self._with(memory, memories)

    def ask(self, index: Array, memories: Memories, search: Search) -> Proposal:
        proposal = self.move(index).ask(memories[self.memory_name], search)
        dimension, shape = search.box.dimension, proposal.points.shape
        if len(shape) != 2 or shape[0] != dimension or not 1 <= shape[1] <= search.n_points:
            raise ValueError(
                f"move {self.first.name!r} must propose points of shape ({dimension}, from 1 to "
                f"{search.n_points}), not {shape}"
            )
        return proposal

    def tell(
        self, index: Array, memories: Memories, feedback: Feedback, search: Search
    ) -> Memories:
        memory = self.move(index).tell(memories[self.memory_name], feedback, search)
        return self._with(memory, memories)

    def finished(self, index: Array, memories: Memories) -> Array | bool:
        return self.move(index).finished(memories[self.memory_name]) & (index != OPENING)

    def booked(self, index: Array, memories: Memories, minima: Minima, search: Search) -> Minima:
        """The minima with the end of this move's attempt."""
        arrival = self.move(index).arrival(memories[self.memory_name], search)
        return minima if arrival is None else minima.add(arrival, search.box, search.n_minima)

    def _with(self, memory: Any, memories: Memories) -> Memories:
        return memories | {self.memory_name: memory}


class Roster:
    """Holds the opening, and the moves that are usable."""

    def __init__(self, moves: Sequence[Move], choices: Sequence[str]) -> None:
        self.moves = {OPENING: FlockMove("opening")} | {
            choices.index(move.name): move for move in moves
        }
        grouped: dict[Any, dict[int, Move]] = {}
        for index, move in self.moves.items():
            likeness = type(move), move.memory_name, jax.tree.structure(move.replace(name=""))
            grouped.setdefault(likeness, {})[index] = move
        self.kins = [Kin(members) for members in grouped.values()]

    def kin_of(self, index: Array) -> Any:
        return lookup({i: k for k, kin in enumerate(self.kins) for i in kin.members}, index)

    def init(self, search: Search) -> Memories:
        memories: Memories = {}
        for kin in self.kins:
            own = kin.first.init(search)
            memories[kin.memory_name] = jax.tree.map(
                lambda shared, new: new if shared is None else shared,
                memories.get(kin.memory_name, own),
                own,
                is_leaf=lambda node: node is None,
            )
        return memories

    def ask(self, index: Array, memories: Memories, search: Search) -> Proposal:
        """A proposal of `n_points` columns, with a place in its tags for those of each kin."""
        asks = [jax.jit(functools.partial(kin.ask, index, memories, search)) for kin in self.kins]
        forms = [ask.eval_shape() for ask in asks]

        def widened(place: int) -> Proposal:
            proposal = asks[place]()
            shares = [Share(jax.tree.map(jnp.zeros_like, f.tags), f.points.shape[1]) for f in forms]
            shares[place] = shares[place].replace(tags=proposal.tags)
            count = proposal.points.shape[1]
            live = jnp.ones(count, bool) if proposal.live is None else proposal.live
            spare = 0, search.n_points - count
            points = jnp.pad(proposal.points.astype(search.box.dtype), ((0, 0), spare), "edge")
            return Proposal(
                points,
                jnp.pad(live, spare),
                jnp.bool_(proposal.wants_gradient),
                shares,
                jnp.bool_(proposal.senses),
            )

        branches = [functools.partial(widened, place) for place in range(len(asks))]
        return lax.switch(self.kin_of(index), branches)

    def tell(
        self, index: Array, memories: Memories, feedback: Feedback, search: Search
    ) -> Memories:
        for kin, share in zip(self.kins, feedback.tags, strict=True):
            own = feedback.head(share.count).replace(tags=share.tags)
            tell = functools.partial(kin.tell, index, feedback=own, search=search)
            memories = when(kin.has(index), tell, memories)
        return memories

    def enter(self, index: Array, memories: Memories, search: Search) -> Memories:
        for kin in self.kins[1:]:
            enter = functools.partial(kin.enter, index, search=search)
            memories = when(kin.has(index), enter, memories)
        return memories

    def finished(self, index: Array, memories: Memories) -> Array:
        each = [kin.has(index) & kin.finished(index, memories) for kin in self.kins[1:]]
        return functools.reduce(jnp.logical_or, each)

    def booked(self, index: Array, memories: Memories, minima: Minima, search: Search) -> Minima:
        for kin in self.kins[1:]:
            if type(kin.first).arrival is not Move.arrival:
                book = functools.partial(kin.booked, index, memories, search=search)
                minima = when(kin.has(index), book, minima)
        return minima

    def report(self, index: Array, memories: Memories, search: Search) -> Array:
        def of(kin: Kin) -> Array:
            report = kin.move(index).report(memories[kin.memory_name], search)
            return report.as_vector(search.box.dtype)

        return lax.switch(self.kin_of(index), [functools.partial(of, kin) for kin in self.kins])
