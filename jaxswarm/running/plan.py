"""Numbers the searches of a batch."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from jaxswarm.problem.layout import is_traced
from jaxswarm.running.engine import Shared, Ticket
from jaxswarm.running.job import Job
from jaxswarm.running.setup import prepare_policy, sized_like
from jaxswarm.running.state import Setup

MOST_SEARCHES = 1_000_000_000


@dataclasses.dataclass(frozen=True)
class Plan:
    job: Job
    policies: Any  # Those of a list, stacked.
    sizes: tuple[int | None, ...]  # Of policies, rows and runs; None for an absent axis.

    @classmethod
    def of(cls, job: Job, policies: list[Any], runs: int | None) -> Plan:
        stacked = _stack(policies, job.setup) if policies else None
        plan = cls(job, stacked, (len(policies) or None, job.n_rows, runs))
        if not plan.shape:
            raise ValueError(
                "a batch needs runs=, or rows to map over by in_axes=, bounds_axes= or x0_axes="
            )
        if plan.total > MOST_SEARCHES:
            raise ValueError(
                f"runs and rows make {plan.total:,} searches; at most {MOST_SEARCHES:,}"
            )
        return plan

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(size for size in self.sizes if size is not None)

    @property
    def total(self) -> int:
        return math.prod(self.shape)

    @property
    def traced(self) -> bool:
        return self.job.traced or is_traced(self.policies)

    @property
    def shared(self) -> Shared:
        assert self.job.objective is not None
        return Shared(self.job.setup, self.job.objective, self.policies)

    def tickets(self, places: Any) -> Ticket:
        """The tickets of these places in the batch, without their data."""
        indices = np.unravel_index(places, [size or 1 for size in self.sizes])
        policy, row, run = (index.astype(np.int32) for index in indices)
        return Ticket(policy, row, run, {})

    def setup_of(self, ticket: Ticket) -> Setup:
        setup = self.job.setup_of(ticket.row)
        if self.policies is None:
            return setup
        return setup.replace(policy=jax.tree.map(lambda a: a[ticket.policy], self.policies))


def _stack(policies: list[Any], setup: Setup) -> Any:
    """One policy whose leaves have a first axis over the list."""
    sizes = setup.box.dimension, 1 if is_traced(setup.max_evals) else int(setup.max_evals)
    prepared = [
        prepare_policy(sized_like(policy, setup.policy), *sizes, setup.box.dtype)
        for policy in policies
    ]
    shapes = [(jax.tree.structure(p), *map(np.shape, jax.tree.leaves(p))) for p in prepared]
    if any(shape != shapes[0] for shape in shapes):
        raise ValueError(
            "the policies in a list may differ only in their numbers, not in class or static "
            "settings such as n_particles; call once for each kind, or use jaxswarm.sweep"
        )
    xp = jax.numpy if is_traced(prepared) else np
    return jax.tree.map(lambda *leaves: xp.stack(leaves), *prepared)
