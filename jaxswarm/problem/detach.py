"""Keeps cached programs from holding on to the arrays that a function closes over.

JAX remembers its conversion of a NumPy array, by the array's identity, for as long as the
converted copy lives. A cache that kept that copy would hide later changes to the array, from us
and from the user's own calls.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from jax.extend import core

from jaxswarm.problem.conversions import forget
from jaxswarm.problem.jaxprs import rewritten


def detach(closed: Any) -> tuple[Any, list[Any]]:
    """A jaxpr that takes its constants as leading arguments, and copies of those."""
    jaxpr = closed.jaxpr
    opened = jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
    return rewritten((opened, list(closed.consts)), _copied)


def _copied(value: Any) -> Any:
    if isinstance(value, core.Literal):
        copy = value.val if getattr(value.aval, "weak_type", False) else _copied(value.val)
        return value if copy is value.val else core.Literal(copy, value.aval)
    if not isinstance(value, np.ndarray):
        return value
    copy = value.copy()  # This keeps JAX's own subclass, with the type that it gave the array.
    forget(value)
    forget(copy)
    return copy
