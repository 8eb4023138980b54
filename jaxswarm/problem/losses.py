"""Residuals as real numbers whose squares sum to a fit's loss."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxswarm.problem.functions import as_array
from jaxswarm.problem.layout import as_numbers, join

LOSSES = ("linear", "soft_l1", "huber", "cauchy")
_SERIES_BELOW = 1e-6


@dataclasses.dataclass(frozen=True)
class Loss:
    """The loss of a residual r is f_scale^2 rho(z), with z = (r / f_scale)^2, as in SciPy.

    rho(z) is z for "linear", 2 (sqrt(1 + z) - 1) for "soft_l1", z up to 1 and then 2 sqrt(z) - 1
    for "huber", and log(1 + z) for "cauchy".
    """

    name: str = "linear"
    f_scale: Any = 1.0

    def __post_init__(self) -> None:
        if self.name not in LOSSES:
            raise ValueError(f"loss must be one of {LOSSES}, not {self.name!r}")
        scale = as_numbers(self.f_scale, "f_scale")
        if scale.ndim or (isinstance(scale, np.ndarray) and not 0 < scale < np.inf):
            raise ValueError(f"f_scale must be one positive number, not {self.f_scale!r}")

    def residuals(self, output: Any, dtype: Any, xp: Any, leading: int = 0) -> Any:
        """One vector of all that `fun` returned, after this many leading axes."""
        if output is None:
            raise TypeError("fun must return residuals, not None; does it lack a return statement?")
        pieces = []
        for part in map(as_array, jax.tree.leaves(output)):
            if part.dtype.kind not in "iufc":
                raise TypeError(f"fun must return residuals that are numbers, not {part.dtype}")
            part = part.reshape(*part.shape[:leading], -1)
            pieces += [part.real, part.imag] if part.dtype.kind == "c" else [part]
        if not any(piece.size for piece in pieces):
            raise ValueError("fun returned no residuals")
        raw = xp.asarray(join([piece.astype(dtype) for piece in pieces]))
        if self.name == "linear":
            return raw
        return raw * xp.sqrt(self._shrinkage((raw / xp.asarray(self.f_scale, dtype)) ** 2, xp))

    def weights(self, residuals: Any, xp: Any) -> Any:
        """What turns the slopes of `residuals` into SciPy's J sqrt(rho' + 2 z rho'')."""
        rho = (residuals / xp.asarray(self.f_scale, residuals.dtype)) ** 2
        if self.name == "soft_l1":
            return 1 / xp.sqrt((1 + rho / 2) * (1 + rho / 4))
        if self.name == "cauchy":
            z = xp.expm1(xp.minimum(rho, 1))
            return xp.sqrt(xp.maximum(1 - z, 0) * self._shrinkage(z, xp))
        return ((rho <= 1) | (self.name == "linear")).astype(rho.dtype)

    def _shrinkage(self, z: Any, xp: Any) -> Any:
        """rho(z) / z, with a finite slope at 0."""
        if self.name == "soft_l1":
            return 2 / (1 + xp.sqrt(1 + z))
        if self.name == "huber":
            z = xp.maximum(z, 1)
            return (2 * xp.sqrt(z) - 1) / z
        large = xp.maximum(z, _SERIES_BELOW)
        return xp.where(z < _SERIES_BELOW, 1 - z / 2, xp.log1p(large) / large)
