"""A problem to compare optimisers on, and seeded instances of the built-in functions."""

import dataclasses
import functools
import math
import zlib
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxswarm.objectives import functions
from jaxswarm.objectives.functions import Array
from jaxswarm.problem.bounds import read_bounds

MAX_ROTATED_DIMENSION = 5_000

# name: the function, the usual half-width of its box, every coordinate of its optimum
_FUNCTIONS = {
    "sphere": (functions.sphere, 100.0, 0.0),
    "rosenbrock": (functions.rosenbrock, 2.048, 1.0),
    "rastrigin": (functions.rastrigin, 5.12, 0.0),
    "ackley": (functions.ackley, 32.768, 0.0),
    "griewank": (functions.griewank, 600.0, 0.0),
}
NAMES = tuple(
    prefix + name for prefix in ("", "shifted_", "shifted_rotated_") for name in _FUNCTIONS
)
_CEC_2005 = {
    "shifted_rastrigin": {"box": 5.0, "offset": -330.0},
    "shifted_rotated_rastrigin": {"box": 5.0, "offset": -330.0, "condition": 2.0},
}


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """An objective with all that `minimize` needs to search it.

    `optimum` is the least value and `solution` a point that has it, where they are known; no
    optimiser's search sees them. A sweep pools problems that differ only in `instance`. The
    other fields are `minimize`'s arguments of the same names.
    """

    name: str
    fun: Callable[..., Any]
    bounds: Any
    args: tuple[Any, ...] = ()
    optimum: float | None = None
    _: dataclasses.KW_ONLY
    solution: Any = None
    instance: int = 0
    x0: Any = None
    constraints: Any = None
    integrality: Any = None
    periodic: Any = None
    jit: bool = True

    @functools.cached_property
    def dimension(self) -> int:
        """The number of variables."""
        return read_bounds(self.bounds).layout.dimension

    @property
    def keywords(self) -> dict[str, Any]:
        """The rest of the call `minimize(problem.fun, problem.bounds, **problem.keywords)`."""
        names = ("args", "x0", "constraints", "integrality", "periodic", "jit")
        return {name: value for name in names if (value := getattr(self, name)) is not None}


def problem(
    name: str,
    dimension: int,
    *,
    instance: int = 0,
    box: float | tuple[float, float] | None = None,
    offset: float | None = None,
    condition: float | None = None,
) -> Problem:
    """One of the built-in problems: `f(M (x - shift) + x*) + offset`, with `x*` f's own optimum.

    The shift, the matrix and the offset travel in `args`, so a new instance compiles nothing.
    The two shifted Rastrigins default to CEC 2005's settings (Suganthan et al., 2005): box 5,
    offset -330 and, if rotated, condition 2.

    Args:
        name: A function's name, alone or after `shifted_` or `shifted_rotated_`.
        dimension: The number of variables.
        instance: Seeds the shift, which is uniform in the middle 80% of the box, and the matrix.
        box: `(low, high)` for every variable, or a half-width about zero.
        offset: Added to every value.
        condition: The matrix's condition number; at 1 it is orthogonal.

    Examples:
        >>> p = problem("shifted_rotated_rastrigin", 10, instance=3)
        >>> float(p.fun(p.solution, *p.args))
        -330.0
    """
    if name not in NAMES:
        raise ValueError(f"unknown problem {name!r}; choose from {', '.join(NAMES)}")
    base = name.rpartition("_")[2]
    shifted, rotated = name != base, "rotated" in name
    _check_whole("dimension", dimension, least=2 if base == "rosenbrock" else 1)
    _check_whole("instance", instance, least=0)
    if rotated and dimension > MAX_ROTATED_DIMENSION:
        raise ValueError(f"a rotated problem's dimension is at most {MAX_ROTATED_DIMENSION}")
    if condition is not None and not (rotated and 1 <= condition < math.inf):
        raise ValueError("condition needs a rotated problem, and must be finite and at least 1")

    function, half_width, centre = _FUNCTIONS[base]
    defaults = {"box": half_width, "offset": 0.0, "condition": 1.0} | _CEC_2005.get(name, {})
    low, high = _read_box(defaults["box"] if box is None else box)
    offset = float(defaults["offset"] if offset is None else offset)
    if not math.isfinite(offset):
        raise ValueError(f"offset must be finite, not {offset}")

    rng = np.random.default_rng([instance, dimension, zlib.crc32(base.encode())])
    solution, matrix = np.full(dimension, centre), None
    if shifted:
        solution = low + (high - low) * rng.uniform(0.1, 0.9, dimension)
    elif not low <= centre <= high:
        raise ValueError(f"box ({low}, {high}) leaves out {name}'s optimum at {centre}")
    if rotated:
        stretch = np.geomspace(1, condition or defaults["condition"], dimension)
        matrix = _orthogonal(rng, dimension) * stretch @ _orthogonal(rng, dimension)

    fun: Callable[..., Any] = function
    args: tuple[Any, ...] = ()
    if shifted or offset:
        fun, args = functools.partial(_moved, function, centre), (solution, matrix, offset)
    bounds = [(low, high)] * dimension
    return Problem(name, fun, bounds, args, offset, solution=solution, instance=instance)


def _moved(
    function: Callable[[Array], Array],
    centre: float,
    x: Array,
    shift: Array,
    matrix: Array | None,
    offset: float,
) -> Array:
    z = x - shift
    if matrix is not None:
        z = matrix @ z if isinstance(z, np.ndarray) else jnp.dot(matrix, z, precision="highest")
    return function(z + centre) + offset


def _orthogonal(rng: np.random.Generator, dimension: int) -> np.ndarray:
    q, r = np.linalg.qr(rng.standard_normal((dimension, dimension)))
    return q * np.sign(np.diag(r))  # the signs make it uniform over orthogonal matrices


def _read_box(box: Any) -> tuple[float, float]:
    sides = np.array((-box, box) if np.ndim(box) == 0 else box, dtype=float)
    if sides.shape != (2,) or not -math.inf < sides[0] < sides[1] < math.inf:
        raise ValueError(f"box must be a positive half-width or finite (low, high), not {box!r}")
    return float(sides[0]), float(sides[1])


def _check_whole(name: str, value: Any, least: int) -> None:
    if not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")
