"""What learning adds, on generated problems that training never drew.

`schedules` tunes a fixed schedule for each kind of problem and budget, and `leads` sets the
trained controller beside those on other problems. A score is the share of 51 targets reached, from
an error of 100 down to the kind's tolerance.
"""

import jax
import jax.numpy as jnp
import numpy as np
import parts

import jaxswarm
from jaxswarm.learning.families import Kind, draw_task

# Each kind, and its evaluations a variable. Most have sizes that training never saw.
CASES = {
    "3 variables": (Kind("landscape", 3), 1000),
    "10 variables": (Kind("landscape", 10), 1000),
    "10 variables, short": (Kind("landscape", 10), 200),
    "24 variables": (Kind("landscape", 24), 500),
    "gradients": (Kind("landscape", 10, gradient=True), 200),
    "separate basins": (Kind("wells", 12), 500),
    "fits": (Kind("curve", 10, gradient=True), 100),
    "constraints": (Kind("design", 8, constraints=(6, 2)), 150),
    "integers": (Kind("mixed", 6, gradient=True), 300),
    "small budget": (Kind("landscape", 4), 60),
    "labels, small budget": (Kind("labelled", 4), 30),
    "noise, small budget": (Kind("noisy", 3), 100),
    "tuning": (Kind("tuning", 7), 10),
}
FLOOR, SLOTS, PLANS = 100.0, 12, 16
SWITCHES = (0, 2, 3, 5, 7, 9, 12)
NETWORK, RANDOM = -1, -2
# How fast the odds of a move in a slot follow its advantage.
RATE = 25.0


class Planned(jaxswarm.Portfolio):
    """A schedule as numbers, so that trying another compiles nothing."""

    plan: jax.Array = None

    def pick(self, observation, search):
        planned = self.plan[jnp.minimum((search.progress * SLOTS).astype(jnp.int32), SLOTS - 1)]
        blind = jaxswarm.Portfolio.pick(self.replace(controller="random"), observation, search)
        drawn = jnp.where(planned == RANDOM, blind, super().pick(observation, search))
        return jnp.where(planned < 0, drawn, planned)


def planned(plan):
    return Planned(**vars(jaxswarm.load_policy("portfolio")), plan=np.resize(np.int32(plan), SLOTS))


def drawn(case, seed, count):
    kind, budget = CASES[case]
    rng = np.random.default_rng([seed, list(CASES).index(case)])
    return draw_task(rng, kind, count, budget * kind.dimension, FLOOR)


def scores(task, policies, seed=0):
    """A row for each policy, and a column for each problem."""
    search = jaxswarm.least_squares if "loss" in task.options else jaxswarm.minimize_batch
    rows = {"args": task.args, "in_axes": task.in_axes}
    found = search(task.fun, task.bounds, policy=policies, seed=seed, **rows, **task.options)
    values = np.where(found.success, found.fun, np.inf)
    if found.fun_stderr is not None:  # Judged without the noise.
        job = task.job(policies[0], seed)
        with job.running():
            true = [job.evaluate(x, row).value for row, x in enumerate(found.x.transpose(1, 2, 0))]
        values = np.transpose(true)
    return (values[..., None] - task.optimum <= np.geomspace(100, task.tolerance, 51)).mean(-1)


def evolved(case, usable, options):
    """The likeliest schedule after each of the last three rounds."""
    logits, rng, likeliest = np.zeros((SLOTS, len(usable))), np.random.default_rng(0), []
    for turn in range(options.rounds):
        picks = (logits + rng.gumbel(size=(PLANS, *logits.shape))).argmax(-1)
        task = drawn(case, 100 + turn, options.problems // 16)
        means = scores(task, [planned(usable[each]) for each in picks], turn).mean(1)
        chosen = np.eye(len(usable))[picks]
        logits += RATE * np.tensordot(means - means.mean(), chosen, 1) / PLANS**0.5
        likeliest.append(usable[logits.argmax(1)])
    return likeliest[-3:]


def schedules(options):
    """The fixed schedule that does best on each kind, a move for each twelfth of the budget

    Each round draws schedules from a table of odds, and moves the odds toward those that did best
    on the same fresh problems. The result must then beat every move alone, and the default one.
    On a small budget only the two surrogates compete, so each time to switch is tried instead.
    """
    shipped = planned(0)
    for case in list(CASES)[: options.cases]:
        shows = drawn(case, 1, 1).job(shipped, 0).setup.shows
        usable = np.array([shipped.choices.index(move.name) for move in shipped.usable(shows)])
        if "dear" in shows:
            survey, model = map(shipped.choices.index, ("survey", "model"))
            finalists = [np.where(np.arange(SLOTS) < n, survey, model) for n in SWITCHES]
        else:
            default = [shipped.choices.index(name) for name in shipped.schedule]
            finalists = [*evolved(case, usable, options), *(np.full(SLOTS, m) for m in usable)]
            finalists += [default] * (set(default) <= set(usable))
        task = drawn(case, 2, options.problems // (3 if "dear" in shows else 2))
        means = scores(task, list(map(planned, finalists))).mean(1)
        best = finalists[means.argmax()]
        yield {"kind": case, "schedule": ", ".join(shipped.choices[move] for move in best)}


def leads(options):
    """The trained controller's score on unseen problems, and its leads with 95% intervals"""
    network, all_scores = planned(NETWORK), []
    tuned = {row["kind"]: row["schedule"] for row in parts.rows_of("controller-schedules")}

    def row(case, found):
        return {
            "kind": case,
            "score": found[0].mean(),
            "over the tuned schedule": parts.interval(found[0] - found[1]),
            "over random picks": parts.interval(found[0] - found[2]),
            "over untrained weights": parts.interval(found[0] - found[3]),
        }

    for case, (kind, budget) in list(CASES.items())[: options.cases]:
        plans = NETWORK, [network.choices.index(name) for name in tuned[case].split(", ")], RANDOM
        policies = [*map(planned, plans), network.replace(params=network.initial_params(0))]
        all_scores.append(scores(drawn(case, 3, options.problems), policies))
        sizes = {"variables": kind.dimension, "evaluations": budget * kind.dimension}
        yield {"kind": case} | sizes | row(case, all_scores[-1])
    yield row("all", np.hstack(all_scores))


def moves(options):
    """What the trained controller's score loses without a move, over the first six kinds"""
    shipped = jaxswarm.load_policy("portfolio")
    plain = [move.name for move in shipped.usable(frozenset())]

    def without(name):
        params = jax.tree.map(np.array, shipped.params)
        params[max(params)]["bias"][shipped.outputs.index(name)] = -1e3
        return planned(NETWORK).replace(params=params)

    policies = [planned(NETWORK), *map(without, plain)]
    cases = list(CASES)[: options.cases or 6]
    whole, *others = np.hstack([scores(drawn(c, 4, options.problems), policies) for c in cases])
    for name, found in zip(plain, others, strict=True):
        yield {"move": name, "loss": parts.interval(whole - found)}


if __name__ == "__main__":
    sizes = {"problems": (400, 20), "rounds": (24, 1), "cases": (None, 1)}
    parts.main(__file__, __doc__, [schedules, leads, moves], **sizes)
