"""The keywords of `train` for the shipped SmartSwarm, and for the nine cases of the thesis."""

from __future__ import annotations

from typing import Any

import numpy as np

from jaxswarm.learning.experience import Task
from jaxswarm.learning.families import Kind, draw_task
from jaxswarm.policies.smartswarm import SmartSwarm


def _generated_problems(rng: np.random.Generator) -> list[Task]:
    return [
        draw_task(rng, Kind(form, dimension, 1, float64=False), count, 1000 * dimension)
        for form, dimension, count in (
            ("landscape", 2, 8),
            ("landscape", 6, 8),
            ("landscape", 16, 4),
            ("constrained", 4, 3),
        )
    ]


SHIPPED: dict[str, Any] = {
    "policy": SmartSwarm(),
    "family": _generated_problems,
    "iterations": 40,
    "rollouts": 1,
}
