"""The keywords of `train` behind each shipped policy: `jaxswarm train NAME` runs them."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from jaxswarm.learning import smartswarm_recipes
from jaxswarm.learning.experience import Task
from jaxswarm.learning.families import Kind, draw_task
from jaxswarm.learning.ppo import PPO
from jaxswarm.objectives import rastrigin
from jaxswarm.policies import Portfolio, TopologySwitch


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


RECIPES: dict[str, dict[str, Any]] = {
    "portfolio": {"policy": Portfolio(), "iterations": 460, "problems": 96, "rollouts": 3},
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
