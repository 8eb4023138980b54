"""One rule for the precision of a search, and JAX's settings while it runs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxswarm.problem.conversions import x64_switched
from jaxswarm.problem.layout import is_traced

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
FLOAT64_REMEDY = "search in float64: leave out dtype, or inside jax.jit turn on jax_enable_x64"
_WITHOUT_FLOAT64 = ("mps", "metal", "tpu")
_FEWEST_FLOATS = 256
# A step may overshoot by several widths before it is confined.
_HEADROOM = 8


def read_dtype(dtype: Any) -> np.dtype | None:
    with contextlib.suppress(TypeError):
        if dtype is None or np.dtype(dtype) in (FLOAT32, FLOAT64):
            return None if dtype is None else np.dtype(dtype)
    raise ValueError(f"dtype must be None, jnp.float32 or jnp.float64, not {dtype!r}")


def candidates(dtype: Any, follows_jax: bool, devices: Any = None) -> list[np.dtype]:
    """The precisions to try, in order. A function may trace in float32 alone."""
    dtype = read_dtype(dtype)
    if follows_jax:
        if dtype is not None and dtype != jax_dtype():
            raise ValueError(
                f"dtype={dtype} cannot be honoured here: inside jax.jit or vmap, and in ask/tell "
                f"on JAX arrays, a search follows jax_enable_x64, which gives {jax_dtype()}"
            )
        return [jax_dtype()]
    if all(map(has_float64, devices or [device_for(FLOAT64)])):
        return [FLOAT64, FLOAT32] if dtype is None else [dtype]
    if dtype is not None and dtype == FLOAT64:
        raise ValueError("dtype=float64 needs a device that has it, such as the CPU")
    return [FLOAT32]


def jax_dtype() -> np.dtype:
    """float64 or float32, as JAX's x64 setting has it."""
    return jax.dtypes.canonicalize_dtype(np.float64)


def is_staging() -> bool:
    """Whether an enclosing `jit`, `scan` or the like is recording what runs."""
    return isinstance(jax.lax.stop_gradient(np.zeros((), np.float32)), jax.core.Tracer)


def is_transformed() -> bool:
    """Whether this runs inside any of JAX's transformations."""
    inside = core.get_opaque_trace_state()
    with jax.core.eval_context():
        return inside != core.get_opaque_trace_state()


def has_float64(device: Any) -> bool:
    return device.platform.lower() not in _WITHOUT_FLOAT64


def default_device() -> Any:
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def host_device() -> Any:
    """The CPU, unless JAX_PLATFORMS leaves it out."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return default_device()


def device_for(dtype: np.dtype) -> Any:
    device = default_device()
    return device if dtype == FLOAT32 or has_float64(device) else host_device()


@contextlib.contextmanager
def computing_in(dtype: np.dtype, device: Any = None, **forgetting: bool) -> Iterator[None]:
    """JAX's settings for a search of this precision. They hold for this thread alone."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(x64_switched(dtype == FLOAT64, **forgetting))
        device = device or device_for(dtype)
        if device != default_device():
            stack.enter_context(jax.default_device(device))
        if not jax.sharding.get_abstract_mesh().empty and not is_transformed():
            stack.enter_context(jax.set_mesh(None))
        yield


def to_numpy(tree: Any) -> Any:
    """Writable NumPy arrays and scalars, which stay float64 whatever JAX's setting."""
    return jax.tree.map(lambda leaf: np.array(leaf)[()], tree)


def precision_faults(
    least: Any, most: Any, whole: Any, dtype: Any, may_be_open: bool = False
) -> tuple[Any, Any, Any]:
    """Which variables overflow `dtype`, skip integers in it, or span too few of its numbers."""
    info = np.finfo(dtype)
    xp = jnp if is_traced((least, most, whole)) else np
    sizes = [xp.where(may_be_open & xp.isinf(side), 0, abs(side)) for side in (least, most)]
    size, width = xp.maximum(*sizes), most - least
    spacing = xp.maximum(size * float(info.eps), float(info.tiny / info.eps))
    return (
        ~(size <= float(info.max) / (2 * _HEADROOM)),
        whole & (size > 2.0 ** (info.nmant + 1)),
        ~whole & (width > 0) & (width < _FEWEST_FLOATS * spacing),
    )


def round_inward(lower: np.ndarray, upper: np.ndarray, dtype: Any) -> tuple[Any, Any]:
    """The widest limits in `dtype` that lie within the given ones. Equal limits round as one."""
    fixed = lower == upper
    with np.errstate(over="ignore", under="ignore"):
        return (
            np.where(fixed, lower, round_up(lower, dtype)).astype(dtype),
            np.where(fixed, upper, 0 - round_up(-upper, dtype)).astype(dtype),
        )


def round_up(values: np.ndarray, dtype: Any) -> np.ndarray:
    """The least numbers of `dtype` at or above the values, but for subnormals: XLA drops those."""
    tiny = np.finfo(dtype).tiny
    with np.errstate(over="ignore", under="ignore"):
        rounded = values.astype(dtype)
        rounded = np.where(rounded < values, np.nextafter(rounded, np.inf), rounded)
    return np.where(abs(rounded) < tiny, tiny * (rounded > 0), rounded).astype(dtype)
