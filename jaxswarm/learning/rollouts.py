"""Runs the ordinary search loop and keeps the decisions that it emits."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxswarm.core.score import Score
from jaxswarm.problem.traced import TracedObjective
from jaxswarm.running import loop
from jaxswarm.running.state import Run, Setup


class Rollouts(NamedTuple):
    """Searches of one problem. Leading axes are rollouts, then decisions, then agents."""

    observation: Any
    action: Any
    reward: Any  # None if the policy has no rewards of its own.
    best: Any  # The best feasible value at each decision.
    progress: Any
    valid: Any
    final: Any
    found_at: Any  # The share of the budget spent when the best point was found.
    status: Any


def _feasible_value(score: Score) -> Array:
    if score.violation is None:
        return score.value
    return jnp.where(score.violation == 0, score.value, jnp.inf)


def roll_out(
    setup: Setup,
    objective: TracedObjective,
    data: dict[int, Array],
    problem: Array,
    runs: Array,
    *,
    capacity: int,
    in_turn: bool,
) -> Rollouts:
    """One search for each entry of `runs`, with room for `capacity` decisions."""

    @jax.jit
    def step(run: Run) -> tuple[Run, Array, tuple[Any, ...]]:
        run, decision = loop.step(setup, run, functools.partial(objective.evaluate, data))
        if decision is None:
            raise TypeError("policy.tell must return a Decision for the policy to be trained")
        record = (decision.observation, decision.action, decision.reward)
        if decision.observation.ndim == 1:
            record = jax.tree.map(lambda leaf: leaf[None], record)
        progress = run.tally.nfev / setup.max_evals
        return run, decision.made, (*record, _feasible_value(run.tally.best), progress)

    def record_step(carry: Any) -> Any:
        run, count, records = carry
        run, made, record = step(run)
        # A step without a decision writes where the next decision will.
        records = jax.tree.map(lambda rows, row: rows.at[count].set(row), records, record)
        return run, jnp.minimum(count + made, capacity), records

    def one(index: Array) -> Rollouts:
        run = loop.start(setup, problem, index)
        blank = jax.tree.map(
            lambda leaf: jnp.zeros((capacity + 1, *leaf.shape), leaf.dtype), step.eval_shape(run)[2]
        )
        run, count, records = lax.while_loop(
            lambda carry: carry[0].tally.status == 0, record_step, (run, jnp.int32(0), blank)
        )
        return Rollouts(
            *jax.tree.map(lambda leaf: leaf[:capacity], records),  # type: ignore[misc]
            valid=jnp.arange(capacity) < count,
            final=_feasible_value(run.tally.best),
            found_at=run.tally.improved_at / setup.max_evals,
            status=run.tally.status,
        )

    return lax.map(one, runs) if in_turn else jax.vmap(one)(runs)
