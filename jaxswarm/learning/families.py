"""Which generated problems the shipped policies are trained on."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import NonlinearConstraint

from jaxswarm.learning.experience import Family, Task
from jaxswarm.objectives import family as generated

TOLERANCE = 1e-8
_SHARING_A_BUDGET = 6  # Each task is traced afresh, which costs as much as a search.


class Kind(NamedTuple):
    """Problems that share one compiled program."""

    form: str  # A key of `_FORMS`.
    dimension: int
    share: float
    gradient: bool = False
    float64: bool = True


KINDS = (
    Kind("landscape", 40, 0.5),
    Kind("landscape", 20, 1.5),
    Kind("glass", 24, 0.3, gradient=True),
    Kind("landscape", 14, 0.4, gradient=True),
    Kind("landscape", 9, 8),
    Kind("landscape", 5, 4),
    Kind("landscape", 2, 3),
    Kind("landscape", 6, 1.5, gradient=True, float64=False),
    Kind("valley", 3, 0.8, gradient=True),
    Kind("valley", 4, 0.8),
    Kind("glass", 6, 0.6),
    Kind("regression", 7, 1),
    Kind("regression", 6, 0.6, gradient=True),
    Kind("regression", 4, 1.2, gradient=True, float64=False),
    Kind("constrained", 6, 1),
    Kind("equality", 5, 0.7, gradient=True, float64=False),
    Kind("mixed", 4, 2, gradient=True, float64=False),
)

# The objective, how a member is drawn, and the constraints.
_FORMS: dict[str, tuple[Any, Any, Any]] = {
    "landscape": (generated.landscape, generated.draw_landscape, None),
    "valley": (generated.landscape, generated.draw_valley, None),
    "glass": (generated.landscape, generated.draw_glass, None),
    "regression": (generated.regression, generated.draw_regression, None),
    "constrained": (generated.fenced_landscape, generated.draw_landscape, generated.fence),
    "equality": (generated.landscape, generated.draw_landscape, None),
    "mixed": (generated.stepped_landscape, generated.draw_stepped, generated.stepped_fence),
}


def _raised(fun: Any, x: Any, member: Any, floor: Any) -> Any:
    return fun(x, member) + floor


def _unraised(constraints: Any, x: Any, member: Any, floor: Any) -> Any:
    return constraints(x, member)


def draw_task(
    rng: np.random.Generator, kind: Kind, count: int, max_evals: int, floor: float = 0.0
) -> Task:
    """`count` new problems of one kind, whose least value is `floor`.

    Their searches stop once they are solved. With an equality the optimum is not known, and in a
    glass it is out of reach, so those searches are judged against one another.
    """
    fun, draw, constraints = _FORMS[kind.form]
    members = generated.stack([draw(rng, kind.dimension) for _ in range(count)])
    tolerance = TOLERANCE if kind.float64 else 1e-6 * max(1, abs(floor))
    options: dict[str, Any] = {"max_evals": max_evals, "gradient": kind.gradient}
    half_widths, optimum = np.full(kind.dimension, generated.HALF_WIDTH), None
    if constraints is not None:
        options["constraints"] = functools.partial(_unraised, constraints)
    if kind.form == "mixed":
        half_widths *= generated.units(kind.dimension)
        options["integrality"] = half_widths > generated.HALF_WIDTH
    if kind.form == "equality":
        options["constraints"] = NonlinearConstraint(generated.shell, 0, 0)
    elif kind.form != "glass":
        options["target"], optimum = floor + tolerance, floor
    return Task(
        functools.partial(_raised, fun),
        np.column_stack([-half_widths, half_widths]),
        (members, np.asarray(floor)),
        (0, None),
        options,
        optimum,
        tolerance,
        float64=kind.float64,
    )


def draw_budget(rng: np.random.Generator, dimension: int) -> int:
    """From 100 to 10,000 evaluations a variable; the dearest are the rarest."""
    usual = rng.random() < 0.95 or dimension > 10
    decades = rng.triangular(1.7, 3.2, 3.4) if usual else rng.uniform(3, 4)
    return int(dimension * 10 ** max(decades, 2))


def draw_floor(rng: np.random.Generator, kind: Kind) -> float:
    """Real minima are seldom 0, and their size sets the noise in a finite difference."""
    decades = rng.uniform(-2, 3 if kind.float64 else 1)
    return float(np.float32(rng.choice([-1, 0, 1], p=[0.4, 0.2, 0.4]) * 10**decades))


def general_family(problems: int, kinds: Sequence[Kind] = KINDS) -> Family:
    """Draws about `problems` problems an iteration, in 2 to 40 dimensions."""
    shares = np.array([kind.share for kind in kinds])

    def draw(rng: np.random.Generator) -> list[Task]:
        counts: list[int] = rng.multinomial(problems, shares / shares.sum()).tolist()
        return [
            draw_task(
                rng,
                kind,
                min(count - start, _SHARING_A_BUDGET),
                draw_budget(rng, kind.dimension),
                draw_floor(rng, kind),
            )
            for kind, count in zip(kinds, counts, strict=True)
            for start in range(0, count, _SHARING_A_BUDGET)
        ]

    return draw
