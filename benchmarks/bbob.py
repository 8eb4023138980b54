"""Search quality on COCO's 24 BBOB functions, called from Python and so without gradients.

A run's score is the share of 51 targets, from an error of 1e2 to 1e-8, that it reaches. Finished
runs are kept in `results/bbob.sqlite`, so a later call runs only what is new or has changed.
"""

import tempfile
from pathlib import Path

import ioh
import parts
import peers

import jaxswarm
from jaxswarm.objectives import Problem

GROUPS = {
    "separable": range(1, 6),
    "moderate": range(6, 10),
    "ill-conditioned": range(10, 15),
    "multimodal": range(15, 20),
    "weak structure": range(20, 25),
}
OURS = {"ours": "portfolio"}
GENERAL = {"pycma": peers.pycma, "L-SHADE": peers.lshade, "dual annealing": peers.dual_annealing}
SPARING = {"COBYQA": peers.cobyqa, "lq-CMA-ES": peers.lq_cma}
SLOW = {"Optuna": peers.optuna, "PyBADS": peers.bads}


def problem(function, dimension, instance):
    fun = ioh.get_problem(function, instance, dimension)
    bounds = [(-5, 5)] * dimension
    return Problem(str(function), fun, bounds, (), fun.optimum.y, instance=instance, jit=False)


def swept(options, optimizers, dimension, budget, instances):
    functions = [1] if options.tiny else range(1, 25)
    instances = range(1, 1 + (options.instances or instances))
    with tempfile.TemporaryDirectory() as scratch:
        return jaxswarm.sweep(
            OURS if options.peers == "no" else optimizers,
            [problem(f, dimension, instance) for instance in instances for f in functions],
            runs=1,
            evals_per_dimension=10 if options.tiny else budget,
            tolerance=1e-8,
            history=1,
            checkpoint=Path(scratch if options.tiny else "results") / "bbob.sqlite",
            resume=True,
        )


def scored(results):
    """Each score, and the first optimiser's lead over the best of the others."""
    first, *others = results.optimizers
    means = {label: results.mean(label, "score").mean for label in results.optimizers}
    if not others:
        return means
    return means | {
        "lead": f"{results.difference(first, max(others, key=means.get), 'score'):+.3f}"
    }


def table(options, optimizers, *cases):
    for budget, dimension, instances in cases[: 1 if options.tiny else None]:
        results = swept(options, optimizers, dimension, budget, instances)
        row = {"evaluations a variable": budget, "variables": dimension, "instances": instances}
        yield row | scored(results)


def scores(options):
    """BBOB: scores, and our lead over the best peer with its 95% interval"""
    return table(
        options, OURS | GENERAL, (1000, 2, 15), (1000, 5, 15), (1000, 10, 15), (1000, 20, 10)
    )


def groups(options):
    """BBOB in 10-D with 1,000 evaluations a variable: scores by group of functions"""
    results = swept(options, OURS | GENERAL, 2 if options.tiny else 10, 1000, 15)
    for name, functions in list(GROUPS.items())[: 1 if options.tiny else None]:
        names = ["1"] if options.tiny else list(map(str, functions))
        yield {"group": name} | scored(results.select(problem=names))


def small(options):
    """BBOB on small budgets: scores, and our lead over the best peer with its 95% interval"""
    yield from table(options, OURS | SPARING | SLOW, (20, 2, 5), (20, 5, 5), (20, 10, 3))
    optimizers = OURS | SPARING | {"dual annealing": peers.dual_annealing}
    yield from table(options, optimizers, (100, 2, 10), (100, 5, 5), (100, 10, 3))


def papers(options):
    """BBOB with 1,000 evaluations a variable: scores of the other policies"""
    policies = {name: name for name in ("smartswarm", "topology", "aio", "pso")}
    policies["untrained SmartSwarm"] = jaxswarm.SmartSwarm()
    return table(options, policies, (1000, 2, 5), (1000, 10, 3))


if __name__ == "__main__":
    sizes = {"instances": (None, 2), "peers": ("yes", "yes")}
    parts.main(__file__, __doc__, [scores, groups, small, papers], **sizes)
