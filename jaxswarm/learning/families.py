"""Which generated problems the shipped policies are trained on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxswarm.learning.experience import Family, Task
from jaxswarm.objectives import family as generated

TOLERANCE = 1e-8


class Kind(NamedTuple):
    """Problems that share one compiled program."""

    form: str  # "landscape", "constrained" or "regression"
    dimension: int
    share: float
    gradient: bool = False
    float64: bool = True


KINDS = (
    Kind("landscape", 40, 1.2),
    Kind("landscape", 20, 2),
    Kind("landscape", 16, 1, gradient=True),
    Kind("landscape", 9, 5),
    Kind("landscape", 5, 4),
    Kind("landscape", 2, 3),
    Kind("landscape", 6, 1.5, gradient=True, float64=False),
    Kind("regression", 7, 1.5),
    Kind("regression", 4, 2, gradient=True, float64=False),
    Kind("constrained", 5, 1.5),
)


def draw_task(rng: np.random.Generator, kind: Kind, count: int, max_evals: int) -> Task:
    """`count` new problems of one kind, whose searches stop once they are solved."""
    tolerance = TOLERANCE if kind.float64 else 1e-6
    options = {"max_evals": max_evals, "gradient": kind.gradient, "target": tolerance}
    fun, draw = {
        "landscape": (generated.landscape, generated.draw_landscape),
        "constrained": (generated.fenced_landscape, generated.draw_landscape),
        "regression": (generated.regression, generated.draw_regression),
    }[kind.form]
    members = [draw(rng, kind.dimension) for _ in range(count)]  # type: ignore[operator]
    if kind.form == "constrained":
        options["constraints"] = generated.fence  # type: ignore[assignment]
    bounds = [(-generated.HALF_WIDTH, generated.HALF_WIDTH)] * kind.dimension
    args = (generated.stack(members),)
    return Task(fun, bounds, args, 0, options, 0.0, tolerance, float64=kind.float64)  # type: ignore[arg-type]


def draw_budget(rng: np.random.Generator, dimension: int) -> int:
    """From 100 to 10,000 evaluations a variable; the dearest are the rarest."""
    decades = (
        rng.triangular(1.7, 3, 3.4) if rng.random() < 0.95 or dimension > 10 else rng.uniform(3, 4)
    )
    return int(dimension * 10 ** max(decades, 2))


def general_family(problems: int, kinds: Sequence[Kind] = KINDS) -> Family:
    """Draws about `problems` problems an iteration, in 2 to 40 dimensions."""
    shares = np.array([kind.share for kind in kinds])

    def draw(rng: np.random.Generator) -> list[Task]:
        counts = rng.multinomial(problems, shares / shares.sum())
        return [
            draw_task(rng, kind, min(count - start, 3), draw_budget(rng, kind.dimension))
            for kind, count in zip(kinds, counts, strict=True)
            for start in range(0, count, 3)
        ]

    return draw
