"""The measurements behind the portfolio's design, on generated problems that training never drew.

python benchmarks/moves.py    # every part: a few minutes each
"""

import jax
import jax.numpy as jnp
import numpy as np
import parts
from jaxswarm.policies.portfolio.moves import DEFAULT_MOVES, MOVES
from quadratic_model import QuadraticModel

import jaxswarm
from jaxswarm.experiments.statistics import target_share
from jaxswarm.learning.families import TOLERANCE, Kind, draw_task
from jaxswarm.objectives import Problem

FLOOR = 100.0


def unseen(seed, dimension, count, form="landscape"):
    kind = Kind(form, dimension, 1)
    return draw_task(np.random.default_rng(seed), kind, count, 1000 * dimension, FLOOR)


def compare(optimizers, seed, dimension, count, budget, form="landscape"):
    task = unseen(seed, dimension, count, form)
    rules = {name: task.options.get(name) for name in ("constraints", "integrality")}
    members = [jax.tree.map(lambda leaf, i=i: leaf[i], task.args[0]) for i in range(count)]
    problems = [
        Problem(
            "generated", task.fun, task.bounds, (member, task.args[1]), FLOOR, instance=i, **rules
        )
        for i, member in enumerate(members)
    ]
    plan = {"evals_per_dimension": budget, "tolerance": TOLERANCE, "gradient": False}
    return jaxswarm.sweep(optimizers, problems, runs=1, history=1, progress=True, **plan)


def alone(options):
    """Each move alone in 9-D: its score, and what the best of the portfolio's others lacks"""
    moves = {name: jaxswarm.Portfolio(moves=(name,), controller="random") for name in MOVES}
    moves |= {"SmartSwarm": "smartswarm", "quadratic model": QuadraticModel()}
    rows = {name: {"move": name} for name in moves}
    for budget in (1000, 100):
        results = compare(moves, 1, 9, options.problems, budget)
        scores = {name: results.select(name).values("score") for name in moves}
        for name, own in scores.items():
            others = np.max([scores[other] for other in DEFAULT_MOVES if other != name], 0)
            rows[name][f"score at {budget}"] = round(own.mean(), 2)
            rows[name][f"adds at {budget}"] = round(np.maximum(own - others, 0).mean(), 3)
    return rows.values()


def controllers(options):
    """The trained controller's score, and its lead over its baselines, with 95% intervals"""
    trained = jaxswarm.load_policy(options.policy)
    policies = {
        name: trained.replace(controller=name) for name in ("learned", "schedule", "random")
    }
    for dimension in (3, 10, 20):
        for budget in (1000, 100):
            results = compare(policies, 2, dimension, options.problems, budget)
            row = {"dimension": dimension, "evaluations a dimension": budget}
            row["score"] = f"{results.mean('learned', 'score').mean:.3f}"
            for other in ("schedule", "random"):
                row[f"lead over {other}"] = f"{results.difference('learned', other, 'score'):+.3f}"
            yield row


def integers(options):
    """With integers and constraints in 4-D: the default's lead over its network alone"""
    trained = jaxswarm.load_policy(options.policy)
    policies = {"default": trained, "network": trained.replace(integer_schedule=())}
    results = compare(policies, 4, 4, options.problems, 3000, "mixed")
    yield {"lead": f"{results.difference('default', 'network', 'score'):+.3f}"}


class Planned(jaxswarm.Portfolio):
    """A schedule as numbers, so that trying another compiles nothing."""

    plan: jax.Array = None

    def pick(self, observation, search):
        return self.plan[(search.progress * len(self.plan)).astype(jnp.int32)]


def schedule(options):
    """The search for the best fixed schedule in 9-D: one twelfth of the budget at a time"""
    task = unseen(3, 9, 2 * options.problems)

    def score(names):
        policy = Planned(plan=np.int32([MOVES.index(name) for name in names]))
        results = jaxswarm.minimize_batch(
            task.fun, task.bounds, args=task.args, in_axes=(0, None), policy=policy, **task.options
        )
        return float(target_share(np.asarray(results.fun) - FLOOR).mean())

    best = ["multistart", *["medium cloud"] * 8, "probes", "probes", "descent"]
    for sweep in (1, 2):
        for slot in range(len(best)):
            trials = [[*best[:slot], name, *best[slot + 1 :]] for name in DEFAULT_MOVES]
            best = max(trials, key=score)
        yield {"pass": sweep, "score": score(best), "schedule": ", ".join(best)}


PARTS = {part.__name__: part for part in (alone, controllers, integers, schedule)}

if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    parser = parts.parser_for(PARTS, __doc__)
    parser.add_argument("--problems", type=int, default=200)
    parser.add_argument("--policy", default="portfolio", help="a name or a file")
    parts.run(PARTS, parser)
