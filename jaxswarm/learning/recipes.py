"""The keywords of `train` behind each shipped policy: `jaxswarm train NAME` runs them."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxswarm.files.policies import load_policy
from jaxswarm.learning import smartswarm_recipes
from jaxswarm.learning.experience import Task
from jaxswarm.learning.families import Kind, draw_task
from jaxswarm.learning.ppo import PPO
from jaxswarm.moves import DEFAULT_MOVES
from jaxswarm.objectives import rastrigin
from jaxswarm.policies import WEIGHTS, Portfolio, TopologySwitch
from jaxswarm.policies.portfolio.controller import SCHEDULE


def plain_rastrigin(dimension: int, problems: int) -> Task:
    """The topology paper's problem: 20 particles for 1,000 iterations."""
    return Task(
        rastrigin,
        [(-5.12, 5.12)] * dimension,
        options={"max_evals": 20_000},
        optimum=0.0,
        tolerance=1.0,
        rows=range(problems),
        float64=False,
        n_particles=20,
    )


def _topology_problems(rng: np.random.Generator) -> list[Task]:
    """The paper's Rastrigins, and generated problems so that it serves other searches too."""
    generated = [
        draw_task(rng, Kind("regression", 4, 1, float64=False), 1, 5000),
        draw_task(rng, Kind("landscape", 8, 1, float64=False), 1, 8000),
    ]
    # A loose tolerance keeps the last digits of easy problems from outweighing the hard ones.
    generated = [dataclasses.replace(task, tolerance=1e-2) for task in generated]
    return [plain_rastrigin(30, 16), plain_rastrigin(10, 1), *generated]


# The first weights never saw these moves and features, so training needs a hint of where to look.
# Each score, times about the sign of the feature, is added to a move's.
_HEAD_STARTS: dict[str, dict[str, float]] = {
    "usable: least squares": {"least squares": 8},
    "usable: sqp": {"sqp": 5.5, "exchange": 3, "model": 5, "survey": 3},
    "usable: exchange": {"exchange": 7},
    "dear": {"model": 10, "survey": 8, "exchange": -3},
    "has noise": {"model": 13, "survey": 13},
    "has labels": {"survey": 4},
    "progress": {"survey": -2},
    "dimension": {"survey": -1},
    "has equalities": {"model": -7, "survey": -7, "sqp": 1},
    "usable: slow cloud": {"slow cloud": 1.5},
    "opening": {"descent": 3, "small cloud": -3},
    "counts starts": {"multistart": 3},
}
_LIKENESSES = {"hops": "descent", "slow cloud": "medium cloud"}
_HIDDEN = (128, 128)


def _starting_portfolio() -> Portfolio:
    """The weights of release 0.1, widened to every move and feature, and with idle new units."""
    old = load_policy(WEIGHTS / "portfolio-0.1.safetensors").replace(moves=DEFAULT_MOVES).widened()
    policy = old.replace(
        schedule=SCHEDULE, hidden=_HIDDEN, further_lean=0.0, opening_swarms=2, turn_swarms=1
    )
    params = jax.tree.map(np.array, policy.initial_params(0))
    for name, layer in old.params.items():
        rows, columns = layer["kernel"].shape
        params[name]["kernel"][:, :columns] = 0
        params[name]["kernel"][:rows, :columns] = layer["kernel"]
        params[name]["bias"][:columns] = layer["bias"]
    last = params[f"Dense_{len(_HIDDEN)}"]
    for move, likeness in _LIKENESSES.items():
        for leaf in last.values():
            leaf[..., policy.outputs.index(move)] = leaf[..., policy.outputs.index(likeness)]
    for unit, (feature, scores) in enumerate(_HEAD_STARTS.items(), old.hidden[0]):
        # One new unit of each layer passes the feature on.
        for layer, source in ("Dense_0", policy.inputs.index(feature)), ("Dense_1", unit):
            params[layer]["kernel"][:, unit] = 0
            params[layer]["kernel"][source, unit] = 2
        for move, score in scores.items():
            last["kernel"][unit, policy.outputs.index(move)] = score
    return policy.replace(params=params)


_PORTFOLIO = _starting_portfolio()
RECIPES: dict[str, dict[str, Any]] = {
    "portfolio": {
        "policy": _PORTFOLIO,
        "iterations": 540,
        "problems": 480,
        "rollouts": 3,
        "ppo": PPO.for_policy(
            _PORTFOLIO,
            gae_lambda=0.8,
            epochs=3,
            minibatch=1024,
            learning_rate=1.1e-3,
            entropy_weight=0.02,
        ),
    },
    "smartswarm": smartswarm_recipes.SHIPPED,
    "topology": {
        "policy": TopologySwitch(),
        "family": _topology_problems,
        "iterations": 300,
        "rollouts": 16,
        # One pick of a topology changes little, so fresh searches are worth more than epochs.
        "ppo": PPO(
            learning_rate=8e-3,
            final_rate=0.02,
            entropy_weight=0.0,
            haste=0.0,
            gae_lambda=1.0,
            epochs=1,
            minibatch=4096,
            critic=(32, 32),
        ),
    },
}
