"""A policy's step as several programs, so that a batch runs only the one that a search needs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple


def _zero(memory: Any) -> Any:
    return 0


class Stage(NamedTuple):
    """What a search repeats for as long as its memory is in this stage.

    Attributes:
        ask, tell: A step, as in a policy; `ask` may return fewer columns, and `tell` returns the
            memory alone. None for a stage that evaluates nothing.
        unsettled, settle: Whether rare work is due before the next step, and that work. `settle`
            sees the search as the last `tell` did.
        phase: Searches in the lowest phase step first while the others wait, so that they reach
            the dear part of a cycle together.
        opens: Whether `x0` may still be waiting to be evaluated.
    """

    ask: Callable[..., Any] | None = None
    tell: Callable[..., Any] | None = None
    unsettled: Callable[[Any], Any] | None = None
    settle: Callable[..., Any] | None = None
    phase: Callable[[Any], Any] | None = None
    opens: bool = True


class Staging(NamedTuple):
    """The stages of a policy. They change how fast a search runs, and never what it does.

    Attributes:
        stage_of: The index of the stage that a memory is in.
        cohort_of: Within a stage, searches with the same number from 0 to 255 run together.
    """

    stages: tuple[Stage, ...]
    stage_of: Callable[[Any], Any] = _zero
    cohort_of: Callable[[Any], Any] = _zero
