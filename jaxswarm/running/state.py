"""The one pytree that holds a search."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxswarm.core.archive import Archive
from jaxswarm.core.box import Box
from jaxswarm.core.policy import Policy, static
from jaxswarm.core.score import Score
from jaxswarm.core.stream import Stream
from jaxswarm.problem.layout import Layout, is_key


class Setup(struct.PyTreeNode):
    """What stays fixed while a search runs."""

    policy: Policy
    box: Box
    seed: Array  # Two 32-bit words.
    x0: Array | None  # (dimension, starts)
    max_evals: Array
    target: Array
    patience: Array
    valid: Array  # False if a traced seed was negative.
    history_stride: Array
    layout: Layout = struct.field(pytree_node=False)
    history_size: int = static(0)
    shows: frozenset[str] = static(frozenset())  # As in `Search`.
    tolerance: Array | None = None  # Of each equality, as a column.

    @property
    def constrained(self) -> bool:
        return "constraints" in self.shows

    def showing(self, **things: bool) -> Setup:
        return self.replace(shows=self.shows | {name for name, shown in things.items() if shown})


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

    best_x: Array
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


class State(struct.PyTreeNode):
    """A whole search, with the points that it wants evaluated next."""

    setup: Setup
    run: Run
    pending: Batch
    asked: Array
    # The box rounded inward to float32, if the state is float64 without JAX's x64 setting.
    narrow_box: Box | None = None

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
