"""Digests that tell whether a saved cell was made by the same optimiser on the same problem."""

import ast
import dataclasses
import functools
import hashlib
import inspect
import re
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxswarm.problem.fingerprint import array_digest

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, type(...))


def digest(value: Any) -> str:
    """A digest of data and code that is the same in every process.

    A function counts with its bytecode, defaults, closure, and the data and functions of its own
    module that it names. An object counts with its fields and its class's public methods. What
    they import, and what lies outside Python, is not seen.
    """
    hashed = hashlib.sha256()
    for token in _tokens(value, ()):
        hashed.update(len(token).to_bytes(8) + token)
    return hashed.hexdigest()


@functools.cache
def library_code(cls: type) -> str:
    """A digest of the jaxswarm modules that define a class or its bases, and of all they import.

    The version number does not change between commits, and a policy spans several modules.
    """
    sources: dict[str, str] = {}
    pending: list[Any] = list(cls.__mro__)
    while pending:
        value = pending.pop()
        name = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", "")
        if str(name).startswith("jaxswarm.") and name not in sources:
            sources[name] = ast.dump(ast.parse(inspect.getsource(sys.modules[name])))
            pending += vars(sys.modules[name]).values()
    return digest(sorted(sources.items()))


def _tokens(value: Any, parents: tuple[int, ...]) -> Iterator[bytes]:
    if isinstance(value, _PLAIN):
        yield repr(value).encode()
    elif id(value) in parents:
        yield b"cycle"
    else:
        parts = _parts(value)
        yield f"{type(value).__name__}({len(parts)})".encode()
        for part in parts:
            yield from _tokens(part, (*parents, id(value)))


def _parts(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, set | frozenset):
        return sorted(map(digest, value))
    if isinstance(value, type | types.ModuleType):
        return [value.__name__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if hasattr(value, "__wrapped__") and not inspect.isfunction(value):  # jax.jit, for one
        return [value.__wrapped__]
    if inspect.isfunction(value):
        closure = [cell.cell_contents for cell in value.__closure__ or ()]
        constants = tuple(None if c is value.__doc__ else c for c in value.__code__.co_consts)
        code = value.__code__.replace(co_consts=constants)
        return [code, value.__defaults__, value.__kwdefaults__, closure, _globals(value)]
    if hasattr(value, "__array__"):
        holds_objects = not isinstance(value, jax.Array) and np.asarray(value).dtype.hasobject
        return [np.asarray(value).tolist() if holds_objects else array_digest(value)]
    methods = [
        method
        for name, method in vars(type(value)).items()
        if inspect.isfunction(method) and (name == "__call__" or not name.startswith("_"))
    ]
    if dataclasses.is_dataclass(value):
        return [methods, {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}]
    return [methods, re.sub(r" at 0x\w+", "", repr(value)), getattr(value, "__dict__", None)]


def _globals(function: types.FunctionType) -> dict[str, Any]:
    named = {
        name: function.__globals__[name]
        for name in _names(function.__code__)
        if name in function.__globals__
    }
    return {
        name: value
        for name, value in named.items()
        if not callable(value) or getattr(value, "__module__", None) == function.__module__
    }


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
