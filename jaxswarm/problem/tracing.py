"""Calls the user's functions on tracers, and refuses what tracing would silently change."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxswarm.problem.detach import detach
from jaxswarm.problem.fingerprint import array_digest
from jaxswarm.problem.jaxprs import equations, numbers_in
from jaxswarm.problem.layout import is_key, is_traced
from jaxswarm.problem.program import Program

_SIGNS_OF_TRACING = ("Tracer", "JAX arrays are immutable", "non-tuple sequence", "static start")
_SIGNS_OF_A_SHAPE = ("static start", "must be static", "Shapes must be", "__index__", "arange")
_REMEMBERED, _MOST_HASHED = 16, 100_000
_RETRACES_AFTER_A_DRAW = 24  # A draw from two values may well come out the same once.


def call_traced(name: str, function: Callable[..., Any], x: Any, args: Any) -> Any:
    """Calls one of the user's functions on tracers, and names the remedy if that fails."""
    remedy = (
        "write it with jax.numpy, with no Python branch or shape that depends on x or args, or "
        "pass jit=False"
    )
    try:
        return function(x, *args)
    except OverflowError as error:
        raise ValueError(
            f"{name} uses an integer too large for JAX; write it as a float, or pass jit=False"
        ) from error
    except Exception as error:
        if any(sign in str(error) for sign in _SIGNS_OF_A_SHAPE):
            remedy += (
                ". Numbers in args are traced, so close over one that sets a size, or bind it "
                "with functools.partial"
            )
        if _is_about_tracing(error):
            cause = str(error).partition("\n")[0]
            raise TypeError(f"JAX cannot trace {name}: {remedy}. {cause}") from error
        error.add_note(f"JAX was tracing {name}. If it works on NumPy arrays, {remedy}.")
        raise


def _is_about_tracing(error: BaseException) -> bool:
    if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        return True
    # NumPy and compiled extensions wrap JAX's error, or only name the tracer in their own.
    if error.__cause__ is not None and _is_about_tracing(error.__cause__):
        return True
    return any(sign in str(error) for sign in _SIGNS_OF_TRACING)


def trace_repeatably(function: Callable[..., Any], *inputs: Any) -> tuple[Program, list[Any]]:
    """The program and its constants. A number that differs in a second trace would be frozen."""

    def trace() -> tuple[Any, Any]:
        # A new function each time, or JAX would answer from its cache.
        return jax.make_jaxpr(lambda *inputs: function(*inputs), return_shape=True)(*inputs)

    before = _global_random_state()
    closed, shapes = trace()
    program, constants = Program.of(closed, shapes)  # Copies them, before they can change.
    drew = _global_random_state() != before
    small = sum(map(np.size, constants)) <= _MOST_HASHED and not is_traced(constants)
    # An earlier call's trace will do as the second.
    earlier = _traces_like(program, *map(array_digest, constants)) if small else []
    for _ in range(_RETRACES_AFTER_A_DRAW if drew else 0 if earlier else 1):
        again = detach(trace()[0])
        first, second = _contents(program.jaxpr, constants), _contents(*again)
        if len(first) != len(second) or not all(map(_same, first, second)):
            raise ValueError(
                "fun, or another function of this call, gave different numbers when JAX traced it "
                "twice: it draws random numbers outside JAX, or reads something else that changes. "
                "Compiling would freeze one draw. Pass jit=False, or draw them once and pass them "
                "in args"
            )
    earlier[:] = [True]
    return program, constants


@functools.lru_cache(maxsize=_REMEMBERED)
def _traces_like(*key: Any) -> list[bool]:
    """Empty until such a trace has proved repeatable."""
    return []


def _global_random_state() -> Any:
    state: Any = np.random.get_state(legacy=False)["state"]  # noqa: NPY002
    return [np.asarray(part).tobytes() for part in state.values()], random.getstate()


def _contents(jaxpr: Any, constants: Any) -> list[Any]:
    names = [equation.primitive.name for equation in equations(jaxpr)]
    return [" ".join(names), *constants, *numbers_in([jaxpr.eqns, jaxpr.outvars])]


def _same(one: Any, other: Any) -> bool:
    if one is other or isinstance(one, jax.core.Tracer) or isinstance(other, jax.core.Tracer):
        return True
    if isinstance(one, str):
        return bool(one == other)
    with jax.core.eval_context():
        one, other = (np.asarray(jax.random.key_data(a) if is_key(a) else a) for a in (one, other))
    return one.shape == other.shape and one.tobytes() == other.tobytes()
