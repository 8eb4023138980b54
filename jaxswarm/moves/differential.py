"""Differential evolution on the flock."""

from __future__ import annotations

import jax.numpy as jnp

from jaxswarm.core.policy import Feedback, Proposal, Search
from jaxswarm.core.score import take
from jaxswarm.moves import automata, neighbours
from jaxswarm.moves.flock import CROSSOVER_RATES, SWARMS, Flock, FlockMove

_TOURNAMENT = 4  # Members drawn to find an elite one.
_LEAST_F = 0.4
_LEAST_ODDS, _REWARD_RATE = 0.1, 0.05  # Of the automaton that picks the crossover rate.


class DifferentialMove(FlockMove):
    """DE/current-to-pbest/1/bin: v = x + F (elite - x) + F (a - b), crossed with x at rate CR.

    The mutation is that of Zhang and Sanderson (2009), without their archive or adaptive F. F is
    uniform from 0.4 to 1, the elite wins a tournament, and a learning automaton picks CR.
    """

    def ask(self, flock: Flock, search: Search) -> Proposal:
        box, stream, count = search.box, search.stream, search.n_points
        x, best = flock.moving(flock.best_x), search.relax(flock.best)
        a, b, elite, *rivals = stream.integers("partners", (2 + _TOURNAMENT, count), SWARMS * count)
        for rival in rivals:
            elite = jnp.where(best.take(rival).beats(best.take(elite)), rival, elite)
        partners = neighbours.follow(flock.best_x, jnp.concatenate([elite, a, b]))
        elite, a, b = jnp.split(partners, 3, 1)
        f = _LEAST_F + (1 - _LEAST_F) * stream.uniform("factor", (count,), box.dtype)
        mutant = x + f * (box.difference(elite, x) + box.difference(a, b))
        mutant = jnp.where(box.outside(mutant), x / 2 + box.confine(mutant) / 2, mutant)

        odds = jnp.tile(flock.crossover_odds[:, None] + _LEAST_ODDS, count)
        which_rate = automata.choose(odds, stream, "crossover")
        cr = take(jnp.asarray(CROSSOVER_RATES, jnp.float32), which_rate)
        draws = stream.uniform("crossed", x.shape)
        trials = jnp.where(draws <= jnp.maximum(cr, draws.min(0)), mutant, x)
        return Proposal(flock.unless_unevaluated(trials), tags=which_rate)

    def tell(self, flock: Flock, feedback: Feedback, search: Search) -> Flock:
        after, improved = flock.selected(feedback, search)
        winner = search.relax(feedback.score).argbest()
        taught = take(improved, winner) & (flock.steps >= SWARMS)
        which_rate = take(feedback.tags, winner)
        odds = automata.reinforce(flock.crossover_odds, which_rate, taught, _REWARD_RATE, 0)
        return after.replace(crossover_odds=odds).at_rest()
