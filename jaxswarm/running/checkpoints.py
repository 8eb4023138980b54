"""Saves searches, and refuses to resume one that belongs to another call."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxswarm.problem.fingerprint import array_digest
from jaxswarm.running.job import Job, Options, make_job
from jaxswarm.running.policy_files import resolve_policy
from jaxswarm.running.state import History, Setup, Tally
from jaxswarm.running.storage import PathLike, load_tree, save_tree

SECONDS_BETWEEN_SAVES = 2.0


def named_leaves(tree: Any) -> dict[str, np.ndarray]:
    """Leaves by their paths. Saved files hold these, so renaming a field needs a migration."""
    pairs = jax.tree.leaves_with_path(tree)
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): np.asarray(a) for path, a in pairs
    }


def restore_leaves(like: Any, saved: dict[str, np.ndarray], path: PathLike) -> Any:
    """The tree with the structure of `like` and the saved leaves."""
    names = named_leaves(jax.tree.map(lambda _: 0, like))
    if names.keys() != saved.keys():
        odd = sorted(names.keys() ^ saved.keys())
        raise ValueError(f"{path} does not fit its policy as that is defined now: {odd}")
    return jax.tree.structure(like).unflatten([saved[name] for name in names])


class Saver:
    """Saves now and then, and once more however the work ends."""

    def __init__(self, path: PathLike | None, kind: str, contents: Callable[[], Any]) -> None:
        self.path, self.kind, self.contents = path, kind, contents
        self.due = 0.0

    def save(self) -> None:
        if self.path is not None:
            began = time.monotonic()
            save_tree(self.path, self.kind, self.contents())
            # A large state is saved more rarely, to keep saving under a tenth of the time.
            self.due = began + max(SECONDS_BETWEEN_SAVES, 10 * (time.monotonic() - began))

    def save_if_due(self) -> None:
        if self.path is not None and time.monotonic() >= self.due:
            self.save()

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        self.save()  # An unwritable path fails now, before any work is done.
        try:
            yield
        finally:
            self.save()


def load_if_resuming(path: PathLike | None, resume: bool, kind: str) -> Any:
    """The saved contents, or None for a fresh start."""
    if path is None or not Path(path).exists():
        return None
    if not resume:
        raise ValueError(
            f"checkpoint {path} exists: pass resume=True to continue it, or delete it to start over"
        )
    return load_tree(path, kind)


def refuse_differences(path: PathLike, saved: dict[str, Any], current: dict[str, Any]) -> None:
    different = [name for name, value in current.items() if not _same(saved.get(name), value)]
    if different:
        raise ValueError(
            f"checkpoint {path} was made with different {', '.join(different)}; pass the same "
            "again, or give another checkpoint path"
        )


def _same(saved: Any, current: Any) -> bool:
    saved_leaves, saved_structure = jax.tree.flatten(saved)
    leaves, structure = jax.tree.flatten(current)
    return saved_structure == structure and all(map(np.array_equal, saved_leaves, leaves))


@dataclasses.dataclass(frozen=True)
class Opened:
    """A job, what its checkpoint says of it, and the contents to resume from."""

    job: Job
    description: dict[str, Any]
    saved: dict[str, Any] | None = None

    def regridded(self, tally: Tally) -> Tally:
        """The tally with its history on the grid of the new budget."""
        if self.saved is None or tally.history is None:
            return tally
        old, new = int(self.saved["history_stride"]), int(self.job.setup.history_stride)
        # Each new entry takes the last old one that ends within it, or the search's last.
        slots = np.arange(self.job.setup.history_size)
        written = np.maximum.accumulate(np.where(tally.history.nit >= 0, slots, 0), -1)
        ends, nfev = (slots + 1) * new, np.asarray(tally.nfev)[..., None]
        source = np.where(ends >= nfev, slots[-1], np.clip(ends // old - 1, 0, slots[-1]))
        source = np.take_along_axis(written, source, -1)
        moved = jax.tree.map(lambda column: np.take_along_axis(column, source, -1), tally.history)
        nit = np.where(ends - new < nfev, moved.nit, -1)
        return tally.replace(history=History(moved.value, nit, moved.choice))  # type: ignore[arg-type]


def open_job(
    fun: Callable[..., Any],
    bounds: Any,
    options: Options,
    kind: str,
    in_axes: Any = None,
    **extra: Any,
) -> Opened:
    """The job of a call, with the saved policy, budget and sizes if it resumes a checkpoint."""
    saved = load_if_resuming(options.checkpoint, options.resume, kind)
    if saved is not None:
        options = _with_saved_sizes(options, saved)
    job = make_job(fun, bounds, options, in_axes)
    if options.checkpoint is None:
        return Opened(job, {})
    identity, probe = _identity(job) | extra, _probe_constraints(job)
    if saved is not None:
        refuse_differences(options.checkpoint, saved["identity"], identity)
        if _probes_differ(probe, saved["probe"]):
            refuse_differences(options.checkpoint, {}, {"constraints": True})
        if job.setup.max_evals < saved["spent"]:
            raise ValueError(
                f"max_evals={job.setup.max_evals} is below the {saved['spent']} evaluations that "
                f"checkpoint {options.checkpoint} has used"
            )
        job = dataclasses.replace(job, setup=_with_saved_grid(job.setup, saved))
    description = {
        "identity": identity,
        "probe": probe,
        "max_evals": int(job.setup.max_evals),
        "history_size": job.setup.history_size,
        "history_stride": int(job.setup.history_stride),
    }
    return Opened(job, description, saved)


def _with_saved_sizes(options: Options, saved: dict[str, Any]) -> Options:
    policy, saved_policy = options.policy, saved["identity"]["policy"]
    if policy is None:
        policy = saved_policy
    elif (given := resolve_policy(policy)).n_particles is None:
        policy = given.replace(n_particles=saved_policy.n_particles)
    if options.history and not saved["history_size"]:
        raise ValueError(f"history cannot be turned on: {options.checkpoint} was made without it")
    return dataclasses.replace(
        options,
        policy=policy,
        max_evals=saved["max_evals"] if options.max_evals is None else options.max_evals,
        history=saved["history_size"] or False,
    )


def _with_saved_grid(setup: Setup, saved: dict[str, Any]) -> Setup:
    # A whole multiple of the old stride keeps every old entry exact.
    old = saved["history_stride"]
    return setup.replace(history_stride=np.int32(old * -(-int(setup.history_stride) // old)))


def _identity(job: Job) -> dict[str, Any]:
    setup, arguments = job.setup, job.arguments
    arrays = arguments.data | arguments.rows
    return {
        "precision (jit or x64)": str(setup.box.dtype),
        "bounds": [
            setup.box.least,
            setup.box.most,
            list(named_leaves(setup.layout.unflatten(setup.box.least[:, 0]))),
        ],
        "integrality": setup.box.integral,
        "periodic": setup.box.periodic,
        "seed": setup.seed,
        "args": [_digest(arrays.get(i, leaf)) for i, leaf in enumerate(arguments.leaves)],
        "constraints": [[c.lower, c.upper, c.matrix] for c in job.functions.constraints],
        "gradient": setup.has_gradient,
        "policy": setup.policy,
    }


def _digest(leaf: Any) -> str:
    if hasattr(leaf, "__array__"):
        boxed = isinstance(leaf, np.ndarray) and leaf.dtype == object
        return array_digest(leaf.astype(str) if boxed else leaf)
    if isinstance(leaf, str | bytes | Path):
        return array_digest(str(leaf))
    return type(leaf).__qualname__  # Other objects have no contents that outlive a process.


def _probes_differ(now: np.ndarray | None, saved: np.ndarray | None) -> bool:
    if now is None or saved is None:
        return False
    return now.shape != saved.shape or not np.allclose(now, saved, rtol=1e-5, atol=0)


def _probe_constraints(job: Job) -> np.ndarray | None:
    """The constraints' values at one fixed point, which tell one function from another."""
    functions, box = job.functions, job.setup.box
    share = (np.arange(1, box.dimension + 1)[:, None] * 0.618033988749895) % 1
    point = np.clip(box.least + (box.most - box.least) * share, box.least, box.most)
    if box.integral is not None:
        point = np.where(box.integral, np.round(point), point)
    flat = point[:, 0].astype(box.dtype)

    def values() -> np.ndarray:
        args = job.arguments.of_row(0)
        convert = jax.numpy.asarray if job.options.jit else np.array
        outputs = [
            constraint.function(
                functions.layout.unflatten(convert(flat)), *(args if constraint.takes_args else ())
            )
            for constraint in functions.constraints
            if constraint.function is not None
        ]
        return np.concatenate([np.zeros(0), *map(np.ravel, outputs)])

    first = values()
    return first if np.array_equal(first, values()) else None  # Noisy ones cannot be told apart.
