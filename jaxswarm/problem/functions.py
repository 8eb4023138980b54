"""What the user gave to be called at a point, and what each may return."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import numbers
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxswarm.problem.constraints import Constraint, real_values
from jaxswarm.problem.layout import Layout, is_traced
from jaxswarm.problem.variables import Codec

if TYPE_CHECKING:
    from jaxswarm.problem.losses import Loss


@dataclasses.dataclass(frozen=True)
class Functions:
    fun: Callable[..., Any]
    constraints: Sequence[Constraint]
    features: Callable[..., Any] | None
    n_features: int
    layout: Layout
    loss: Loss | None = None  # If `fun` returns residuals.
    codec: Codec | None = None

    def point(self, flat: Any) -> Any:
        """What the functions get for a flat point."""
        x = self.layout.unflatten(flat)
        return x if self.codec is None else self.codec.decoded(x)

    @functools.cached_property
    def takes_key(self) -> bool:
        return takes_key(self.fun)

    @property
    def with_own_constraints(self) -> list[Constraint]:
        """The constraints, and after them those of an `Output`."""
        own = Constraint(np.array([-np.inf]), np.zeros(1))
        return [
            dataclasses.replace(each, is_listed=bool(self.constraints))
            for each in (*self.constraints, own)
        ]

    @property
    def with_equalities(self) -> list[Constraint]:
        return [constraint for constraint in self.constraints if constraint.has_equality]

    def shaped_features(self, features: Any, xp: Any) -> Any:
        """One point's features as (n_features, dimension)."""
        shape = (self.n_features, self.layout.dimension)
        try:
            return xp.broadcast_to(real_values(xp.asarray(features), "features"), shape)
        except ValueError:
            raise ValueError(
                f"features must return an array that broadcasts to (n_features, dimension) = "
                f"{shape}, not {xp.shape(features)}"
            ) from None


def takes_key(function: Callable[..., Any]) -> bool:
    """Whether it has a required keyword-only parameter named `key`."""
    try:
        key = inspect.signature(function).parameters.get("key")
    except (TypeError, ValueError):  # Built-ins may have no signature.
        return False
    return key is not None and key.kind == key.KEYWORD_ONLY and key.default is key.empty


def key_from(words: Any) -> jax.Array:
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def as_array(output: Any) -> Any:
    """A function's output as an array. Python's integers, fractions and decimals become floats."""
    if is_traced(output):
        return jnp.asarray(output)
    if isinstance(output, numbers.Number) and not isinstance(output, bool | complex | np.generic):
        try:
            return np.asarray(float(output))  # type: ignore[arg-type]
        except OverflowError:
            return np.asarray(np.inf)
    # A masked value is a failure.
    return np.asarray(output.astype(float).filled(np.nan) if np.ma.is_masked(output) else output)


def as_scalar(value: Any) -> Any:
    """What `fun` returned, as an array of no axes."""
    if isinstance(value, tuple | list | dict) and len(value) != 1:
        raise TypeError(
            f"fun must return a scalar, not a {type(value).__name__} of {len(value)}; return the "
            "value alone, or a jaxswarm.Output"
        )
    if value is None:
        raise TypeError("fun must return a scalar, not None; does it lack a return statement?")
    array = real_values(as_array(value), "fun")
    if array.size != 1:
        raise ValueError(f"fun must return a scalar, not shape {array.shape}; sum or average it")
    return array.reshape(())
