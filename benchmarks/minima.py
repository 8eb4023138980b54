"""Problems with many minima, beside SciPy's methods for them."""

import jax
import numpy as np
import parts
import scipy.optimize
from classics import CLASSICS
from peers import dual_annealing

import jaxswarm
from jaxswarm.objectives import Problem

# The lowest known energies (Wales and Doye, 1997).
ENERGIES = {13: -44.326801, 19: -72.659782, 38: -173.928427}


def lennard_jones(x):
    atoms = x.reshape(-1, 3)
    others = 1 - np.eye(len(atoms))
    inverse_sixth = others / (((atoms[:, None] - atoms) ** 2).sum(-1) + (1 - others)) ** 3
    return 2 * (inverse_sixth * (inverse_sixth - 1)).sum()


gradient = jax.jit(jax.grad(lennard_jones))


def _descent(fun, problem):
    """L-BFGS-B, on a logarithm that tames the huge values. Its gradients cost nothing extra."""

    def tamed(x):
        with jax.enable_x64():
            value, slope = fun(x), np.asarray(gradient(x))
        if not (np.isfinite(value) and np.isfinite(slope).all()):
            return 1e3, np.zeros_like(x)
        return 50 * np.arcsinh(value / 50), slope / np.hypot(1, value / 50)

    return tamed, {"jac": True, "method": "L-BFGS-B", "bounds": problem.bounds}


def restarted(fun, problem, max_evals, seed):
    (tamed, settings), rng = _descent(fun, problem), np.random.default_rng(seed)
    while True:
        scipy.optimize.minimize(tamed, rng.uniform(*problem.bounds.T), **settings)


def basinhopping(fun, problem, max_evals, seed):
    (tamed, settings), rng = _descent(fun, problem), np.random.default_rng(seed)
    start = rng.uniform(*problem.bounds.T)
    scipy.optimize.basinhopping(tamed, start, max_evals, 0.5, 0.4, settings, rng=rng)


def outcome(results, label, tolerance):
    part = results.select(label)
    return np.mean(part.values("error") <= tolerance), np.median(part.values("nfev"))


def clusters(options):
    """Lennard-Jones clusters with gradients, 1,000 evaluations a variable; solved to 0.001"""
    for atoms, energy in list(ENERGIES.items())[: options.problems]:
        problem = Problem("cluster", lennard_jones, [(-2, 2)] * (3 * atoms), optimum=energy)
        plan = {"evals_per_dimension": 30 if options.tiny else 1000, "tolerance": 1e-3}
        runs = options.runs // (2 if atoms > 20 else 1)
        peers = {"L-BFGS-B, restarted": restarted, "basinhopping": basinhopping}
        results = jaxswarm.sweep({"ours": "portfolio"}, [problem], runs=runs, **plan)
        results += jaxswarm.sweep(peers, [problem], runs=runs // 2, **plan)
        for label in results.optimizers:
            errors = results.select(label).values("error")
            solved, evaluations = outcome(results, label, 1e-3)
            yield {"atoms": atoms, "optimiser": label, "runs": len(errors), "solved": solved} | {
                "median error": round(np.median(errors), 2),
                "median evaluations": evaluations,
            }


def classics(options):
    """25 classical functions of 2 to 6 variables, 2,000 evaluations: within 0.0001 of the least"""
    problems = [
        Problem(name, lambda x, fun=fun: fun(*x), box, optimum=least, jit=False)
        for name, (fun, box, least) in list(CLASSICS.items())[: options.problems]
    ]
    optimizers = {"ours": "portfolio", "dual annealing": dual_annealing}
    results = jaxswarm.sweep(
        optimizers, problems, runs=options.runs // 2, max_evals=2000, tolerance=1e-4
    )
    for label in optimizers:
        solved, evaluations = outcome(results, label, 1e-4)
        yield {"optimiser": label, "solved": solved, "median evaluations": evaluations}


if __name__ == "__main__":
    parts.main(__file__, __doc__, [clusters, classics], runs=(40, 2), problems=(None, 1))
