"""What the controller sees. Values enter only as ratios of differences, so nothing has units.

Saved weights name their inputs, so a feature's formula never changes: a new one gets a new name.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxswarm.core.policy import Search
from jaxswarm.moves.move import Report

_NOTABLE_GAIN = 1e-3  # Of the recent pace.
_ENDGAME = 0.85  # The share of the budget after which it is time to finish.
_LATER_SHOWN = "residuals", "noise", "dear"
# In the order of `observe`. There is a feature for each move or report where one is named.
_NAMES = (
    "gain: {move}", "spread: {report}", "behind: {report}", "fell short: {report}", "pace",
    "size: {report}",
    "gain over pace: {move}", "behind over spread: {report}", "spread over pace: {report}",
    "fell short over fallen: {report}", "fallen",
    "spent", "left", "budget", "since improved", "left per variable", "spent: {move}",
    "barren: {move}", "age: {report}", "lasted: {report}", "restarts: {report}",
    "first own: {report}", "second own: {report}", "third own: {report}", "last move: {move}",
    "dimension", "has gradient", "has constraints", "has equalities", "has integers", "float32",
    "infeasible", "opening", "endgame", "progress", "usable: {move}", "repair: {move}", "violation",
    "has residuals", "has noise", "dear", "counts starts",
    "minima", "starts agreeing", "quiet attempts", "best is a minimum", "minima apart",
    "minima behind", "least fall", "share of integers", "has labels",
)  # fmt: skip


def feature_names(moves: Sequence[str], reports: Sequence[str]) -> tuple[str, ...]:
    """The name of each entry that `observe` gives for a record of these moves and reports."""
    subjects = {"{move}": moves, "{report}": reports}
    names: list[str] = []
    for name in _NAMES:
        figure, _, subject = name.partition(": ")
        names += [f"{figure}: {each}" for each in subjects[subject]] if subject else [name]
    return tuple(names)


def reports_in(names: Sequence[str]) -> list[str]:
    """The reports that features of these names read."""
    return [name.removeprefix("age: ") for name in names if name.startswith("age: ")]


class Record(struct.PyTreeNode):
    """How each move has fared."""

    scale: Array  # The range of the first values.
    first: Array  # The best of them.
    best: Array  # The best value, and violation, at the last decision.
    violation: Array
    decided_at: Array
    improved_at: Array
    pace: Array  # The largest recent improvement by any move.
    spent: Array  # For each move: evaluations in all,
    barren: Array  # evaluations since it improved the best,
    gain: Array  # and the improvement in its last turn.
    reports: Array  # A row for each, as it was last made.
    repair: Array  # For each move, the share of the violation that its last turn removed.

    @classmethod
    def blank(cls, search: Search, n_moves: int, n_reports: int) -> Record:
        dtype, zero = search.box.dtype, jnp.int32(0)
        nought, counts = jnp.zeros((), dtype), jnp.zeros(n_moves, jnp.int32)
        reports = jnp.tile(Report().as_vector(dtype), (n_reports, 1))
        unset, gain = nought + jnp.inf, counts.astype(dtype)
        return cls(
            nought, unset, unset, nought, zero, zero, nought, counts, counts, gain, reports, gain
        )

    def after_turn(self, move: Array, row: Array, report: Array, search: Search) -> Record:
        """Books the turn that `move` has just had. The opening, as move -1, only sets the scale."""
        played, best = jnp.arange(len(self.gain)) == move, search.best
        violation = jnp.zeros_like(best.value) if best.violation is None else best.violation
        gain = jnp.where(self.best < jnp.inf, abs(self.best - best.value), 0)
        improved = (gain > _NOTABLE_GAIN * self.pace) | (violation < self.violation)
        spent = jnp.where(played, search.nfev - self.decided_at, 0)
        reported = jnp.arange(len(self.reports))[:, None] == row
        return Record(
            scale=jnp.where(self.scale > 0, self.scale, report[1]),
            first=jnp.where(self.scale > 0, self.first, best.value),
            best=best.value,
            violation=violation,
            decided_at=search.nfev,
            improved_at=jnp.where(improved, search.nfev, self.improved_at),
            pace=jnp.maximum(gain, self.pace / 2),
            spent=self.spent + spent,
            barren=jnp.where(played & improved, 0, self.barren + spent),
            gain=jnp.where(played, gain, self.gain),
            reports=jnp.where(reported, report, self.reports),
            repair=jnp.where(
                played,
                jnp.where(violation < self.violation, 1 - violation / self.violation, 0),
                self.repair,
            ),
        )


def observe(record: Record, move: Array, usable: Sequence[bool], search: Search) -> Array:
    """Every feature, scaled to lie near [-1, 1].

    A depth is a difference of values over the first values' range, as log10(depth) / 6 + 1. A
    contrast is a ratio of two differences, as log10(contrast) / 3. A count of evaluations n enters
    as log(1 + n / (10 dimension)) / 2 - 1 / 2.
    """
    dimension, dtype = search.box.dimension, search.box.dtype
    integral, unordered = search.box.integral, search.box.unordered
    size, spread, best, age, restarts, *own, ended, lasted = record.reports.T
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
    shown = [name in search.shows for name in ("gradient", "constraints", "equalities", "integers")]
    observation = jnp.concatenate(
        [
            jnp.log10(jnp.clip(depths, 1e-18, 10)) / 6 + 1,
            jnp.log10(jnp.clip(contrasts, 1e-4, 1e4)) / 3,
            jnp.log1p(jnp.minimum(counts, 1e4)) / 2 - 0.5,
            jnp.minimum(jnp.concatenate(own), 3),
            jnp.arange(len(record.gain)) == move,
            jnp.asarray([math.log(dimension / 8), *map(float, shown), float(dtype == jnp.float32)]),
            jnp.stack([record.violation > 0, move < 0, search.progress > _ENDGAME]),
            4 * search.progress[None] - 2,
            jnp.asarray(usable),
            2 * record.repair,
            jnp.where(
                record.violation > 0, jnp.log10(jnp.clip(record.violation, 1e-9, 10)) / 6 + 2, 0
            )[None],
            jnp.asarray([*(name in search.shows for name in _LATER_SHOWN), search.counts_starts]),
            _basins(record, search),
            jnp.asarray([0 if integral is None else 2 * integral.mean(), unordered is not None]),
        ],
        dtype=jnp.float32,
    )
    return jnp.nan_to_num(observation)  # Differences of huge values overflow.


def _basins(record: Record, search: Search) -> Array:
    """What the minima so far say of the landscape: one funnel, or basins far apart and unalike."""
    minima, box = search.minima, search.box
    assert minima is not None
    known = minima.score.value < jnp.inf
    count = known.sum(dtype=box.dtype)
    apart = abs(box.relative(box.difference(minima.x, search.best_x))).mean(0)
    behind = minima.score.value - search.best.value
    apart, behind = (jnp.where(known, each, 0).sum() / count for each in (apart, behind))
    falls = jnp.stack([behind, minima.height]) / (record.first - search.best.value)
    counts = jnp.stack([count, minima.agreeing, minima.quiet], dtype=box.dtype)
    places = jnp.stack([minima.agree(search.best.value, minima.agreed_on), 4 * apart])
    return jnp.concatenate(
        [jnp.log1p(jnp.minimum(counts, 50)) / 2, places, jnp.log10(falls.clip(1e-3, 1e3)) / 2]
    )


def progress_in(observation: Array, names: Sequence[str]) -> Array:
    """The share of the budget that was spent."""
    return (observation[..., names.index("progress")] + 2) / 4
