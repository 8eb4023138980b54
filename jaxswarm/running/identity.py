"""What a checkpoint records of its problem, so that another problem cannot resume it.

Settings and `args` are compared directly, and a compiled objective by its program. Code cannot
show whether a Python function has changed its meaning, so points are evaluated again as well.
"""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxswarm import problem
from jaxswarm.core.policy import SLOPES
from jaxswarm.files.digest import digest
from jaxswarm.problem.fingerprint import lowered_text
from jaxswarm.running.job import Job

_GOLDEN_SHARE = (5**0.5 - 1) / 2
_PROBE_AGREEMENT = 1e-5
# By the bytes of a float: how far rounding may move a value, and a value near 0, which is
# measured against a typical one.
_ROUNDING, _ROUNDING_NEAR_ZERO = {4: 1e-3, 8: 1e-8}, {4: 1e-6, 8: 1e-13}
# A noisy value is taken for the same if it lies within this many ranges of a few fresh ones.
_NOISE_RANGES, _MOST_REPEATS = 20, 6


class Witness(NamedTuple):
    """A point of one row, and the value that it had."""

    x: Any
    value: Any
    row: Any = 0


def identity_of(job: Job) -> dict[str, Any]:
    """The problem that a resumed call must repeat, under the names that a refusal gives it."""
    setup, arguments, loss = job.setup, job.arguments, job.functions.loss
    codec = job.functions.codec
    parts = jax.tree.leaves_with_path(setup.layout.unflatten(setup.box.least[:, 0]))
    identity = {
        "precision": str(setup.box.dtype),
        "bounds": [
            setup.box.least,
            setup.box.most,
            [f"{jax.tree_util.keystr(path)} {leaf.shape}" for path, leaf in parts],
        ],
        "integrality": setup.box.integral,
        "periodic": setup.box.periodic,
        "x0": setup.x0,
        "log": setup.logarithmic,
        "bounds or x0 of a row": digest(list(job.rows), with_code=False),
        "known": digest(jax.tree.leaves(setup.known), with_code=False),
        "labels": codec and digest(codec.saved(), with_code=False),
        "record": bool(setup.record_size),
        "minima": setup.n_minima,
        "loss": loss and [loss.name, float(loss.f_scale)],
        "args": digest([arguments.original, arguments.axes], with_code=False),
        "constraints": [[c.lower, c.upper, c.matrix] for c in job.functions.constraints],
        "equality_tolerance": job.options.equality_tolerance,
        "gradient": bool(setup.shows & SLOPES),
    }
    if job.objective is not None and not job.objective.plain.is_foreign:
        program = lowered_text(job.objective.plain.jaxpr), job.objective.plain_constants
        identity[f"code or closed-over data in fun {_tracer()}"] = digest(program, with_code=False)
    return identity


@functools.cache
def _tracer() -> str:
    """Names the code that turns a function into a program. Another's programs are not compared."""
    sources = [path.read_bytes() for path in sorted(Path(problem.__file__).parent.glob("*.py"))]
    backend = jax.default_backend()
    return f"(on {backend}, JAX {jax.__version__}, build {digest(sources, with_code=False)[:6]})"


def first_witness(job: Job) -> Witness:
    point = np.asarray(job.setup.spread_points(1))
    return Witness(point[:, 0], job.evaluate(point).value[0])


def changed_value(job: Job, witnesses: list[Witness], rough: bool = False) -> str | None:
    """Words for the first witness whose value neither rounding nor noise can account for.

    If `rough`, the values may have been computed in float32.
    """
    if "key" in job.setup.shows and job.objective is None:
        return None  # Its values depend on keys that are not kept.
    if job.objective is not None and job.objective.takes_key:
        witnesses = witnesses[1:]
    witnesses = [each for each in witnesses if np.isfinite(each.value)]
    width = 4 if rough else job.setup.box.dtype.itemsize
    for x, value, row in witnesses:
        fresh: list[float] = []
        rounding = _ROUNDING[width] * abs(value)
        while not _accounts_for(value, fresh, rounding):
            if len(fresh) == _MOST_REPEATS:
                return f"fun or args: a point whose value was {value} now has {fresh[0]}"
            if len(fresh) == 1:
                others = witnesses if len(witnesses) > 1 else [first_witness(job)]
                sizes = [abs(each.value) for each in others if np.isfinite(each.value)]
                rounding += _ROUNDING_NEAR_ZERO[width] * max(sizes, default=0)
            fresh.append(float(job.evaluate(x[:, None], int(row)).value[0]))
    return None


def _accounts_for(value: float, fresh: list[float], rounding: float) -> bool:
    finite = [each for each in fresh if np.isfinite(each)]
    noise = _NOISE_RANGES * np.ptp(finite or [0])
    return any(abs(each - value) <= rounding + noise for each in finite)


def probe_constraints(job: Job) -> np.ndarray | None:
    """The constraint functions' values at one fixed point, which tell one from another."""
    box = job.setup.box
    called = [constraint for constraint in job.functions.constraints if constraint.function]
    if not called:
        return None
    share = np.arange(1, box.dimension + 1)[:, None] * _GOLDEN_SHARE % 1
    if job.setup.chart is None:
        point = np.clip(box.least + (box.most - box.least) * share, box.least, box.most)
    else:
        point = np.asarray(job.setup.spread_points(1))
    if box.integral is not None:
        point = np.where(box.integral, np.round(point), point)

    def values() -> np.ndarray:
        return np.concatenate(job.constraint_values(called, point.astype(box.dtype)), axis=None)

    first, second = values(), values()
    return first if np.array_equal(first, second) else None  # Noisy ones cannot be told apart.


def probes_differ(now: np.ndarray | None, saved: np.ndarray | None) -> bool:
    if now is None or saved is None:
        return False
    return now.shape != saved.shape or not np.allclose(now, saved, _PROBE_AGREEMENT, atol=0)
