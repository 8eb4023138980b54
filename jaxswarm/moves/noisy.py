"""A cloud for noisy values, which widens its samples as the noise begins to matter."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxswarm.core.policy import Feedback, Proposal, Search
from jaxswarm.core.score import Score, select, take
from jaxswarm.moves import common, walls
from jaxswarm.moves.cloud import CloudMove, Clouds, most_swarms
from jaxswarm.moves.move import Move, Report

_STEPS_BETWEEN_MEASURES, _MEMORY = 5, 0.75
_FIRST_SWARMS, _MOST_SWARMS = 2, 4  # To a generation.
# As variances of a swarm's values over that of the noise: below the first, generations grow and
# their means are averaged; below the second, the cloud may not shrink.
_MATTERS_BELOW, _LEAST_SIGNAL = 12.0, 3.0
_WIDENING, _WIDEST, _FINEST = 1.03, 0.3, 1e-6  # Of sigma: its growth, and two limits.
_LARGEST_JUMP = 20  # Of the noise's variance, so that one outlier does not set it.
_RECENCY = 3  # The average weighs a mean by this power of its age.


class Steadied(struct.PyTreeNode):
    clouds: Clouds
    steps: Array  # Since the noise was measured.
    noise: Array  # Running variances: at one point, and over a swarm.
    signal: Array
    centre: Array  # The average of the cloud's means.
    averaged: Array
    x: Array  # The feasible point evaluated nearest to that, with the running value there.
    score: Score
    kept: tuple[Array, Score]  # The best such of earlier attempts.


class NoisyCloudMove(Move):
    """The cloud, with its noise measured by evaluating its centre twice now and then.

    A cloud that shrinks into the noise only wanders. So this one stays wide enough to feel the
    slope, and its means are averaged (Polyak and Juditsky, 1992), which takes the error on down.
    """

    needs: ClassVar[frozenset[str]] = frozenset({"noise"})
    # These would chase lucky values.
    replaces: ClassVar[frozenset[str]] = frozenset({
        "differential", "small cloud", "medium cloud", "large cloud", "small local cloud",
        "medium local cloud", "probes", "descent", "multistart", "hops", "least squares", "sqp",
        "exchange", "slow cloud",
    })  # fmt: skip

    def init(self, search: Search) -> Steadied:
        nought, unscored = jnp.zeros((), search.box.dtype), search.best.worst()
        zero, x = jnp.int32(0), search.best_x
        return Steadied(
            CloudMove().init(search), zero, nought, nought, x, nought, x, unscored, (x, unscored)
        )

    def enter(self, old: Steadied, search: Search, others: Mapping[str, Any]) -> Steadied:
        def restarted(old: Steadied) -> Steadied:
            clouds = CloudMove(swarms=_FIRST_SWARMS).enter(old.clouds, search, others)
            return self.init(search).replace(
                clouds=clouds, centre=clouds.current.mean, kept=self.estimate(old, search)
            )

        return common.when(self.finished(old), restarted, old)

    def ask(self, state: Steadied, search: Search) -> Proposal:
        drawn = CloudMove().ask(state.clouds, search)
        measures = state.steps >= _STEPS_BETWEEN_MEASURES
        points = jnp.where(measures, _centre(state, search), drawn.points)
        return drawn.replace(points=points, live=~measures | (common.columns(search.n_points) < 2))

    def tell(self, state: Steadied, feedback: Feedback, search: Search) -> Steadied:
        box, score = search.box, feedback.score
        usable = score.feasible_value < jnp.inf
        points = jnp.concatenate([state.x, feedback.points], 1)
        distances = (box.relative(box.difference(points, _centre(state, search))) ** 2).sum(0)
        nearest = lax.argmin(jnp.where(usable, distances[1:], jnp.inf), 0, jnp.int32)
        nearer = usable.any() & (
            (take(distances[1:], nearest) <= distances[0]) | (state.score.value == jnp.inf)
        )
        own = score.take(nearest)
        level = jnp.where(
            state.averaged > 0, _MEMORY * state.score.value + (1 - _MEMORY) * own.value, own.value
        )
        own = own.replace(value=jnp.where(level < jnp.inf, level, own.value))
        x, own = select(nearer, (take(feedback.points, nearest[None]), own), (state.x, state.score))
        state = state.replace(x=x, score=own)
        return lax.cond(
            state.steps >= _STEPS_BETWEEN_MEASURES, _measured, _sampled, state, feedback, search
        )

    def finished(self, state: Steadied) -> Array:
        return state.clouds.current.finished

    def estimate(self, state: Steadied, search: Search) -> tuple[Array, Score]:
        return select(state.kept[1].beats(state.score), state.kept, (state.x, state.score))

    def report(self, state: Steadied, search: Search) -> Report:
        return CloudMove().report(state.clouds, search)


def _centre(state: Steadied, search: Search) -> Array:
    return state.clouds.current.stretch.outward(search.box, walls.fold(search.box, state.centre))


def _running(old: Array, new: Array) -> Array:
    return jnp.where(
        new < jnp.inf,
        jnp.where(
            old > 0, _MEMORY * old + (1 - _MEMORY) * jnp.minimum(new, _LARGEST_JUMP * old), new
        ),
        old,
    )


def _measured(state: Steadied, feedback: Feedback, search: Search) -> Steadied:
    values = feedback.score.value
    return state.replace(
        steps=jnp.int32(0), noise=_running(state.noise, (values[0] - values[1]) ** 2 / 2)
    )


def _sampled(state: Steadied, feedback: Feedback, search: Search) -> Steadied:
    values, old = feedback.score.value, state.clouds.current
    variance = jnp.var(values, where=values < jnp.inf, ddof=1)
    signal = jnp.where(
        variance < jnp.inf,
        jnp.where(state.signal > 0, state.signal**_MEMORY * variance ** (1 - _MEMORY), variance),
        state.signal,
    )
    clouds = CloudMove().tell(state.clouds, feedback, search)
    cloud, ended = clouds.current, clouds.current.sampled == 0
    matters, faint = signal < _MATTERS_BELOW * state.noise, signal < _LEAST_SIGNAL * state.noise
    averaged = jnp.where(
        ended, jnp.where(matters, state.averaged + 1, state.averaged / 2), state.averaged
    )
    share = jnp.where(ended, (1 + _RECENCY) / (_RECENCY + jnp.maximum(averaged, 1)), 0)
    cloud = cloud.replace(
        sigma=jnp.where(
            ended & faint,
            jnp.maximum(cloud.sigma, jnp.minimum(_WIDENING * old.sigma, _WIDEST)),
            cloud.sigma,
        ),
        swarms=jnp.where(
            ended & matters,
            jnp.minimum(cloud.swarms + 1, min(_MOST_SWARMS, most_swarms(search))),
            cloud.swarms,
        ),
        finished=cloud.finished & ~matters & (cloud.sigma < _FINEST),
    )
    return state.replace(
        clouds=clouds.replace(current=cloud),
        steps=state.steps + 1,
        signal=signal,
        centre=state.centre + share * (cloud.mean - state.centre),
        averaged=averaged,
    )
