"""The keywords of `train` for the shipped SmartSwarm, and the thesis's settings for PPO."""

from __future__ import annotations

from typing import Any

import numpy as np

from jaxswarm.learning.experience import Task
from jaxswarm.learning.families import Kind, draw_task
from jaxswarm.learning.ppo import PPO
from jaxswarm.policies.smartswarm import SmartSwarm

# Table 4.2 of Mostein (2023), completed from the author's code.
PRINTED_PPO = PPO(
    learning_rate=5e-4,
    final_rate=0.0,
    clip=0.1,
    kl_penalty=0.0,
    value_weight=1.0,
    entropy_weight=0.0,
    discount=0.99,
    gae_lambda=0.95,
    compare_rollouts=False,
    epochs=10,
    minibatch=64,
    max_samples=2**30,
    max_gradient=0.5,
    critic=(64, 64),
)


def _generated_problems(rng: np.random.Generator) -> list[Task]:
    return [
        draw_task(rng, Kind(form, dimension, 1, float64=False), count, 1000 * dimension)
        for form, dimension, count in (
            ("landscape", 2, 8),
            ("landscape", 6, 8),
            ("landscape", 16, 3),
            ("regression", 4, 2),
            ("constrained", 4, 3),
        )
    ]


SHIPPED: dict[str, Any] = {
    "policy": SmartSwarm(),
    "family": _generated_problems,
    "iterations": 80,
    "rollouts": 1,
}
