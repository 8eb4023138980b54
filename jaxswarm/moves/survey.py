"""A model of the whole box, for dear objectives that are rough or have flat regions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jax.scipy.stats import norm

from jaxswarm.core.policy import Feedback, Proposal, Search
from jaxswarm.core.score import Score, take
from jaxswarm.moves import common, kriging
from jaxswarm.moves.decades import Stretch
from jaxswarm.moves.model import ARCHIVE_SIZE
from jaxswarm.moves.move import Move, Report

_CANDIDATES, _PARENTS = 192, 5
_SHAKES = (0.03, 0.3)  # Of a parent's variables, in widths of the box.
_REDRAWING = 0.4  # A uniform draw to this power is the share of them that is drawn anew.
# Times the model's deviation, and how much of that is gone by the end of the budget.
_DARING, _FADING = 2.8, 0.4


class Survey(struct.PyTreeNode):
    scales: kriging.Scales
    stretch: Stretch
    misfit: Array
    leader: Array  # The feasible point that the model thinks best.
    score: Score
    failures: Array
    age: Array


class Notes(NamedTuple):
    """What `ask` learned, for `tell`. Each has a last axis of columns."""

    relevance: Array
    noise: Array
    misfit: Array
    leader: Array
    value: Array


class SurveyMove(Move):
    """Takes the candidate of most expected improvement (Jones et al., 1998) under `kriging`.

    With m and s the model's mean and widened deviation, and g = (least mean so far - m) / s, that
    is s (g Phi(g) + phi(g)). Candidates are the best few points, shaken and partly drawn anew.
    """

    needs: ClassVar[frozenset[str]] = frozenset({"dear"})

    def archive_size(self, search: Search) -> int:
        return ARCHIVE_SIZE

    def init(self, search: Search) -> Survey:
        box, zero = search.box, jnp.int32(0)
        scales, misfit = kriging.Scales.prior(box), jnp.ones((), box.dtype)
        unscored = search.best.worst()
        return Survey(scales, Stretch.none(box), misfit, search.best_x, unscored, zero, zero)

    def enter(self, survey: Survey, search: Search, others: Mapping[str, Any]) -> Survey:
        return survey.replace(stretch=Stretch.drawn(search, blind=False))

    def ask(self, survey: Survey, search: Search) -> Proposal:
        count = search.n_points if "wide steps" in search.shows else 1
        return _proposed(survey, search, count, jnp.full_like(survey.leader, jnp.nan))

    def improvise(self, survey: Survey, search: Search, busy: Array) -> Array:
        return _proposed(survey, search, 1, busy).points

    def tell(self, survey: Survey, feedback: Feedback, search: Search) -> Survey:
        notes = Notes(*(leaf[..., 0] for leaf in feedback.tags))
        spent = feedback.live.sum(dtype=jnp.int32)
        led = common.found_best(feedback, search)
        return survey.replace(
            scales=kriging.Scales(notes.relevance, notes.noise),
            misfit=notes.misfit,
            leader=notes.leader[:, None],
            score=search.best.replace(value=notes.value),
            failures=jnp.where(led, 0, survey.failures + spent),
            age=survey.age + spent,
        )

    def estimate(self, survey: Survey, search: Search) -> tuple[Array, Score]:
        return survey.leader, survey.score

    def report(self, survey: Survey, search: Search) -> Report:
        relevance = survey.scales.relevance
        return Report(
            size=jnp.exp(-relevance.mean() / 2),
            best=survey.score.value,
            age=survey.age,
            own=(survey.failures / 10, 2 * survey.misfit, relevance.std()),
        )


def _proposed(survey: Survey, search: Search, count: int, busy: Array) -> Proposal:
    box, stretch, archive = search.box, survey.stretch, search.archive
    assert archive is not None
    model = kriging.fitted(search, stretch.inward(box, archive.points), survey.scales)
    candidates = _candidates(model, search)
    mean, deviation, is_known = model.predict(candidates)
    deviation *= _DARING * (1 - _FADING * search.progress)
    lead = (model.means.min() - mean) / deviation
    hope = jnp.where(is_known, -1, deviation * (lead * norm.cdf(lead) + norm.pdf(lead)))

    def beside(points: Array) -> Array:
        """The share of each candidate's hope that these leave, once they are under way."""
        return 1 - jnp.nan_to_num(model.correlations(candidates, points)).max(1)

    def pick(hope: Array, _: None) -> tuple[Array, Array]:
        point = take(candidates, lax.argmax(hope, 0, jnp.int32)[None])
        return jnp.where(hope > 0, hope * beside(point), hope), point[:, 0]

    hope = jnp.where(hope > 0, hope * beside(stretch.inward(box, busy)), hope)
    points = lax.scan(pick, hope, length=count)[1].T
    score = archive.score.take(model.places)
    sound = score.feasible_value < jnp.inf
    leader = take(model.places, lax.argmin(jnp.where(sound, model.means, jnp.inf), 0, jnp.int32))
    known = take(archive.points, leader), take(archive.score.feasible_value, leader)
    shared = *model.next_scales, model.misfit, *known
    notes = Notes(*(jnp.repeat(each[..., None], count, -1) for each in shared))
    return Proposal(stretch.outward(box, points), tags=notes)


def _candidates(model: kriging.Kriging, search: Search) -> Array:
    box, stream, shape = search.box, search.stream, (search.box.dimension, _CANDIDATES)
    rank, size, share = stream.uniform("candidates", (3, _CANDIDATES), box.dtype)
    parents = take(model.points, (_PARENTS * rank**2).astype(jnp.int32))
    least, most = _SHAKES
    shakes = least * (most / least) ** size * stream.normal("shakes", shape, box.dtype)
    shaken = box.confine(parents + box.width * shakes)
    shaken = shaken if box.unordered is None else jnp.where(box.unordered, parents, shaken)
    redrawn = stream.uniform("redrawn", shape) < share**_REDRAWING
    return box.snap(jnp.where(redrawn, search.sample("anew", _CANDIDATES), shaken))
