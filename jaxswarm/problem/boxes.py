"""Makes a box of limits, and checks that the working precision can hold it."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxswarm.core.box import Box
from jaxswarm.problem.bounds import Limits
from jaxswarm.problem.layout import is_traced
from jaxswarm.problem.precision import FLOAT64_REMEDY, precision_faults, round_inward
from jaxswarm.problem.variables import Choice, Int


def make_box(
    limits: Limits, integrality: Any, periodic: Any, dtype: np.dtype, may_be_open: bool = False
) -> Box:
    """A checked box. Traced limits cannot raise; the loop gives their search a status."""
    layout, lower, upper = limits.layout, limits.lower, limits.upper
    integral = layout.flatten_mask(integrality, "integrality")
    unordered = None
    if limits.codec is not None:
        integral = limits.codec.mask(Int, Choice) | (False if integral is None else integral)
        unordered = limits.codec.mask(Choice) if limits.codec.mask(Choice).any() else None
    wrapped = layout.flatten_mask(periodic, "periodic")
    xp = jnp if is_traced((lower, upper)) else np
    least, most = lower, upper
    if integral is not None:
        least = xp.where(integral, xp.ceil(lower), lower)
        most = xp.where(integral, xp.floor(upper), upper)
    if xp is np:
        with np.errstate(all="ignore"):
            faults = _faults_of_kind(limits, wrapped, may_be_open)
            for faulty, complaint in faults + _faults_of_size(least, most, integral, dtype):
                for *row, index in np.argwhere(faulty)[:1]:
                    where = layout.describe(index) + "".join(f" in row {each}" for each in row)
                    pair = f"({lower[*row, index]}, {upper[*row, index]})"
                    raise ValueError(f"bounds {pair} of {where} {complaint}")
        least, most = round_inward(least, most, dtype)
    parts = least.astype(dtype), most.astype(dtype), integral, wrapped, unordered
    return Box(*(None if part is None else part[..., None] for part in parts))  # type: ignore[arg-type]


def _faults_of_kind(limits: Limits, periodic: Any, may_be_open: bool) -> list[tuple[Any, str]]:
    lower, upper = limits.lower, limits.upper
    is_open = np.isinf(lower) | np.isinf(upper)
    logarithmic = False if limits.logarithmic is None else limits.logarithmic
    return [
        (np.isnan(lower) | np.isnan(upper), "must be finite numbers, or None for an open side"),
        (
            (lower > upper) | (lower == np.inf) | (upper == -np.inf),
            "are reversed; write (low, high)",
        ),
        (is_open & (not may_be_open), "must be finite, unless x0 gives a place to start from"),
        (logarithmic & (lower <= 0) & (upper >= 0), "include 0, which log=True cannot reach"),
        (
            (is_open | logarithmic) & (False if periodic is None else periodic),
            "are periodic, so they can be neither open nor logarithmic",
        ),
    ]


def _faults_of_size(least: Any, most: Any, integral: Any, dtype: np.dtype) -> list[tuple[Any, str]]:
    whole = np.zeros(least.shape[-1], bool) if integral is None else integral
    overflows, inexact, coarse = precision_faults(least, most, whole, dtype, may_be_open=True)
    coarse |= precision_faults(*round_inward(least, most, dtype), whole, dtype, True)[2]
    underflows = (least == most) & (least != 0) & (abs(least) < np.finfo(dtype).tiny)
    remedy = "rescale or shift the variable"
    if dtype == np.float32:
        remedy += f", or {FLOAT64_REMEDY}"
    digits = np.finfo(dtype).nmant + 1
    return [
        (least > most, "hold no whole number; widen them or change integrality"),
        (overflows, f"overflow {dtype}; {remedy}"),
        (underflows, f"underflow {dtype}; {remedy}"),
        (inexact, f"pass 2^{digits}, where {dtype} skips integers; {remedy}"),
        (coarse, f"are too close for {dtype} to resolve; {remedy}"),
    ]
