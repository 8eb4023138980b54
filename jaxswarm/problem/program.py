"""A traced function that compares by what it computes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax

from jaxswarm.problem.callbacks import with_wide_callbacks
from jaxswarm.problem.detach import detach
from jaxswarm.problem.fingerprint import fingerprint
from jaxswarm.problem.jaxprs import CALLBACKS, is_foreign, uses


@dataclasses.dataclass(frozen=True)
class Program:
    """A jaxpr that takes its constants as leading arguments."""

    key: Hashable
    jaxpr: Any = dataclasses.field(compare=False)
    outputs: Any

    @classmethod
    def of(cls, closed: Any, shapes: Any) -> tuple[Program, list[Any]]:
        """The program of a closed jaxpr with results like `shapes`, and its constants."""
        jaxpr, constants = detach(closed)
        return cls(fingerprint(jaxpr), jaxpr, jax.tree.structure(shapes)), constants

    @classmethod
    def trace(cls, function: Callable[..., Any], *inputs: Any) -> tuple[Program, list[Any]]:
        return cls.of(*jax.make_jaxpr(function, return_shape=True)(*inputs))

    def __call__(self, constants: Any, *inputs: Any) -> Any:
        leaves = jax.tree.leaves(inputs)
        return self.outputs.unflatten(jax.core.eval_jaxpr(self._runnable, [], *constants, *leaves))

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self.key)

    @functools.cached_property
    def is_foreign(self) -> bool:
        return any(map(is_foreign, self.jaxpr.eqns))

    @functools.cached_property
    def _runnable(self) -> Any:
        return with_wide_callbacks(self.jaxpr) if uses(self.jaxpr, CALLBACKS) else self.jaxpr
