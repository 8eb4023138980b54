"""How many searches a tile holds, and how many of them run side by side."""

from __future__ import annotations

import math
import os
from typing import Any

import jax
import numpy as np

from jaxswarm.problem.jaxprs import peak_bytes
from jaxswarm.running import loop
from jaxswarm.running.engine import Geometry, Shared, family_of
from jaxswarm.running.packing import Packing
from jaxswarm.running.programs import program_for

_CPU_LANES = int(os.environ.get("W", 16))
_CPU_SLOTS, _CPU_TILE_BYTES = 512, 2**24
# Lanes take longer to compile, and gain nothing once a search's own arrays fill the vectors.
_FEWEST_FOR_LANES = int(os.environ.get("FEW", 64))
_MOST_LANE_BYTES = int(os.environ.get("LB", 2**16))
_ASSUMED_MEMORY = 2**30  # Of a device that does not report its own.
# The pool going in and coming out, a fresh one, and a group's state before and after a step.
_STATE_COPIES = 6
_FEWEST_ACCELERATOR_LANES = 4096  # Fewer would leave it idle between launches.


def is_cpu(device: Any) -> bool:
    return device.platform == "cpu"


def plan_geometry(shared: Shared, row_bytes: int, total: int, device: Any) -> Geometry:
    """The shape of the program for `total` searches on each device like this one."""
    setup, zero = shared.setup, np.int32(0)
    inputs = setup, zero, zero, None
    packing = Packing.of(program_for(loop.start, *inputs).eval_shape(*inputs), family_of)
    n_points, slot_bytes = setup.policy.n_points, packing.n_bytes + row_bytes
    plain, *differentiated = (peak_bytes(program.jaxpr) for program in shared.objective.programs)
    step_bytes = max([n_points * plain, *differentiated])
    if is_cpu(device):
        slots = _power_of_two(min(_CPU_TILE_BYTES / slot_bytes, _CPU_SLOTS))
        light = max(packing.n_bytes, step_bytes) <= _MOST_LANE_BYTES
        in_lanes = light and not shared.objective.plain.is_foreign
        in_lanes = in_lanes and min(total, slots) >= _FEWEST_FOR_LANES
        return Geometry(slots, _CPU_LANES if in_lanes else 1, True, packing)
    memory = (device.memory_stats() or {}).get("bytes_limit", _ASSUMED_MEMORY)
    step_bytes += _policy_bytes(shared)
    affordable = _power_of_two(memory / 4 / (_STATE_COPIES * slot_bytes + step_bytes))
    slots = min(affordable, _power_of_two(2 * total - 1))
    return Geometry(slots, min(slots, max(slots // 4, _FEWEST_ACCELERATOR_LANES)), False, packing)


def _policy_bytes(shared: Shared) -> int:
    """The most that one search's whole step holds at once."""

    def step(shared: Shared, row: Any) -> Any:
        run = loop.start(shared.setup)
        return loop.step(shared.setup, run, lambda *asked: shared.objective.evaluate(row, *asked))

    return peak_bytes(jax.make_jaxpr(step)(shared, shared.objective.row_shapes).jaxpr)


def _power_of_two(most: float) -> int:
    return 2 ** int(math.log2(max(most, 1)))
