"""How many searches a tile holds, and how many of them run side by side."""

from __future__ import annotations

import math
from typing import Any

import jax
import numpy as np

from jaxswarm.problem.jaxprs import peak_bytes
from jaxswarm.running import loop
from jaxswarm.running.engine import Geometry, Shared, family_of
from jaxswarm.running.packing import Packing
from jaxswarm.running.programs import program_for

_CPU_SLOTS, _SLOTS_IN_TURN, _CPU_TILE_BYTES = 512, 64, 2**24
# As many lanes as keep one array of a group's points in the first cache.
_FEWEST_LANES, _MOST_LANES, _GROUP_BYTES = 16, 32, 2**15
# Lanes take twice as long to compile, and gain nothing once a search's own arrays are large.
_FEWEST_SEARCHES_FOR_LANES, _MOST_STEP_BYTES = 128, 2**17
_BRIEFER_WITH_AGREEMENT = 8  # Searches that stop by themselves need more to pay for that.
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
    if shared.objective.must_branch:
        return Geometry(_SLOTS_IN_TURN, 1, is_cpu(device), packing)
    if is_cpu(device):
        slots = _power_of_two(min(_CPU_TILE_BYTES / slot_bytes, _CPU_SLOTS))
        point_bytes = n_points * setup.box.dimension * setup.box.dtype.itemsize
        light = (
            point_bytes <= setup.policy.lane_bytes
            and max(packing.n_bytes, step_bytes) <= _MOST_STEP_BYTES
        )
        worth = total if setup.agreement is None else total // _BRIEFER_WITH_AGREEMENT
        many = min(worth, slots) >= _FEWEST_SEARCHES_FOR_LANES
        if not (light and many) or shared.objective.plain.is_foreign:
            return Geometry(min(slots, _SLOTS_IN_TURN), 1, True, packing)
        lanes = min(max(_power_of_two(_GROUP_BYTES / point_bytes), _FEWEST_LANES), _MOST_LANES)
        return Geometry(slots, lanes, True, packing)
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
