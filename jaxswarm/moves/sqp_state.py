"""What a sequential quadratic program knows, and the merit that it judges a step by."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxswarm.core.policy import Search
from jaxswarm.core.score import Score


class Model(struct.PyTreeNode):
    """The problem about a point. Constraints are the inequalities and then the equalities."""

    x: Array
    score: Score
    values: Array
    norms: Array  # Of each constraint's slope, which turn its value into a distance.
    slope: Array
    chosen: Array  # The constraints that a step sees, and their slopes.
    rows: Array


class Step(struct.PyTreeNode):
    """The step under way."""

    step: Array
    multipliers: Array  # Of the chosen constraints.
    push: Array  # The model's Hessian times the step.
    predicted: Array  # The fall in merit.
    restores: Array  # Whether its merit is the violation alone.
    corrects: Array  # Whether it allows for the error that its first try showed.


class SQP(struct.PyTreeNode):
    model: Model
    last: Step
    inverse_hessian: Array
    informed: Array  # Whether that has seen a step.
    penalties: Array
    margins: Array  # How far inside each inequality the steps aim.
    radius: Array
    first_step: Array
    first_value: Array
    dives: Array
    idle: Array
    steps: Array
    nudges: Array  # How often it has converged just outside.


def violation_of(score: Score) -> Array:
    assert score.violation is not None
    return score.violation


def is_equality(search: Search) -> np.ndarray:
    sizes = search.sizes
    return np.arange(sizes.inequalities + sizes.equalities) >= sizes.inequalities


def among_all(each: Array, model: Model) -> Array:
    """A number for each chosen constraint, among zeros for the others."""
    if len(each) == len(model.values):
        return each
    return jnp.zeros_like(model.values).at[model.chosen].set(each, unique_indices=True)


def excess(values: Array, margins: Array, search: Search) -> Array:
    return jnp.where(is_equality(search), abs(values), jnp.maximum(values + margins, 0))


def infeasibility(values: Array, state: SQP, search: Search) -> Array:
    """From the feasible region, as the model's slopes have it."""
    norms = state.model.norms
    return jnp.sqrt(
        (jnp.where(norms > 0, excess(values, state.margins, search) / norms, 0) ** 2).sum()
    )


def merit_fall(state: SQP, value: Array, values: Array, search: Search) -> Array:
    model = state.model
    repaired = excess(model.values, state.margins, search) - excess(values, state.margins, search)
    nearer = infeasibility(model.values, state, search) - infeasibility(values, state, search)
    return jnp.where(
        state.last.restores, nearer, model.score.value - value + (state.penalties * repaired).sum()
    )


def free_variables(state: SQP, search: Search) -> Array:
    box = search.box
    free = (box.least < box.most)[:, 0]
    free = free if box.unordered is None else free & ~box.unordered[:, 0]
    return free if box.integral is None else free & (state.dives | ~box.integral[:, 0])
