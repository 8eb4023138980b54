"""The devices of a batch, and the exchange between their hosts."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxswarm.problem import precision
from jaxswarm.running.programs import run_compiled

_AXIS = "hosts"


def read_devices(devices: Any) -> list[Any] | None:
    if devices is None:
        return None
    listed = list(np.ravel(np.array(devices, object)))
    if not listed or not all(isinstance(device, jax.Device) for device in listed):
        raise TypeError(f"devices must be JAX devices, as from jax.devices(); got {devices!r}")
    if len(set(listed)) < len(listed) or len({device.platform for device in listed}) > 1:
        raise ValueError(f"devices must be distinct and of one kind; got {listed}")
    if not own(listed):
        raise ValueError(f"devices must include one of this process's own; got {listed}")
    return listed


def default_devices() -> list[Any]:
    """The device that JAX is set to, or else every local accelerator, or else the CPU."""
    device = precision.default_device()
    chosen = isinstance(jax.config.jax_default_device, jax.Device)  # type: ignore[attr-defined]
    return [device] if chosen or device.platform == "cpu" else device.client.local_devices()


def own(devices: list[Any]) -> list[Any]:
    return [device for device in devices if device.process_index == jax.process_index()]


def hosts_of(devices: list[Any]) -> list[int]:
    return list(dict.fromkeys(device.process_index for device in devices))


def from_all_hosts(devices: list[Any], tree: Any) -> Any:
    """Arrays as each host has them, along a first axis. Waits for every host."""
    rows, hosts = jax.tree.map(lambda leaf: np.asarray(leaf)[None], tree), hosts_of(devices)
    if len(hosts) == 1:
        return rows
    firsts = [next(d for d in devices if d.process_index == host) for host in hosts]
    split = NamedSharding(Mesh(np.array(firsts), (_AXIS,)), PartitionSpec(_AXIS))

    def spread(row: np.ndarray) -> jax.Array:
        return jax.make_array_from_callback((len(hosts), *row.shape[1:]), split, lambda _: row)

    whole = run_compiled(_replicated, jax.tree.map(spread, rows), mesh=split.mesh)
    return jax.tree.map(np.asarray, whole)


def _replicated(tree: Any, *, mesh: Mesh) -> Any:
    return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, PartitionSpec()))
