"""The problems of Hock and Schittkowski (1981) that sif2jax has, each in a generous box."""

import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

DEAR = [
    f"HS{n}" for n in range(88, 93)
]  # Each evaluation sums a long series, and takes minutes in all.
REACH = 10  # An open side lies this many times the size of the start or solution from 0.


class Design(NamedTuple):
    name: str
    fun: Any
    inequalities: Any  # Feasible at 0 or below.
    equalities: Any
    box: np.ndarray
    optimum: float


def designs(module):
    """Those with a known optimum among the classes of `sif2jax.cutest`. Call it with x64 on."""
    names = sorted((n for n in dir(module) if re.fullmatch(r"HS\d+", n)), key=lambda n: int(n[2:]))
    for problem in (getattr(module, name)() for name in names if name not in DEAR):
        if hasattr(problem, "constraint") and problem.expected_objective_value is not None:
            yield _design(problem)


def _design(problem):
    known = [problem.y0, *([] if problem.expected_result is None else [problem.expected_result])]
    reach = REACH * np.maximum(abs(np.array(known, float)).max(0), 1)
    lower, upper = np.array(problem.bounds or (-reach, reach), float)
    box = np.column_stack(
        [np.where(lower > -np.inf, lower, -reach), np.where(upper < np.inf, upper, reach)]
    )

    def side(index, sign):
        def values(x):
            return sign * ravel_pytree(problem.constraint(jnp.asarray(x))[index])[0]

        return values if jax.eval_shape(values, box[:, 0]).size else None

    def fun(x):
        return problem.objective(jnp.asarray(x), problem.args)

    return Design(
        problem.name, fun, side(1, -1), side(0, 1), box, float(problem.expected_objective_value)
    )
