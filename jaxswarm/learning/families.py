"""Which generated problems the shipped policies are trained on."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.optimize import NonlinearConstraint

from jaxswarm.learning.experience import Family, Task
from jaxswarm.objectives.family import designs, fits, landscapes, tuning
from jaxswarm.problem.variables import Choice, Int
from jaxswarm.running.setup import most_dear_evals

TOLERANCE = 1e-8
_FIT_TOLERANCE = 1e-4  # Of a least sum of squares of 1.
_DESIGN_TOLERANCE = 1e-5
_TUNING_TOLERANCE = 3e-3  # Of an error that levels off at 1.
_SHARING_A_BUDGET = 16  # Each task is traced afresh, which costs as much as a search.


class Kind(NamedTuple):
    """Problems that share one compiled program."""

    form: str  # A key of `FORMS`.
    dimension: int
    share: float = 1.0
    gradient: bool = False
    float64: bool = True
    budgets: tuple[float, float] | None = None  # Evaluations a variable; see `draw_budget`.
    constraints: tuple[int, int] | tuple[()] = ()  # How many inequalities and equalities.
    agreement: int | None = None
    thrift: float | None = None


class Form(NamedTuple):
    fun: Callable[..., Any]
    draw: Callable[..., Any]
    constraints: Callable[..., Any] | None = None
    box: tuple[float, float] = (-1.0, 1.0)
    is_solvable: bool = True  # If not, its searches are judged against one another.
    weight: float = 1.0  # Above 1 where good and bad searches end few decades apart.


FORMS = {
    "landscape": Form(landscapes.landscape, landscapes.draw_landscape),
    "rugged": Form(landscapes.landscape, landscapes.draw_rugged),
    "valley": Form(landscapes.landscape, landscapes.draw_valley),
    "sharp": Form(landscapes.landscape, landscapes.draw_sharp),
    "glass": Form(landscapes.landscape, landscapes.draw_glass, is_solvable=False),
    "wells": Form(landscapes.wells, landscapes.draw_wells),
    "packing": Form(landscapes.packing, landscapes.draw_packing, is_solvable=False, weight=2),
    "chain": Form(landscapes.chain, landscapes.draw_chain),
    "decades": Form(landscapes.by_decades, landscapes.draw_by_decades, box=(0.0, 1.0)),
    "noisy": Form(landscapes.noisy_landscape, landscapes.draw_noisy, weight=3),
    "regression": Form(fits.regression, fits.draw_regression),
    "curve": Form(fits.misses, fits.draw_curve, box=(0.0, 1.0)),
    "constrained": Form(designs.fenced_landscape, landscapes.draw_landscape, designs.fence),
    "design": Form(designs.priced, designs.draw_design, designs.limits),
    "glassy design": Form(
        designs.priced, designs.draw_glassy_design, designs.limits, is_solvable=False
    ),
    "mixed": Form(designs.stepped_landscape, designs.draw_stepped, designs.stepped_fence),
    "knapsack": Form(designs.forgone, designs.draw_knapsack, designs.overweight, (0, 1), False),
    "labelled": Form(designs.labelled, designs.draw_labelled, weight=1.5),
    "tuning": Form(tuning.validation_error, tuning.draw_tuning, weight=5),
}

_FITS, _SHORT_FITS, _DESIGNS = (4000, 4000), (15, 1000), (150, 1500)
_THRIFTY = 1.5  # In few variables most searches succeed, and differ only in what they spend.
# The slowest come first, so that the cores finish an iteration together.
KINDS = (
    Kind("glassy design", 16, 0.15, gradient=True, budgets=(60, 300), constraints=(60, 0)),
    Kind("packing", 36, 0.4, gradient=True, budgets=(100, 500)),
    Kind("knapsack", 24, 0.4, gradient=True, budgets=(60, 400)),
    Kind("mixed", 24, 0.15, gradient=True, budgets=(30, 200)),
    Kind("chain", 500, 0.5, gradient=True, budgets=(0.3, 10)),
    Kind("chain", 70, 0.4, gradient=True, budgets=(1, 100)),
    Kind("chain", 120, 0.3, budgets=(10, 300)),
    # Without slopes, these budgets bring in the model and the survey.
    Kind("tuning", 6, 0.9, budgets=(6, 20)),
    Kind("landscape", 9, 0.35, budgets=(10, 60)),
    Kind("landscape", 5, 0.9, budgets=(10, 100)),
    Kind("landscape", 2, 1.5, budgets=(10, 200)),
    Kind("labelled", 5, 0.4, budgets=(10, 60)),
    Kind("noisy", 3, 0.45, budgets=(15, 150)),
    Kind("design", 4, 0.5, budgets=(10, 100), constraints=(3, 0)),
    Kind("design", 4, 0.25, budgets=(15, 100), constraints=(1, 1)),
    Kind("curve", 7, 1, gradient=True, budgets=_FITS),
    Kind("curve", 7, 0.6, budgets=_FITS),
    Kind("curve", 4, 1.5, gradient=True, float64=False, budgets=_FITS),
    Kind("curve", 13, 0.3, gradient=True, budgets=(15, 200)),
    Kind("curve", 7, 0.6, gradient=True, budgets=_SHORT_FITS),
    Kind("curve", 7, 0.4, budgets=_SHORT_FITS),
    Kind("curve", 4, 0.4, gradient=True, float64=False, budgets=_SHORT_FITS),
    Kind("design", 5, 1.6, gradient=True, budgets=(10, 1500), constraints=(4, 0)),
    Kind("design", 10, 0.8, gradient=True, budgets=(10, 1500), constraints=(6, 4)),
    Kind("design", 5, 1.2, budgets=_DESIGNS, constraints=(3, 1)),
    Kind("design", 7, 0.8, budgets=_DESIGNS, constraints=(8, 0)),
    Kind("mixed", 4, 1.2, gradient=True, float64=False, budgets=(30, 1500)),
    Kind("mixed", 8, 0.8, budgets=_DESIGNS),
    Kind("labelled", 5, 0.8, budgets=_DESIGNS),
    Kind("landscape", 14, 0.9, gradient=True, budgets=(3, 1500)),
    Kind("landscape", 6, 2, gradient=True, float64=False, budgets=(10, 2500)),
    Kind("valley", 3, 0.5, gradient=True),
    Kind("regression", 4, 1, gradient=True, float64=False),
    Kind("wells", 5, 0.6, gradient=True, agreement=5),
    Kind("landscape", 40, 0.5),
    Kind("landscape", 20, 3),
    Kind("rugged", 20, 1.3),
    Kind("sharp", 20, 1),
    Kind("wells", 16, 1.3),
    Kind("landscape", 9, 10),
    Kind("rugged", 9, 5),
    Kind("sharp", 9, 2),
    Kind("wells", 8, 2.5),
    Kind("regression", 7, 1),
    Kind("glass", 6, 0.5),
    Kind("landscape", 5, 4.5),
    Kind("sharp", 5, 0.6),
    Kind("valley", 4, 0.8),
    Kind("decades", 4, 0.8),
    Kind("landscape", 3, 1.5, thrift=_THRIFTY),
    Kind("wells", 3, 1, thrift=_THRIFTY),
    Kind("landscape", 2, 5, thrift=_THRIFTY),
)


def _raised(fun: Any, x: Any, member: Any, floor: Any) -> Any:
    return fun(x, member) + floor


def _raised_with_key(fun: Any, x: Any, member: Any, floor: Any, *, key: Any) -> Any:
    return fun(x, member, key=key) + floor


def _unraised(fun: Any, x: Any, member: Any, floor: Any) -> Any:
    return fun(x, member)


def draw_task(
    rng: np.random.Generator, kind: Kind, count: int, max_evals: int, floor: float = 0.0
) -> Task:
    """`count` new problems of one kind, raised by `floor`. Most stop once they are solved."""
    form = FORMS[kind.form]
    drawn = [form.draw(rng, kind.dimension, *kind.constraints) for _ in range(count)]
    members = jax.tree.map(lambda *leaves: np.stack(leaves), *drawn)
    tolerance = TOLERANCE if kind.float64 else 1e-6 * max(1, abs(floor))
    options: dict[str, Any] = {"max_evals": max_evals, "gradient": kind.gradient}
    wrapper: Any = _raised_with_key if kind.form == "noisy" else _raised
    bounds: Any = np.tile(form.box, (kind.dimension, 1))
    if form.constraints is not None:
        options["constraints"] = functools.partial(_unraised, form.constraints)
    if kind.constraints:
        tolerance, equalities = _DESIGN_TOLERANCE, kind.constraints[1]
        on_surfaces = NonlinearConstraint(lambda x: designs.surfaces(x, equalities), 0, 0)
        options["constraints"] = [options["constraints"], *[on_surfaces] * (equalities > 0)]
    match kind.form:
        case "mixed":
            bounds *= designs.units(kind.dimension)[:, None]
            options["integrality"] = bounds[:, 1] > 1
        case "knapsack":
            options["integrality"] = True
        case "labelled":
            steps = int(designs.units(1)[0])
            bounds = [Choice(range(designs.N_LABELS)), Int(-steps, steps), *map(tuple, bounds[2:])]
        case "tuning":
            bounds, tolerance = tuning.settings(kind.dimension), _TUNING_TOLERANCE
        case "curve":
            wrapper, floor, tolerance = _unraised, 1.0, _FIT_TOLERANCE
            options["loss"] = "linear"
    if kind.agreement:
        options["agreement"] = kind.agreement
    elif form.is_solvable and kind.form not in ("curve", "noisy", "tuning"):
        options["target"] = floor + tolerance
    return Task(
        functools.partial(wrapper, form.fun),
        bounds,
        (members, np.asarray(floor)),
        (0, None),
        options,
        floor if form.is_solvable else None,
        tolerance if form.is_solvable else None,
        float64=kind.float64,
        weight=form.weight,
        thrift=kind.thrift,
    )


def draw_budget(rng: np.random.Generator, kind: Kind) -> int:
    """Even by decades within the kind's `budgets`.

    Without those it is too large for the model, and most often near 1,000 evaluations a variable.
    """
    if kind.budgets:
        return round(kind.dimension * np.exp(rng.uniform(*np.log(kind.budgets))))
    usual = rng.random() < 0.96 or kind.dimension > 10
    decades = rng.triangular(1.8, 3.1, 3.4) if usual else rng.uniform(3, 3.75)
    return max(int(kind.dimension * 10**decades), most_dear_evals(kind.dimension) + 1)


def draw_floor(rng: np.random.Generator, kind: Kind) -> float:
    """Real minima are seldom 0, and their size sets the noise in a finite difference."""
    decades = rng.uniform(-2, 3 if kind.float64 else 1)
    return float(np.float32(rng.choice([-1, 0, 1], p=[0.4, 0.2, 0.4]) * 10**decades))


def general_family(problems: int, kinds: Sequence[Kind] = KINDS) -> Family:
    """Draws `problems` problems an iteration."""
    shares = np.array([kind.share for kind in kinds])

    def draw(rng: np.random.Generator) -> list[Task]:
        counts: list[int] = rng.multinomial(problems, shares / shares.sum()).tolist()
        tasks = [
            draw_task(
                rng,
                kind,
                min(count - start, _SHARING_A_BUDGET),
                draw_budget(rng, kind),
                draw_floor(rng, kind),
            )
            for kind, count in zip(kinds, counts, strict=True)
            for start in range(0, count, _SHARING_A_BUDGET)
        ]
        # These functions are our own, and checking each task slows every iteration.
        return [dataclasses.replace(t, options=t.options | {"crosschecks": False}) for t in tasks]

    return draw
