"""Generated integer problems for constraints.py, each with SciPy's `milp` as its judge."""

from typing import Any, NamedTuple

import numpy as np
import scipy.optimize
from scipy.optimize import LinearConstraint


class Linear(NamedTuple):
    """Minimise cost @ x with lower <= matrix @ x <= upper, from 0 to `most`."""

    cost: np.ndarray
    matrix: np.ndarray
    lower: Any
    upper: Any
    most: np.ndarray
    integral: np.ndarray

    @property
    def constraint(self):
        return LinearConstraint(self.matrix, self.lower, self.upper)

    @property
    def box(self):
        return np.column_stack([0 * self.most, self.most])

    def optimum(self):
        options = {
            "integrality": self.integral,
            "bounds": (0, self.most),
            "constraints": self.constraint,
        }
        return scipy.optimize.milp(self.cost, **options).fun


def knapsack(rng, items=60, sacks=1):
    weights = rng.integers(10, 1000, (sacks, items)).astype(float)
    worth = weights.mean(0) * rng.uniform(0.7, 1.3, items) + 50
    return Linear(
        -worth, weights, -np.inf, 0.35 * weights.sum(1), np.ones(items), np.ones(items, bool)
    )


def knapsack_of_five_limits(rng):
    return knapsack(rng, 50, 5)


def assignment(rng, size=7):
    one, ones = np.eye(size), np.ones(size)
    matrix = np.vstack([np.kron(one, ones), np.kron(ones, one)])
    cost = rng.integers(1, 100, size**2)
    return Linear(cost.astype(float), matrix, 1, 1, np.ones(size**2), np.ones(size**2, bool))


def jobs_on_machines(rng, machines=4, jobs=15):
    """Generalised assignment: each job goes to one machine, whose hours are limited."""
    hours, count = rng.integers(5, 26, (machines, jobs)), machines * jobs
    matrix = np.vstack(
        [np.tile(np.eye(jobs), machines), np.kron(np.eye(machines), np.ones(jobs)) * hours.ravel()]
    )
    lower = np.r_[np.ones(jobs), np.full(machines, -np.inf)]
    upper = np.r_[np.ones(jobs), 0.8 * hours.sum(1) / machines]
    return Linear(
        rng.integers(10, 51, count).astype(float),
        matrix,
        lower,
        upper,
        np.ones(count),
        np.ones(count, bool),
    )


def depots(rng, sites=6, towns=8):
    """Which depots to open, and the share of each town's demand that each serves."""
    distance = np.linalg.norm(rng.random((sites, 1, 2)) - rng.random((towns, 2)), axis=-1)
    demand = rng.uniform(5, 35, towns)
    capacity = rng.uniform(0.3, 0.6, sites) * demand.sum()
    served = np.hstack([np.zeros((towns, sites)), np.tile(np.eye(towns), sites)])
    load = np.hstack([-np.diag(capacity), np.kron(np.eye(sites), demand)])
    cost = np.r_[rng.uniform(100, 250, sites), (10 * distance * demand).ravel()]
    lower = np.r_[np.ones(towns), np.full(sites, -np.inf)]
    upper = np.r_[np.ones(towns), np.zeros(sites)]
    return Linear(
        cost,
        np.vstack([served, load]),
        lower,
        upper,
        np.ones(len(cost)),
        np.arange(len(cost)) < sites,
    )


def product_mix(rng, products=40, resources=15):
    """Half of the products are made in whole batches."""
    use = rng.uniform(1, 10, (resources, products)) * (rng.random((resources, products)) < 0.6)
    profit = use.sum(0) * rng.uniform(0.7, 1.3, products)
    return Linear(
        -profit,
        use,
        -np.inf,
        2.5 * use.sum(1),
        np.full(products, 10.0),
        np.arange(products) % 2 == 0,
    )


FAMILIES = knapsack, knapsack_of_five_limits, assignment, jobs_on_machines, depots, product_mix
