"""What an objective may return in place of a bare value."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Output:
    """A value, with what else the same call worked out.

    Attributes:
        constraints: As a constraint function returns them: feasible at 0 or below.
        extra: Anything to keep with the point, such as a dict. Compiled, it must hold arrays.
    """

    value: Any
    constraints: Any = None
    extra: Any = None

    @classmethod
    def of(cls, output: Any) -> Output:
        return output if isinstance(output, Output) else cls(output)
