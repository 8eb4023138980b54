"""The policy protocol: how a swarm moves.

Points are columns: a swarm is an array of shape (dimension, particles), which keeps the
particles in the vector lanes of a CPU.
"""

from __future__ import annotations

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxswarm.core.archive import Archive
from jaxswarm.core.box import Box
from jaxswarm.core.evaluation import Evaluation, Sizes
from jaxswarm.core.minima import Minima
from jaxswarm.core.score import Score, take
from jaxswarm.core.stages import Stage, Staging
from jaxswarm.core.stream import Stream

MAX_PARTICLES = 30_000
# What a problem may show. The first three are slopes, which are traced only if a policy uses them.
SLOPES = frozenset({"gradient", "residual slopes", "constraint slopes"})
SHOWABLE = SLOPES | {
    "residuals",
    "constraints",
    "equalities",
    "integers",
    "many integers",  # A third of the variables, or more.
    "few variables",
    "each constraint",  # Their number is known, and their slopes fit in memory.
    "unsized",  # No call has shown yet how many constraints or residuals there are.
    "repeats",  # A point that has been evaluated before costs nothing.
    "dear",  # The budget is so small that a surrogate is worth its time.
    "wide steps",  # The user chose how many points a step has.
    "loose",  # Points may be asked for, and told, outside the policy's steps.
    "noise",
    "key",  # The objective takes a fresh random key.
    "guards",  # Some have `keep_feasible`.
}
FEW_VARIABLES = 200  # Up to here a method may solve a dense system at each step.


def static(default: Any) -> Any:
    """A field that fixes shapes or structure. Changing it recompiles."""
    return struct.field(pytree_node=False, default=default)


class Search(struct.PyTreeNode):
    """All that a policy may know of the search. In `tell` it includes the newest points."""

    box: Box
    stream: Stream  # New at each step; `ask` and the `tell` that answers it share one.
    best_x: Array  # (dimension, 1)
    best: Score
    nfev: Array
    max_evals: Array
    slack: Array | None = None  # The violation forgiven for now, if there are equalities.
    tolerance: Array | None = None  # Of each equality, as a column.
    idle: Array | None = None  # Steps in a row that proposed only points which cost no call.
    archive: Archive | None = None  # If the policy has an `archive_size`.
    shows: frozenset[str] = static(frozenset())  # Some of SHOWABLE.
    n_points: int = static(1)  # The most columns that a proposal may have.
    n_starts: int = static(0)  # The points of `x0`, which take the first columns proposed.
    n_known: int = static(0)
    sizes: Sizes = static(Sizes())
    minima: Minima | None = None  # For a Portfolio's moves.
    n_minima: int = static(0)  # How many the user wants.
    wants_agreement: bool = static(False)

    @property
    def has_gradient(self) -> bool:
        return "gradient" in self.shows

    @property
    def counts_starts(self) -> bool:
        """Whether it matters where every attempt ends, and not only the best."""
        return self.wants_agreement or self.n_minima > 0

    @property
    def progress(self) -> Array:
        """The share of the budget that is spent."""
        return self.nfev.astype(self.box.dtype) / self.max_evals.astype(self.box.dtype)

    @property
    def bar(self) -> Array:
        """The value that an attempt must beat to matter: the best, or the last minimum wanted."""
        if self.minima is not None and self.n_minima > 1:
            return self.minima.bar
        return self.best.feasible_value

    def sample(self, name: str, count: int) -> Array:
        """`count` points, uniform in the box."""
        box = self.box
        return box.lower + box.width * self.stream.uniform(name, (box.dimension, count), box.dtype)

    def relax(self, score: Score) -> Score:
        """The score to steer by. A swarm cannot travel along an equality that it must hit."""
        if self.slack is None or score.violation is None:
            return score
        return score.replace(violation=jnp.maximum(score.violation - self.slack, 0))

    def beats(self, score: Score, other: Score) -> Array:
        """Where `score` is strictly better than `other`, once both are relaxed."""
        return self.relax(score).beats(self.relax(other))


class Proposal(struct.PyTreeNode):
    """What `ask` returns. The loop confines and rounds the points, and enforces the budget."""

    points: Array  # (dimension, n_points)
    live: Array | None = None  # Which columns to evaluate; None for all.
    # True asks for the value and slopes of the first column alone, if the search shows any.
    wants_gradient: Array | bool = False
    tags: Any = None  # Arrays with a last axis of columns, which come back with the values.
    senses: Array | bool = False  # True for finite differences, which no projection may move.


class Feedback(struct.PyTreeNode):
    """What `tell` receives."""

    points: Array  # As proposed, but confined to the box, or replaced by the user's `x0`.
    live: Array
    score: Score  # Infinite where not live or not finite.
    evaluation: Evaluation | None = None  # What the score was derived from.
    tags: Any = None

    def head(self, count: int) -> Feedback:
        """The feedback on the first columns, without the tags."""
        evaluation = self.evaluation and self.evaluation.replace(slopes=None)
        parts = self.points, self.live, self.score, evaluation
        head = Feedback(*jax.tree.map(lambda leaf: leaf[..., :count], parts))
        if self.evaluation is None or head.evaluation is None:
            return head
        return head.replace(evaluation=head.evaluation.replace(slopes=self.evaluation.slopes))

    @property
    def gradient(self) -> Any:
        """Shape (dimension, 1), if the search has gradients."""
        return self.evaluation and self.evaluation.slopes and self.evaluation.slopes.value

    @property
    def features(self) -> Any:
        """Shape (n_features, dimension, n_points), if the policy reads any."""
        return self.evaluation and self.evaluation.features


class Decision(struct.PyTreeNode):
    """A record for PPO, with a leading axis of agents if there are several.

    With `reward` None, emit it as the action is chosen: training rewards the progress of the
    search from there on. Otherwise emit it once the reward is known.
    """

    made: Array
    observation: Array
    action: Array
    reward: Array | None = None


class Storable(struct.PyTreeNode):
    """An immutable pytree that files can name, without pickle: a policy or a part of one."""

    classes: ClassVar[dict[str, type[Storable]]] = {}

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        Storable.classes[cls.stored_name()] = cls

    @classmethod
    def stored_name(cls) -> str:
        # Our modules stay out of the name, so that moving a class breaks no saved file.
        ours = cls.__module__.startswith("jaxswarm.")
        return f"jaxswarm.{cls.__name__}" if ours else cls.__qualname__


class Policy(Storable):
    """Three pure functions, with numbers as traced leaves and structure as static fields.

    `memory` is any pytree whose shapes stay the same from step to step.
    """

    n_particles: int | None = static(None)

    uses_gradient: ClassVar[bool] = False
    keeps_minima: ClassVar[bool] = False
    # Up to this many bytes of points a step, a CPU runs searches faster side by side than in turn.
    lane_bytes: ClassVar[int] = 2**11

    def init(self, search: Search) -> Any:
        """The memory of a new search."""
        raise NotImplementedError

    def ask(self, memory: Any, search: Search) -> Proposal:
        """The points to evaluate next."""
        raise NotImplementedError

    def tell(self, memory: Any, feedback: Feedback, search: Search) -> tuple[Any, Decision | None]:
        """The memory after an evaluation, and a record of any decision taken."""
        raise NotImplementedError

    def staging(self, search: Search, split: bool) -> Staging:
        """The step as a batch runs it: in parts if `split`, and otherwise as one stage."""
        return Staging((Stage(self.ask, lambda *news: self.tell(*news)[0]),))

    def slopes(self, shows: frozenset[str]) -> frozenset[str]:
        """Which of SLOPES it would use on a problem that can show these things."""
        return frozenset({"gradient"} if self.uses_gradient else ())

    def makes_use_of(self, shown: str) -> bool:
        """Whether it has a method for problems that show this, of SHOWABLE."""
        return False

    def archive_size(self, search: Search) -> int:
        """How many of the latest points it needs in `search.archive`."""
        return 0

    def prepare(self, dimension: int, max_evals: int) -> Self:
        """This policy with its defaults filled in. Raises ValueError for a bad setting."""
        size = self.n_particles
        if size is None:
            size = self.default_particles(dimension, max_evals)
        if not isinstance(size, int | np.integer) or not 2 <= size <= MAX_PARTICLES:
            raise ValueError(
                f"n_particles must be an integer from 2 to {MAX_PARTICLES}, not {size!r}"
            )
        return self.replace(n_particles=int(size))

    def default_particles(self, dimension: int, max_evals: int) -> int:
        """A swarm that grows with the budget, in multiples of a CPU's vector width."""
        return 8 * min(max(round((max_evals / dimension**0.5) ** 0.5 / 16), 1), 8)

    @property
    def size(self) -> int:
        """`n_particles` of a prepared policy."""
        assert self.n_particles is not None, "the policy has not been prepared"
        return self.n_particles

    @property
    def n_points(self) -> int:
        """How many columns `ask` returns."""
        return self.size

    @property
    def feature_count(self) -> int:
        """How many of the user's features it reads for each coordinate."""
        return 0

    @property
    def choices(self) -> tuple[str, ...]:
        """The names of what it chooses between, for histories and plots."""
        return ()

    def choice(self, memory: Any) -> Array | int:
        """The index in `choices` that is in force, or -1."""
        return -1

    def iterations(self, memory: Any, steps: Array) -> Array:
        """What `Result.nit` reports, for methods whose iteration takes several steps."""
        return steps

    def improvise(self, memory: Any, search: Search, busy: Array) -> Array:
        """One more point, as a column, while those of its step are still out.

        `busy` has the points under way, and then NaN. By default it asks again with a new stream.
        """
        points = self.ask(memory, search).points
        point = take(points, search.stream.integers("improvised", (1,), points.shape[1]))
        # A step that draws nothing would give the same points again.
        is_busy = (search.box.snap(search.box.confine(point)) == busy).all(0).any()
        return jnp.where(is_busy, search.sample("improvised", 1), point)

    def estimate(self, memory: Any, search: Search) -> tuple[Array, Score]:
        """Under noise, the point that it thinks best, and what it expects there."""
        return search.best_x, search.best

    def minima(self, memory: Any) -> Minima | None:
        """The distinct minima found, if it `keeps_minima`."""
        return None

    def refuses(self, memory: Any) -> Array | bool:
        """True ends the search: the method is undefined for the values that it was told."""
        return False
