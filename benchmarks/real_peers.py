"""Peers for `jaxswarm.sweep` that use constraints or gradients."""

import jax
import numpy as np
import scipy.optimize

from jaxswarm.problem.constraints import EQUALITY_TOLERANCE


def constrained_evolution(fun, problem, max_evals, seed):
    """SciPy's `differential_evolution`, unpolished, with our tolerance on equalities.

    It skips the objective at infeasible points, so the budget is set in trial points.
    """
    scipy.optimize.differential_evolution(
        fun,
        problem.bounds,
        constraints=[_widened(constraint) for constraint in problem.constraints],
        integrality=problem.integrality,
        maxiter=max_evals // (15 * problem.dimension) - 1,
        tol=0,
        polish=False,
        seed=seed,
    )


def _widened(constraint):
    slack = np.where(constraint.lb == constraint.ub, EQUALITY_TOLERANCE, 0)
    limits = constraint.lb - slack, constraint.ub + slack
    return type(constraint)(constraint.A if hasattr(constraint, "A") else constraint.fun, *limits)


def restarted_lbfgsb(problems):
    """SciPy's L-BFGS-B from uniform starts, with exact gradients, which cost nothing extra."""
    gradients = {problem.name: jax.jit(jax.grad(problem.fun)) for problem in problems}

    def peer(fun, problem, max_evals, seed):
        lower, upper = problem.bounds.T
        width, gradient = upper - lower, gradients[problem.name]

        # It does far better in the unit box, and on a logarithm that tames the huge values.
        def tamed(unit):
            x = np.clip(lower + width * unit, lower, upper)
            value, slope = fun(x), np.asarray(gradient(x, *problem.args))
            if not (np.isfinite(value) and np.isfinite(slope).all()):
                return 1e3, np.zeros_like(x)
            return np.arcsinh(value), slope / np.hypot(1, value) * width

        rng = np.random.default_rng(seed)
        settings = {"bounds": [(0, 1)] * len(width), "options": {"ftol": 1e-12, "gtol": 1e-10}}
        while True:
            start = rng.random(len(width))
            scipy.optimize.minimize(tamed, start, jac=True, method="L-BFGS-B", **settings)

    return peer
