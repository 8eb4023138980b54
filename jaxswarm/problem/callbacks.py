"""Lets an objective's host callbacks work in float64 without JAX's global x64 setting.

JAX runs a callback on a thread of its own, which does not see our setting, and there rounds its
operands and results to 32 bits. So they travel as 32-bit words.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxswarm.problem.jaxprs import CALLBACKS, bind, rewritten


def with_wide_callbacks(jaxpr: Any) -> Any:
    return rewritten(jaxpr, _widened)


def _is_wide(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.itemsize > (8 if dtype.kind == "c" else 4)


def _as_words(array: Any) -> Any:
    if not _is_wide(array.dtype):
        return array
    if array.dtype.kind == "c":
        return jnp.concatenate([_as_words(array.real), _as_words(array.imag)], -1)
    return lax.bitcast_convert_type(array, np.uint32)


def _from_words(words: Any, dtype: np.dtype) -> Any:
    if not _is_wide(dtype):
        return words
    if dtype.kind == "c":
        return lax.complex(*(_from_words(h, np.dtype(float)) for h in jnp.split(words, 2, -1)))
    return lax.bitcast_convert_type(words, dtype)


def _widened(equation: Any) -> Any:
    if not (isinstance(equation, core.JaxprEqn) and equation.primitive.name in CALLBACKS):
        return equation
    callback, results = equation.params["callback"], equation.params.get("result_avals", ())
    avals: list[Any] = [atom.aval for atom in equation.invars]
    operands = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]

    def on_host(*arrays: Any) -> list[np.ndarray]:
        with jax.enable_x64(True):
            given = [
                jnp.asarray(np.array(a).view(like.dtype)[..., 0]) if _is_wide(like.dtype) else a
                for a, like in zip(arrays, operands, strict=True)
            ]
            outputs = callback(*given)
        # A callback that declares float32 returns float64 once its operands are.
        cast = [np.array(out, like.dtype) for out, like in zip(outputs, results, strict=True)]
        return [out[..., None].view(np.uint32) if _is_wide(out.dtype) else out for out in cast]

    def call(*arrays: Any) -> list[Any]:
        params = equation.params | {"callback": on_host}
        if results:
            words = [jax.eval_shape(_as_words, like) for like in results]
            params["result_avals"] = tuple(jax.core.ShapedArray(w.shape, w.dtype) for w in words)
        outputs = bind(equation.replace(params=params), *map(_as_words, arrays))
        return [_from_words(out, like.dtype) for out, like in zip(outputs, results, strict=True)]

    (wrapped,) = jax.make_jaxpr(jax.jit(call))(*operands).eqns
    return wrapped.replace(invars=equation.invars, outvars=equation.outvars)
