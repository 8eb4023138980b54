"""The protocol of a move: one method, which a Portfolio gives turns to."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jaxswarm.core.minima import Arrival
from jaxswarm.core.policy import Feedback, Proposal, Search, Storable, static
from jaxswarm.core.score import Score


class Report(NamedTuple):
    """What a move tells the controller after its turn. The defaults say "not yet tried"."""

    size: Any = 1.0  # How far its points lie apart, in widths of the box.
    spread: Any = 0.0  # How far their values lie apart.
    best: Any = jnp.inf  # The best value of its current attempt.
    age: Any = 0  # Evaluations spent on that attempt.
    restarts: Any = 0  # Attempts so far.
    own: tuple[Any, Any, Any] = (0.0, 0.0, 0.0)  # Figures near 1 that are particular to the move.
    previous: tuple[Any, Any] = (jnp.inf, 0)  # The `best` and `age` of the attempt before.

    def as_vector(self, dtype: Any) -> Array:
        figures = *self[:5], *self.own, *self.previous
        return jnp.stack([jnp.asarray(figure, dtype) for figure in figures])


class Move(Storable):
    """Pure functions of a memory, which waits unchanged while other moves have the turn.

    Moves of one class that share a memory and differ only in their numbers share compiled code.

    Attributes:
        name: How a Portfolio's `schedule`, `choices` and weights refer to it.
        needs: What a problem must show, of `Search.shows`. Otherwise the move is left out.
        uses: The slopes that it takes if the problem has them, and does without if not.
        replaces: The names of moves that it makes needless, wherever its own needs are met.
    """

    name: str = static("")

    needs: ClassVar[frozenset[str]] = frozenset()
    uses: ClassVar[frozenset[str]] = frozenset()
    replaces: ClassVar[frozenset[str]] = frozenset()

    def init(self, search: Search) -> Any:
        """The memory of a new search: any pytree whose shapes then stay the same."""
        return ()

    def enter(self, memory: Any, search: Search, others: Mapping[str, Any]) -> Any:
        """The memory as a turn begins, and again whenever it has `finished`.

        `others` has every move's memory, by `memory_name`.
        """
        return memory

    def ask(self, memory: Any, search: Search) -> Proposal:
        """From 1 to `search.n_points` points to evaluate next."""
        raise NotImplementedError

    def tell(self, memory: Any, feedback: Feedback, search: Search) -> Any:
        """The memory after those very points were evaluated."""
        return memory

    def report(self, memory: Any, search: Search) -> Report:
        """How it is faring, for the controller."""
        return Report()

    def finished(self, memory: Any) -> Array | bool:
        """Whether its attempt is over, so that `enter` should begin another."""
        return False

    def arrival(self, memory: Any, search: Search) -> Arrival | None:
        """Where the attempt that has `finished` ended, if it seeks local minima."""
        return None

    def estimate(self, memory: Any, search: Search) -> tuple[Array, Score] | None:
        """If it allows for noise, the point that it thinks best, and what it expects there."""
        return None

    def improvise(self, memory: Any, search: Search, busy: Array) -> Array | None:
        """In its turn, one more point beside those under way, if it has a way of its own."""
        return None

    def archive_size(self, search: Search) -> int:
        """How many of the latest points it needs in `search.archive`."""
        return 0

    @property
    def memory_name(self) -> str:
        """Moves with the same one share a memory. Where one's `init` has None, another fills it."""
        return self.name

    @property
    def report_name(self) -> str:
        """What the controller files its report under."""
        return self.memory_name

    def modes(self, search: Search) -> tuple[Self, ...]:
        """Variants that each serve some memories alone, and faster. A batch groups by them."""
        return (self,)

    def mode(self, memory: Any, search: Search) -> Array | int:
        """The index in `modes` of the one that serves this memory."""
        return 0

    def phase(self, memory: Any) -> Array | int:
        """In a batch, searches in the lowest phase step first; see `Stage`."""
        return 0
