"""Keeps cached programs from holding on to the arrays that a function closes over.

JAX remembers its conversion of a NumPy array, by the array's identity, for as long as the
converted copy lives. A cache that kept that copy would hide later changes to the array, from us
and from the user's own calls.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from jax.extend import core


def detach(closed: Any) -> tuple[Any, list[Any]]:
    """A jaxpr that takes its constants as leading arguments, and copies of those."""
    jaxpr = closed.jaxpr
    opened = jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
    return _copied(opened), _copied(list(closed.consts))


def _copied(value: Any) -> Any:
    """The value with its arrays copied. One that holds none stays itself, for JAX's caches."""
    if isinstance(value, core.Literal):
        copy = value.val if getattr(value.aval, "weak_type", False) else _copied(value.val)
        return value if copy is value.val else core.Literal(copy, value.aval)
    if isinstance(value, core.Jaxpr):
        # From jax 0.12 on, every jaxpr carries its constants.
        return _replaced(value, "eqns", "outvars", *["consts"] * hasattr(value, "consts"))
    if isinstance(value, core.ClosedJaxpr):
        return _replaced(value, "jaxpr", "consts")
    if isinstance(value, core.JaxprEqn):
        return _replaced(value, "invars", "params")
    if type(value) is dict:
        items = list(value.values())
        copies = _copied(items)
        return value if copies is items else dict(zip(value, copies, strict=True))
    if type(value) in (list, tuple):
        copies = type(value)(map(_copied, value))
        return value if all(a is b for a, b in zip(copies, value, strict=True)) else copies
    # `copy` keeps JAX's own subclass, which carries the type that it gave the array.
    return value.copy() if isinstance(value, np.ndarray) else value


def _replaced(node: Any, *names: str) -> Any:
    fields = {name: getattr(node, name) for name in names}
    copies = _copied(fields)
    return node if copies is fields else node.replace(**copies)
