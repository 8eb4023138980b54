"""Progress bars."""

from __future__ import annotations

from typing import Any


class _Silent:
    n = 0

    def __enter__(self) -> _Silent:
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def update(self, amount: int) -> None:
        pass

    def set_postfix(self, *values: Any, **options: Any) -> None:
        pass


def progress_bar(shown: bool, total: int, unit: str, initial: int = 0) -> Any:
    """A tqdm bar. Even a disabled one would start a thread and a multiprocessing lock."""
    if not shown:
        return _Silent()
    from tqdm import tqdm

    return tqdm(total=total, unit=f" {unit}", initial=initial)
