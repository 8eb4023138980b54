"""Variables that say more of themselves than a `(low, high)` pair can."""

from __future__ import annotations

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class Float:
    """A real variable. With `log=True` every decade between its limits gets an equal share.

    It stands wherever a pair does, and its limits may be arrays in the same way.
    """

    low: Any
    high: Any
    log: bool = dataclasses.field(default=False, kw_only=True)
