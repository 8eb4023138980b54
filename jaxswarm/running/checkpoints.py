"""Opens a call with its checkpoint, and refuses to resume one that belongs to another call."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxswarm.core.policy import Policy
from jaxswarm.files.checkpoint_file import CheckpointFile
from jaxswarm.files.leaves import named_leaves, restore_leaves
from jaxswarm.files.policies import is_shipped_name
from jaxswarm.problem.precision import read_dtype
from jaxswarm.running import identity
from jaxswarm.running.identity import Witness
from jaxswarm.running.job import Job, make_job
from jaxswarm.running.options import Options
from jaxswarm.running.setup import sized_like
from jaxswarm.running.state import History, Run, Setup, Tally
from jaxswarm.running.steppers import first_run

_BY_FIRST_BUDGET = frozenset({"dear", "wide steps"})  # These decide what a search's memory holds.


@dataclasses.dataclass(frozen=True)
class Opened:
    """A job, its file, and what every save says of the job."""

    job: Job
    file: CheckpointFile
    description: dict[str, Any]

    def note_witness(self, witness: Witness | None) -> None:
        """Keeps the first finite value that a Python objective gives."""
        if witness and self.description.get("witness", ()) is None and np.isfinite(witness.value):
            self.description["witness"] = tuple(witness)

    def check_values(self, best: Witness) -> None:
        """Evaluates the saved best point again, and the first point of all."""
        first = self.file.saved.get("witness")
        witnesses = [best, *([Witness(*first)] if first else [])]
        # Format 1 has no witness, and its Python objectives ran without JAX's x64.
        rough = "witness" not in self.file.saved
        if change := identity.changed_value(self.job, witnesses, rough):
            raise self.file.refuse(change)

    def restored_run(self, leaves: dict[str, np.ndarray], count: int | None = None) -> Run:
        """A saved search, or `count` of them along a first axis."""
        setup, rows = self.job.setup, () if count is None else (count,)
        fresh = jax.device_get(first_run(setup))
        fresh = jax.tree.map(lambda leaf: np.broadcast_to(leaf, rows + leaf.shape), fresh)
        run = restore_leaves(
            fresh,
            with_records_resized(fresh, leaves),
            str(self.file.path),
            fills=is_all_ours(setup.policy),
        )
        return run.replace(tally=self.regridded(run.tally))

    def regridded(self, tally: Tally) -> Tally:
        """The tally with its history on the grid of the new budget."""
        if tally.history is None:
            return tally
        old, new = int(self.file.saved["history_stride"]), int(self.job.setup.history_stride)
        # Each new entry takes the last old one that ends within it, or the search's last.
        slots = np.arange(self.job.setup.history_size)
        written = np.maximum.accumulate(np.where(tally.history.nit >= 0, slots, 0), -1)
        ends, nfev = (slots + 1) * new, np.asarray(tally.nfev)[..., None]
        source = np.where(ends >= nfev, slots[-1], np.clip(ends // old - 1, 0, slots[-1]))
        source = np.take_along_axis(written, source, -1)
        moved = jax.tree.map(lambda column: np.take_along_axis(column, source, -1), tally.history)
        reached = ends - new < nfev
        value, nit, choice = (
            np.where(reached, column, unset)
            for column, unset in zip(jax.tree.leaves(moved), (np.inf, -1, -1), strict=True)
        )
        return tally.replace(history=History(value, nit, choice))  # type: ignore[arg-type]


def with_records_resized(fresh: Any, saved: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The saved leaves, with each record of evaluations as long as the new budget."""
    resized = dict(saved)
    for name, leaf in named_leaves(fresh).items():
        if name in saved and name.startswith(("tally/record/", "1/record/", "0/evaluations/")):
            shared = tuple(map(slice, np.minimum(leaf.shape, saved[name].shape)))
            resized[name] = np.full_like(leaf, np.nan if leaf.dtype.kind == "f" else 0)
            resized[name][shared] = saved[name][shared]
    return resized


def is_all_ours(policy: Policy) -> bool:
    """Whether no class of the user's has a say in its memory."""
    parts = [policy, *getattr(policy, "allowed", ())]
    return all(type(part).__module__.startswith("jaxswarm.") for part in parts)


def open_job(
    fun: Callable[..., Any],
    bounds: Any,
    options: Options,
    kind: str,
    batch: dict[str, Any] | None = None,
) -> Opened:
    """The job of a call, with the saved policy, budget and precision if it resumes.

    `batch` is what a batch adds to the identity.
    """
    file = CheckpointFile(options.checkpoint, options.resume, kind)
    saved = file.saved
    job = make_job(fun, bounds, _as_saved(options, file) if saved else options)
    if file.path is None:
        return Opened(job, file, {})
    with job.running():
        own = {"seed": job.setup.seed, "policy": job.setup.policy} | (batch or {})
        description: dict[str, Any] = {"identity": identity.identity_of(job) | own}
        description["probe"] = identity.probe_constraints(job)
        if saved:
            job = _resumed(job, file, description)
        witness = saved and saved.get("witness")
        if witness is None and job.objective is not None:
            witness = tuple(identity.first_witness(job))
    description |= {
        "witness": witness,
        "by first budget": sorted(job.setup.shows & _BY_FIRST_BUDGET),
        "tolerance": job.setup.tolerance,
        "max_evals": int(job.setup.max_evals) + options.reserved_evals,
        "history_size": job.setup.history_size,
        "history_stride": int(job.setup.history_stride),
    }
    return Opened(job, file, description)


def _as_saved(options: Options, file: CheckpointFile) -> Options:
    saved, dtype = file.saved, read_dtype(options.dtype)
    policy, precision = saved["identity"]["policy"], saved["identity"]["precision"]
    if dtype is not None and dtype != precision:
        raise file.refuse(f"precision, {precision}")
    # A later release may ship new weights under the same name.
    if options.policy is not None and not is_shipped_name(options.policy, policy):
        policy = sized_like(options.policy, policy)
    if options.history and not saved["history_size"]:
        raise ValueError(f"history cannot be turned on: {file.path} was made without it")
    return dataclasses.replace(
        options,
        policy=policy,
        dtype=precision,
        # An earlier release may have found no gradient where this one does.
        gradient=saved["identity"]["gradient"] and "auto"
        if options.gradient == "auto"
        else options.gradient,
        max_evals=saved["max_evals"] if options.max_evals is None else options.max_evals,
        history=saved["history_size"] or False,
    )


def _resumed(job: Job, file: CheckpointFile, description: dict[str, Any]) -> Job:
    saved, setup = file.saved, job.setup
    if identity.probes_differ(description["probe"], saved["probe"]):
        changed = {"constraints": "changed"}
        description = description | {"identity": description["identity"] | changed}
    file.refuse_differences(saved["identity"], description["identity"])
    if setup.max_evals < saved["spent"]:
        raise ValueError(
            f"max_evals={setup.max_evals} is below the {saved['spent']} evaluations that "
            f"checkpoint {file.path} has used"
        )
    # A whole multiple of the old stride keeps every old entry exact.
    old = saved["history_stride"]
    stride = np.int32(old * -(-int(setup.history_stride) // old))
    setup = setup.replace(history_stride=stride, tolerance=_saved_tolerance(setup, saved))
    setup = setup.replace(
        shows=setup.shows - _BY_FIRST_BUDGET | set(saved.get("by first budget", ()))
    )
    if job.objective is None:
        setup = setup.having_learned(saved)
    return dataclasses.replace(job, setup=setup)


def _saved_tolerance(setup: Setup, saved: dict[str, Any]) -> Any:
    """The saved scores were judged by it. Format 1 has one for each pair of limits."""
    tolerance = saved["tolerance"]
    if setup.tolerance is None or tolerance.shape == setup.tolerance.shape:
        return tolerance
    return np.full_like(setup.tolerance, tolerance.min())
