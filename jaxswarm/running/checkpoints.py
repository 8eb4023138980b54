"""Saves searches, and refuses to resume one that belongs to another call."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxswarm.core.policy import Policy
from jaxswarm.running.identity import identity_of, probe_constraints, probes_differ
from jaxswarm.running.job import Job, Options, make_job
from jaxswarm.running.policy_files import resolve_policy
from jaxswarm.running.state import History, Setup, Tally
from jaxswarm.running.storage import PathLike, load_tree, remove_partial_writes, save_tree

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
    return jax.tree.unflatten(jax.tree.structure(like), [saved[name] for name in names])


class Saver:
    """Saves now and then, and once more however the work ends."""

    def __init__(self, path: PathLike | None, kind: str, contents: Callable[[], Any]) -> None:
        # Absolute, because a simulator may change the working directory.
        self.path = None if path is None else Path(path).expanduser().absolute()
        self.kind, self.contents, self.due = kind, contents, 0.0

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
        if self.path is not None:
            remove_partial_writes(self.path)
        try:
            yield
        finally:
            try:
                self.save()
            except KeyboardInterrupt:  # One impatient Ctrl-C must not cost the last save.
                self.save()
                raise


def load_if_resuming(path: PathLike | None, resume: bool, kind: str) -> Any:
    """The saved contents, or None for a fresh start."""
    if path is not None and not isinstance(path, str | os.PathLike):
        raise TypeError(f"checkpoint must be the path of a file, not {path!r}")
    if path is None or not Path(path).expanduser().exists():
        return None
    if Path(path).expanduser().is_dir():
        raise ValueError(f"checkpoint {path} is a folder; give the path of a file")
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
    saved_structure: Any
    saved_leaves, saved_structure = jax.tree.flatten(saved)
    leaves, structure = jax.tree.flatten(current)
    # Structures of two classes with the same fields compare equal; only their hashes differ.
    alike = saved_structure == structure and hash(saved_structure) == hash(structure)
    return alike and all(map(np.array_equal, saved_leaves, leaves))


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
    identity, probe = identity_of(job) | extra, probe_constraints(job)
    if saved is not None:
        changed = {"constraints": "changed"} if probes_differ(probe, saved["probe"]) else {}
        refuse_differences(options.checkpoint, saved["identity"], identity | changed)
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


def sized_like(policy: Any, prepared: Policy) -> Policy:
    """The policy with the sizes that it leaves open taken from a prepared one of its class."""
    given = resolve_policy(policy)
    if type(given) is not type(prepared):
        return given
    sizes = {
        field.name: getattr(prepared, field.name)
        for field in dataclasses.fields(given)
        if not field.metadata.get("pytree_node", True) and getattr(given, field.name) is None
    }
    return given.replace(**sizes)


def _with_saved_sizes(options: Options, saved: dict[str, Any]) -> Options:
    policy = saved["identity"]["policy"]
    if options.policy is not None:
        policy = sized_like(options.policy, policy)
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
