"""What the controller sees. Values enter only as ratios of differences, so nothing has units."""

from __future__ import annotations

import math

import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxswarm.core.policy import Search
from jaxswarm.policies.portfolio.moves import MOVES, THREADS

N_OBSERVED = 17 + 5 * len(MOVES) + 13 * len(THREADS)


class Record(struct.PyTreeNode):
    """How each move has fared."""

    scale: Array  # The range of the first values.
    first: Array  # The best of them.
    best: Array  # The best value, and violation, at the last decision.
    violation: Array
    decided_at: Array
    improved_at: Array
    spent: Array  # The rest is for each move: evaluations in all,
    barren: Array  # evaluations since it improved the best,
    gain: Array  # and the improvement in its last turn.
    pace: Array  # The largest recent improvement by any move.
    vitals: Array  # (threads, 10), as each thread last reported.

    @classmethod
    def blank(cls, search: Search) -> Record:
        dtype, zero = search.box.dtype, jnp.int32(0)
        nought, counts = jnp.zeros((), dtype), jnp.zeros(len(MOVES), jnp.int32)
        vitals = jnp.tile(
            jnp.asarray([1, 0, jnp.inf, 0, 0, 0, 0, 0, jnp.inf, 0], dtype), (len(THREADS), 1)
        )
        gain = jnp.zeros(len(MOVES), dtype)
        unset = nought + jnp.inf
        return cls(nought, unset, unset, nought, zero, zero, counts, counts, gain, nought, vitals)

    def after_turn(self, move: Array, thread: Array, vitals: Array, search: Search) -> Record:
        """Books the turn that `move` has just had. The opening, as move -1, only sets the scale."""
        played, best = jnp.arange(len(MOVES)) == move, search.best
        violation = jnp.zeros_like(best.value) if best.violation is None else best.violation
        gain = jnp.where(self.best < jnp.inf, abs(self.best - best.value), 0)
        scale = jnp.where(self.scale > 0, self.scale, vitals[1])
        improved = (gain > 1e-3 * self.pace) | (violation < self.violation)
        spent = jnp.where(played, search.nfev - self.decided_at, 0)
        return Record(
            scale=scale,
            first=jnp.where(self.scale > 0, self.first, best.value),
            best=best.value,
            violation=violation,
            decided_at=search.nfev,
            improved_at=jnp.where(improved, search.nfev, self.improved_at),
            spent=self.spent + spent,
            barren=jnp.where(played & improved, 0, self.barren + spent),
            gain=jnp.where(played, gain, self.gain),
            pace=jnp.maximum(gain, 0.5 * self.pace),
            vitals=jnp.where((jnp.arange(len(THREADS)) == thread)[:, None], vitals, self.vitals),
        )


def observe(record: Record, move: Array, search: Search) -> Array:
    dimension, dtype = search.box.dimension, search.box.dtype
    size, spread, best, age, restarts, *own, ended, lasted = record.vitals.T
    behind, fell_short = (
        jnp.where(v < jnp.inf, v - search.best.value, record.scale) for v in (best, ended)
    )
    fallen = (record.first - search.best.value)[None]
    left = search.max_evals - search.nfev

    def ratio(top: Array, bottom: Array) -> Array:
        return jnp.where(top > 0, top / bottom, 0)

    # Each group is one vector, which keeps the compiled program small.
    depths = jnp.concatenate([record.gain, spread, behind, fell_short, record.pace[None]])
    depths = jnp.concatenate([ratio(depths, record.scale), size * size])
    contrasts = jnp.concatenate(
        [
            ratio(record.gain, record.pace),
            ratio(behind, spread),
            ratio(spread, record.pace),
            ratio(fell_short, fallen),
            ratio(fallen, record.scale),
        ]
    )
    counts = jnp.stack(
        [search.nfev, left, search.max_evals, search.nfev - record.improved_at, left // dimension]
    )
    counts = jnp.concatenate([counts, record.spent, record.barren]).astype(dtype)
    counts = jnp.concatenate([jnp.concatenate([counts, age, lasted]) / (10 * dimension), restarts])
    facts = [
        math.log(dimension / 8),
        float(search.has_gradient),
        float(search.best.violation is not None),
        float(search.slack is not None),
        float(search.box.integral is not None),
        float(dtype == jnp.float32),
    ]
    observation = jnp.concatenate(
        [
            jnp.log10(jnp.clip(depths, 1e-18, 10)) / 6 + 1,
            jnp.log10(jnp.clip(contrasts, 1e-4, 1e4)) / 3,
            jnp.log1p(jnp.minimum(counts, 1e4)) / 2 - 0.5,
            jnp.minimum(jnp.concatenate(own), 3),
            jnp.arange(len(MOVES)) == move,
            jnp.asarray(facts),
            jnp.stack(
                [record.violation > 0, move < 0, search.progress > 0.85, 4 * search.progress - 2]
            ),
        ],
        dtype=jnp.float32,
    )
    return jnp.nan_to_num(observation)  # Differences of huge values overflow.


def progress_in(observation: Array) -> Array:
    """The share of the budget that was spent."""
    return (observation[..., -1] + 2) / 4
