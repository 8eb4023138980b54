"""What a checkpoint records of its call, so that another call cannot resume it."""

from __future__ import annotations

import dataclasses
import enum
import hashlib
import inspect
import numbers
import os
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxswarm.problem.fingerprint import array_digest
from jaxswarm.running.job import Job

_GOLDEN_SHARE = (5**0.5 - 1) / 2


def identity_of(job: Job) -> dict[str, Any]:
    """Everything that a resumed call must repeat, under the name that a refusal gives it."""
    setup, arguments = job.setup, job.arguments
    parts = jax.tree.leaves_with_path(setup.layout.unflatten(setup.box.least[:, 0]))
    return {
        "precision (jit or x64)": str(setup.box.dtype),
        "bounds": [
            setup.box.least,
            setup.box.most,
            [f"{jax.tree_util.keystr(path)} {leaf.shape}" for path, leaf in parts],
        ],
        "integrality": setup.box.integral,
        "periodic": setup.box.periodic,
        "seed": setup.seed,
        "x0": setup.x0,
        "args": data_digest([arguments.rebuild(arguments.data), arguments.rows]),
        "constraints": [[c.lower, c.upper, c.matrix] for c in job.functions.constraints],
        "gradient": setup.has_gradient,
        "policy": setup.policy,
    }


def data_digest(value: Any, parents: tuple[int, ...] = ()) -> str:
    """A hash of contents that is the same in every process. Code counts by its name alone."""
    if value is None or isinstance(value, enum.Enum | numbers.Number | str | bytes | range):
        text = str(value)
    elif isinstance(value, os.PathLike):
        text = str(os.fspath(value))
    elif isinstance(value, type) or inspect.ismodule(value) or inspect.isroutine(value):
        text = getattr(value, "__name__", "")
    elif isinstance(value, jax.Array | np.ndarray) and value.dtype != object:
        text = array_digest(value)
    elif id(value) in parents:
        text = "cycle"
    else:
        digests = [data_digest(part, (*parents, id(value))) for part in _contents(value)]
        unordered = isinstance(value, Mapping | set | frozenset)
        text = " ".join(sorted(digests) if unordered else digests)
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


def _contents(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    if isinstance(value, np.ndarray):
        return [value.shape, *value.flat]
    if hasattr(value, "__array__"):  # A table counts with the names of its columns.
        return [np.asarray(value), list(getattr(value, "columns", ()))]
    if dataclasses.is_dataclass(value):
        fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.compare}
    else:  # Private attributes are mostly caches, handles and locks.
        fields = {k: v for k, v in getattr(value, "__dict__", {}).items() if not k.startswith("_")}
    return [type(value).__name__, fields]


def probe_constraints(job: Job) -> np.ndarray | None:
    """The constraint functions' values at one fixed point, which tell one from another."""
    box, arguments = job.setup.box, job.arguments
    called = [(c.function, c.takes_args) for c in job.functions.constraints if c.function]
    if not called:
        return None
    share = np.arange(1, box.dimension + 1)[:, None] * _GOLDEN_SHARE % 1
    point = np.clip(box.least + (box.most - box.least) * share, box.least, box.most)
    if box.integral is not None:
        point = np.where(box.integral, np.round(point), point)
    flat = point[:, 0].astype(box.dtype)
    arrays = arguments.data | {index: rows[0] for index, rows in arguments.rows.items()}

    def outputs(flat: Any, arrays: dict[int, Any]) -> list[Any]:
        args, unflatten = arguments.rebuild(arrays), job.functions.layout.unflatten
        return [g(unflatten(flat.copy()), *(args if takes else ())) for g, takes in called]

    evaluate = jax.jit(outputs) if job.options.jit else outputs
    first, second = (
        np.concatenate(jax.tree.leaves(evaluate(flat, arrays)), axis=None) for _ in range(2)
    )
    return first if np.array_equal(first, second) else None  # Noisy ones cannot be told apart.


def probes_differ(now: np.ndarray | None, saved: np.ndarray | None) -> bool:
    if now is None or saved is None:
        return False
    return now.shape != saved.shape or not np.allclose(now, saved, rtol=1e-5, atol=0)
