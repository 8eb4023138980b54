"""The one hash of contents, which tells whether a file was made for the same problem."""

import ast
import copyreg
import dataclasses
import functools
import hashlib
import inspect
import logging
import os
import random
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxswarm.problem.fingerprint import array_digest
from jaxswarm.problem.tables import is_table

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, type(...))
# Their state changes with use and says nothing of a problem.
_STATELESS = (random.Random, np.random.Generator, np.random.RandomState, logging.Logger)
_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def digest(value: Any, *, with_code: bool) -> str:
    """A digest that is the same in every process. Any object counts with what pickle would keep.

    `with_code` adds what may change while a problem stays the same: the user's own functions and
    methods, with all that they name, and the private attributes of the user's own classes.
    """
    # Each object is opened once. Holding it keeps its id from being used again.
    known = dict[int, tuple[bytes, Any]]()
    whole = hashlib.sha256()
    opened: list[tuple[Any, Iterator[Any], Any]] = [(None, iter([value]), whole)]
    while opened:
        owner, parts, hashed = opened[-1]
        for part in parts:
            if type(part) in _PLAIN:
                text = hex(part) if type(part) is int else ascii(part)
                hashed.update(f"{len(text)} {text}".encode())
            elif id(part) in known:
                hashed.update(known[id(part)][0])
            else:
                known[id(part)] = b"cycle", part
                opened.append((part, iter(_parts(part, with_code)), hashlib.sha256()))
                break
        else:
            opened.pop()
            if opened:
                known[id(owner)] = hashed.digest(), owner
                opened[-1][2].update(hashed.digest())
    return whole.hexdigest()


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
            for label, member in vars(sys.modules[name]).items():
                is_table = label.isupper() and isinstance(member, dict)  # Such as MOVES.
                pending += member.values() if is_table else [member]
    return digest(sorted(sources.items()), with_code=False)


def _is_users(thing: Any) -> bool:
    """Whether a module, class or function is defined outside the installed libraries."""
    name = thing.__name__ if inspect.ismodule(thing) else getattr(thing, "__module__", None)
    if name not in sys.modules or name == "__main__":
        return True
    file = getattr(sys.modules[name], "__file__", None)
    ours = name.partition(".")[0] == "jaxswarm"
    return bool(file) and not ours and not str(file).startswith(_LIBRARY_FOLDERS)


def _parts(value: Any, with_code: bool) -> list[Any]:
    if isinstance(value, list | tuple):
        return [*value, *getattr(value, "_fields", ())]
    if isinstance(value, dict | types.MappingProxyType):
        return sorted(value.items(), key=lambda item: digest(item[0], with_code=False))
    if isinstance(value, set | frozenset):
        return sorted(digest(each, with_code=with_code) for each in value)
    if isinstance(value, os.PathLike):
        return [os.fspath(value)]
    if isinstance(value, np.generic) and type(value.item()) in _PLAIN:
        return [str(value.dtype), value.item()]
    if is_table(value):
        columns = [column for _, column in value.items()] if value.ndim == 2 else [value]
        return [*map(np.asarray, [*value.axes, *columns]), getattr(value, "name", None)]
    if isinstance(value, jax.Array) or type(value) in (np.ndarray, np.memmap):
        holds_objects = isinstance(value, np.ndarray) and value.dtype.hasobject
        return [value.tolist() if holds_objects else array_digest(value)]
    if "__wrapped__" in getattr(value, "__dict__", ()) and not inspect.isfunction(value):
        return [value.__wrapped__]  # jax.jit, for one.
    if isinstance(value, type | types.ModuleType | types.CodeType) or inspect.isroutine(value):
        return _code_parts(value, with_code)
    return [type(value), *([] if isinstance(value, _STATELESS) else _state(value, with_code))]


def _state(value: Any, with_code: bool) -> list[Any]:
    attributes = getattr(value, "__dict__", None)
    if dataclasses.is_dataclass(value):
        fields = [field.name for field in dataclasses.fields(value) if field.compare or with_code]
        return [{name: getattr(value, name, None) for name in fields}]
    if attributes is not None and _is_users(type(value)) and not isinstance(value, np.ndarray):
        kept = {k: v for k, v in attributes.items() if with_code or not k.startswith("_")}
        return [kept, *([dict(value)] if isinstance(value, Mapping) else [])]
    try:
        reducer: Any = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:  # Locks, files and connections each refuse in their own way.
        return []
    if isinstance(reduced, str):
        return [reduced]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced[1:]]


def _code_parts(value: Any, with_code: bool) -> list[Any]:
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    name, owner = getattr(value, "__name__", ""), getattr(value, "__self__", None)
    if isinstance(value, type) and with_code and _is_users(value):
        members = [item for item in vars(value).items() if _defines_behaviour(*item)]
        return [name, dict(members), value.__bases__]
    if not (with_code and inspect.isfunction(value)):
        return [name, None if inspect.ismodule(owner) else owner]
    closure = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
    constants = tuple(None if c is value.__doc__ else c for c in value.__code__.co_consts)
    own = [value.__code__.replace(co_consts=constants), value.__defaults__, value.__kwdefaults__]
    return [*own, closure, _named_globals(value) if _is_users(value) else None]


def _defines_behaviour(name: str, member: Any) -> bool:
    is_dunder = name.startswith("__") or name.startswith("_abc")
    return name == "__call__" or not (is_dunder or isinstance(member, types.MemberDescriptorType))


def _named_globals(function: types.FunctionType) -> dict[str, Any]:
    """The globals that it names, with what it may name of those that are the user's modules."""
    names = set(_names(function.__code__))
    found = {name: function.__globals__[name] for name in names & function.__globals__.keys()}
    pending, opened = list(found.values()), set()
    while pending:
        module = pending.pop()
        if inspect.ismodule(module) and module not in opened and _is_users(module):
            opened.add(module)
            members = {f"{module.__name__}.{k}": v for k, v in vars(module).items() if k in names}
            found |= members
            pending += members.values()
    return found


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
