"""What the user gave to be called at a point, and what each may return."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from jaxswarm.problem.constraints import Constraint, real_values
from jaxswarm.problem.layout import Layout, is_traced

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
            "value alone"
        )
    if value is None:
        raise TypeError("fun must return a scalar, not None; does it lack a return statement?")
    array = real_values(as_array(value), "fun")
    if array.size != 1:
        raise ValueError(f"fun must return a scalar, not shape {array.shape}; sum or average it")
    return array.reshape(())
