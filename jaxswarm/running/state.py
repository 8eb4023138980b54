"""The one pytree that holds a search."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxswarm.core.archive import Archive
from jaxswarm.core.box import Box
from jaxswarm.core.chart import Chart
from jaxswarm.core.evaluation import Sizes
from jaxswarm.core.policy import Policy, static
from jaxswarm.core.score import Score
from jaxswarm.core.stream import Stream
from jaxswarm.problem.constraints import Outline
from jaxswarm.problem.layout import Layout, is_key
from jaxswarm.problem.variables import Codec
from jaxswarm.running.noise import Confirmation, confirming_evals
from jaxswarm.running.projection import Planes
from jaxswarm.running.records import Record

_MOST_SLOPES = 2**24  # Constraints times variables.


class Row(NamedTuple):
    """What each row of a batch may have for itself. None is what they share."""

    least: Any = None
    most: Any = None
    x0: Any = None
    valid: Any = None


class Known(NamedTuple):
    points: Any  # (dimension, count)
    score: Score  # As the user gave it, with any NaN.


class Setup(struct.PyTreeNode):
    """What stays fixed while a search runs."""

    policy: Policy
    box: Box
    seed: Array  # Two 32-bit words.
    x0: Array | None  # (dimension, starts)
    max_evals: Array
    target: Array
    patience: Array
    valid: Array  # False if a traced seed was negative, or a fit has too few readings.
    history_stride: Array
    layout: Layout = struct.field(pytree_node=False)
    history_size: int = static(0)
    shows: frozenset[str] = static(frozenset())  # As in `Search`.
    tolerance: Any = None  # Of each equality, as a column.
    agreement: Array | None = None  # 0 for as many starts as convince a fit.
    n_minima: int = static(0)
    sizes: Sizes = static(Sizes())
    logarithmic: Array | None = None  # A mask, as a column.
    is_open: bool = static(False)
    planes: Planes | None = None
    known: Known | None = None
    record_size: int = static(0)
    extra: Any = None  # Like what a compiled `Output` carries, in NaN or else 0.
    confirming_evals: Any = None  # Under noise, those kept back for the final value.

    @property
    def search_evals(self) -> Array:
        return (
            self.max_evals
            if self.confirming_evals is None
            else self.max_evals - self.confirming_evals
        )

    @property
    def n_known(self) -> int:
        return 0 if self.known is None else self.known.points.shape[1]

    def inward(self, points: Array) -> Array:
        return points if self.chart is None else self.chart.inward(points)

    @property
    def learned(self) -> dict[str, Any]:
        """What calls from Python have shown, as plain data that `having_learned` takes."""
        return {"sizes": saved_sizes(self.sizes), "noise": "noise" in self.shows}

    def having_learned(self, learned: dict[str, Any]) -> Setup:
        setup = self.sized(read_sizes(learned.get("sizes")))
        return setup.with_noise() if learned.get("noise") else setup

    def with_noise(self) -> Setup:
        return self.replace(confirming_evals=confirming_evals(self.max_evals)).showing(noise=True)

    @property
    def chart(self) -> Chart | None:
        """None where policies move in the user's own coordinates."""
        if self.logarithmic is None and not self.is_open:
            return None
        start = self.x0[:, :1] if self.is_open and self.x0 is not None else None
        return Chart(self.box, self.logarithmic, start)

    def spread_points(self, count: int) -> Array:
        """Fixed points across the box, or near the start where it is open."""
        if (chart := self.chart) is None:
            return self.box.spread_points(count)
        return self.box.snap(chart.outward(chart.inner.spread_points(count)))

    def of_row(self, row: Row) -> Setup:
        shared = self.box.least, self.box.most, self.x0
        least, most, x0 = (
            one if own is None else own for own, one in zip(row, shared, strict=False)
        )
        valid = self.valid if row.valid is None else self.valid & row.valid
        return self.replace(box=self.box.replace(least=least, most=most), x0=x0, valid=valid)

    def sized(self, sizes: Sizes) -> Setup:
        """The setup once it is known how many outputs the functions have."""
        if sizes == Sizes():
            return self
        slopes = (sizes.inequalities + sizes.equalities) * self.box.dimension
        shown = {
            "constraints": sizes.outline is not None,
            "residuals": sizes.residuals > 0,
            "each constraint": 0 < slopes <= _MOST_SLOPES,
        }
        return self.replace(sizes=sizes, shows=self.shows - {"unsized"}).showing(**shown)

    @property
    def constrained(self) -> bool:
        return "constraints" in self.shows

    def showing(self, **things: bool) -> Setup:
        return self.replace(shows=self.shows | {name for name, shown in things.items() if shown})


def saved_sizes(sizes: Sizes) -> tuple[Any, ...]:
    """As plain data, which `read_sizes` takes."""
    outline = sizes.outline and (sizes.outline.layout.blank, sizes.outline.origin_indices)
    return *sizes[:-1], outline


def read_sizes(saved: Any) -> Sizes:
    if saved is None:
        return Sizes()
    *counts, outline = saved
    return Sizes(*counts, outline=outline and Outline(Layout.of(outline[0]), outline[1].tobytes()))  # type: ignore[misc]


class History(struct.PyTreeNode):
    """Entry i is the last step that ended within (i + 1) * stride evaluations."""

    value: Array
    nit: Array  # -1 where no step ended.
    choice: Array

    @classmethod
    def blank(cls, size: int, dtype: Any) -> History:
        unset = jnp.full(size, -1, jnp.int32)
        return cls(jnp.full(size, jnp.inf, dtype), unset, unset)


class Tally(struct.PyTreeNode):
    """What a search has found and spent."""

    best_x: Any
    best: Score
    steps: Array
    nfev: Array
    njev: Array
    n_nonfinite: Array
    improved_at: Array
    status: Array
    varied: Array  # Whether two points have had different scores.
    first_violation: Array | None
    history: History | None
    scales: Array | None = None  # Each signed constraint's typical size, as a column.
    constraints: Array | None = None  # At the best point: as the user gave them, and then signed.
    extra: Any = None  # At the best point.
    aside: Array | None = None  # Evaluations, less the points of the policy's finished steps.
    idle: Array | None = None  # As in `Search`.
    record: Record | None = None
    confirmation: Confirmation | None = None

    @property
    def n_proposed(self) -> Array:
        return self.nfev if self.aside is None else self.nfev - self.aside


class KeyWords(struct.PyTreeNode):
    """A JAX key in a policy's memory, as plain words that can be packed and saved."""

    words: Array
    impl: Any = static(None)


def stored(memory: Any) -> Any:
    """A memory as a run holds it. A Python number would compile the loop a second time."""

    def store(leaf: Any) -> Any:
        if is_key(leaf):
            return KeyWords(jax.random.key_data(leaf), jax.random.key_impl(leaf))
        weak = not isinstance(leaf, Array) or leaf.weak_type
        return jnp.asarray(leaf, jnp.result_type(leaf)) if weak else leaf

    return jax.tree.map(store, memory)


class Run(struct.PyTreeNode):
    """What changes from step to step."""

    stream: Stream
    tally: Tally
    memory: Any
    archive: Archive | None = None

    @property
    def recalled(self) -> Any:
        """The memory as its policy made it."""

        def recall(node: Any) -> Any:
            is_words = isinstance(node, KeyWords)
            return jax.random.wrap_key_data(node.words, impl=node.impl) if is_words else node

        return jax.tree.map(recall, self.memory, is_leaf=lambda node: isinstance(node, KeyWords))


class Batch(struct.PyTreeNode):
    """A proposal made safe: within the box and within the budget."""

    points: Array
    live: Array
    wants_gradient: Array | bool
    tags: Any = None
    confirms: Any = None  # Under noise, whether it evaluates the best estimate afresh.


class Ledger(struct.PyTreeNode):
    """NumPy's account of the points that are out, when they come and go one by one."""

    points: Any  # (out, dimension), in the order that they were handed out.
    columns: Any  # Each one's place in the pending step, or -1.
    told: Any  # Which columns of that step are in,
    held: Any  # and their `Evaluation`; None before the first.
    improvised: Any
    last_asked: Any


class State(struct.PyTreeNode):
    """A whole search, with the points that it wants evaluated next."""

    setup: Setup
    run: Run
    pending: Batch
    asked: Any
    # The box rounded inward to float32, if the state is float64 without JAX's x64 setting.
    narrow_box: Box | None = None
    ledger: Ledger | None = None
    codec: Codec | None = static(None)

    @property
    def live(self) -> Array:
        """Which of the points from `ask` count; the rest is padding."""
        return self.pending.live

    @property
    def done(self) -> Array:
        """Whether the search has stopped."""
        return self.run.tally.status != 0

    @property
    def policy(self) -> Policy:
        return self.setup.policy

    @property
    def memory(self) -> Any:
        """The policy's own memory, such as its particles."""
        return self.run.recalled
