"""Runs the ordinary search loop and keeps the decisions that it emits."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxswarm.core.policy import Decision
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
    spent: Any  # And in all.
    status: Any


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

    evaluate = functools.partial(objective.evaluate, data)

    def attained(run: Run) -> Array:
        if "noise" not in setup.shows:
            return run.tally.best.feasible_value
        # One key for all rollouts, so that luck earns nothing.
        x = loop.estimated(setup, run)
        return evaluate(x, False).score(setup.tolerance, jnp.ones(1, bool)).feasible_value[0]

    @jax.jit
    def step(run: Run) -> tuple[Run, Decision]:
        run, decision = loop.step(setup, run, evaluate)
        if decision is None:
            raise TypeError("policy.tell must return a Decision for the policy to be trained")
        return run, decision

    def record_of(run: Run, decision: Decision) -> tuple[Any, ...]:
        record = (decision.observation, decision.action, decision.reward)
        if decision.observation.ndim == 1:
            record = jax.tree.map(lambda leaf: leaf[None], record)
        return *record, attained(run), run.tally.nfev / setup.max_evals

    def zeros(shapes: Any, *leading: int) -> Any:
        return jax.tree.map(lambda leaf: jnp.zeros((*leading, *leaf.shape), leaf.dtype), shapes)

    def to_next_decision(carry: Any) -> Any:
        run, count, records = carry
        run, decision = lax.while_loop(
            lambda state: ~state[1].made & (state[0].tally.status == 0),
            lambda state: step(state[0]),
            (run, zeros(step.eval_shape(run)[1])),
        )
        record = record_of(run, decision)
        records = jax.tree.map(lambda rows, row: rows.at[count].set(row), records, record)
        return run, jnp.minimum(count + decision.made, capacity), records

    def one(index: Array) -> Rollouts:
        run = loop.start(setup, problem, index)
        blank = zeros(jax.eval_shape(record_of, *step.eval_shape(run)), capacity + 1)
        run, count, records = lax.while_loop(
            lambda carry: carry[0].tally.status == 0, to_next_decision, (run, jnp.int32(0), blank)
        )
        return Rollouts(
            *jax.tree.map(lambda leaf: leaf[:capacity], records),  # type: ignore[misc]
            valid=jnp.arange(capacity) < count,
            final=attained(run),
            found_at=run.tally.improved_at / setup.max_evals,
            spent=run.tally.nfev / setup.max_evals,
            status=run.tally.status,
        )

    return lax.map(one, runs) if in_turn else jax.vmap(one)(runs)
