"""Many searches from one call."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxswarm.files.policies import resolve_policy
from jaxswarm.problem.layout import is_traced
from jaxswarm.running import engine
from jaxswarm.running.checkpoints import open_job
from jaxswarm.running.collector import Collector
from jaxswarm.running.devices import default_devices, read_devices
from jaxswarm.running.geometry import plan_geometry
from jaxswarm.running.options import Options, read_count, shows_options
from jaxswarm.running.plan import MOST_SEARCHES, Plan
from jaxswarm.running.programs import run_compiled
from jaxswarm.running.records import Notes
from jaxswarm.running.result import Result

_KIND = "batch checkpoint"


@shows_options
def minimize_batch(fun: Callable[..., Any], bounds: Any, **options: Any) -> Result:
    """Runs a search for each row of the data, or independent searches, or both.

    Takes every keyword of `minimize`. The result's leading axes are (policies, rows, runs),
    leaving out those not asked for. A search's random stream depends on the seed, its row and
    its run alone.

    Args:
        in_axes: Which axis of each of `args` holds the rows, as in `jax.vmap`.
        bounds_axes, x0_axes: The same for `bounds` and `x0`, if each row has its own.
        runs: How many independent searches to run on each row.
        devices: The JAX devices to spread the batch over; by default all local accelerators.
        policy: May also be a list of policies that differ only in their numbers.
        callback: Gets the searches finished so far, along one axis. True skips the rest.

    Examples:
        >>> centres = np.array([1.0, 2.0, 3.0])
        >>> fits = minimize_batch(
        ...     lambda x, c: (x[0] - c) ** 2, [(0, 5)], args=(centres,), in_axes=0, policy="pso"
        ... )
        >>> [round(float(x), 2) for x in fits.x[:, 0]]
        [1.0, 2.0, 3.0]
    """
    plan, result, notes = search_batch(fun, bounds, Options.of("minimize_batch", options))
    return plan.job.presented(result, notes)


def search_batch(
    fun: Callable[..., Any], bounds: Any, options: Options
) -> tuple[Plan, Result, list[Notes]]:
    listed = []
    if isinstance(options.policy, list | tuple):
        listed = [resolve_policy(policy) for policy in options.policy]
        if not listed:
            raise ValueError("policy is an empty list")
    if is_traced(options.runs):
        raise TypeError("runs fixes the shape of the result, so it cannot be traced")
    runs = None if options.runs is None else int(read_count(options.runs, "runs", 1, MOST_SEARCHES))
    identity = {"runs": runs, "policy list": list(map(jax.tree.leaves, listed)), "jit": options.jit}
    devices = read_devices(options.devices)
    options = dataclasses.replace(
        options, policy=listed[0] if listed else options.policy, devices=devices
    )
    opened = open_job(fun, bounds, options, _KIND, identity)
    job = opened.job
    with job.running():
        plan = Plan.of(job, listed, runs)
        if devices is not None and (job.objective is None or plan.traced):
            raise ValueError("devices cannot be honoured with jit=False or inside jax.jit or vmap")
        if plan.traced:
            options.refuse_python()
        flat, notes = (
            (_traced(plan), [])
            if plan.traced
            else Collector(opened, plan, devices or default_devices()).run()
        )
        result = jax.tree.map(lambda leaf: leaf.reshape(plan.shape + leaf.shape[1:]), flat)
        return plan, jax.device_put(result) if job.as_jax and not plan.traced else result, notes


def _traced(plan: Plan) -> Result:
    rows = plan.job.arguments.rows, plan.job.rows
    row_bytes = sum(a.size // len(a) * a.dtype.itemsize for a in jax.tree.leaves(rows))
    geometry = plan_geometry(plan.shared, row_bytes, plan.total, default_devices()[0])
    tickets = plan.tickets(np.arange(plan.total))
    return run_compiled(engine.whole_batch, plan.shared, tickets, rows, geometry=geometry)
