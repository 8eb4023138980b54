"""Other libraries' optimisers, as `jaxswarm.sweep` takes them.

Each is `peer(fun, problem, max_evals, seed)`. The sweep counts the calls of `fun` and ends the run
at the budget, so a peer that converges early simply starts again.
"""

import itertools

import numpy as np
import scipy.optimize


def pycma(fun, problem, max_evals, seed):
    """CMA-ES, its population doubled at each restart (IPOP: Auger and Hansen, 2005)."""
    import cma

    lower, upper = problem.bounds.T
    width = upper - lower
    rng = np.random.default_rng(seed)
    population = 4 + int(3 * np.log(len(width)))
    for restart in itertools.count():
        options = {
            "bounds": [0, 1],
            "popsize": population * 2**restart,
            "seed": int(rng.integers(1, 2**31)),
            "verbose": -9,
        }
        search = cma.CMAEvolutionStrategy(rng.uniform(0.1, 0.9, len(width)), 0.2, options)
        while not search.stop():
            points = search.ask()
            search.tell(points, [fun(np.minimum(lower + width * p, upper)) for p in points])


def lshade(fun, problem, max_evals, seed):
    """L-SHADE (Tanabe and Fukunaga, 2014) from minionpy, at its defaults."""
    import minionpy

    spent = 0

    def evaluate(points):
        nonlocal spent
        spent += len(points)
        return [fun(point) for point in points]

    rng = np.random.default_rng(seed)
    bounds = [tuple(pair) for pair in problem.bounds]
    while spent < max_evals:
        run_seed = int(rng.integers(2**31))
        minionpy.LSHADE(evaluate, bounds, maxevals=max_evals - spent, seed=run_seed).optimize()


def dual_annealing(fun, problem, max_evals, seed):
    """SciPy's, at its defaults: with L-BFGS-B on finite differences as the local search."""
    rng = np.random.default_rng(seed)
    while True:
        scipy.optimize.dual_annealing(fun, problem.bounds, seed=rng)


def cobyqa(fun, problem, max_evals, seed):
    """SciPy's, from the centre and then from random points, with a tenth of the box as radius."""
    rng, start = np.random.default_rng(seed), problem.bounds.mean(1)
    options = {"scale": True, "initial_tr_radius": 0.2, "final_tr_radius": 1e-8}
    while True:
        scipy.optimize.minimize(fun, start, method="COBYQA", bounds=problem.bounds, options=options)
        start = rng.uniform(*problem.bounds.T)


def lq_cma(fun, problem, max_evals, seed):
    """pycma with its linear-quadratic surrogate (Hansen, 2019), from the centre."""
    import cma

    lower, upper = problem.bounds.T
    options = {"bounds": [lower, upper], "seed": seed % 2**31 + 1, "verbose": -9}
    while True:
        cma.fmin_lq_surr2(
            fun, (lower + upper) / 2, 0.2 * (upper - lower).mean(), options, restarts=9
        )


def optuna(fun, problem, max_evals, seed):
    """Its default sampler, TPE."""
    import optuna as library

    library.logging.set_verbosity(library.logging.ERROR)
    study = library.create_study(sampler=library.samplers.TPESampler(seed=seed % 2**31))
    while True:
        trial = study.ask()
        point = [trial.suggest_float(f"x{i}", *pair) for i, pair in enumerate(problem.bounds)]
        study.tell(trial, fun(np.array(point)))


def bads(fun, problem, max_evals, seed):
    """PyBADS (Acerbi and Ma, 2017), from the centre and then from random points."""
    import pybads

    rng = np.random.default_rng(seed)
    start = problem.bounds.mean(1)
    lower, upper = problem.bounds.T
    margin = (upper - lower) / 10
    while True:
        options = {
            "display": "off",
            "uncertainty_handling": False,
            "random_seed": int(rng.integers(2**31)),
        }
        pybads.BADS(
            fun, start, lower, upper, lower + margin, upper - margin, options=options
        ).optimize()
        start = rng.uniform(lower + margin, upper - margin)
