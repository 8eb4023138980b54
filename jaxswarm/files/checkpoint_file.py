"""The file behind `checkpoint=`: read once, and then saved again and again by its one writer."""

from __future__ import annotations

import contextlib
import os
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxswarm.files.storage import PathLike, load_tree, remove_partial_writes, save_tree

SECONDS_BETWEEN_SAVES = 2.0


class CheckpointFile:
    """Does nothing if `path` is None. `saved` holds the contents to resume from, or None."""

    def __init__(self, path: PathLike | None, resume: bool, kind: str) -> None:
        if path is not None and not isinstance(path, str | os.PathLike):
            raise TypeError(f"checkpoint must be the path of a file, not {path!r}")
        # Absolute, because a simulator may change the working directory.
        self.path = None if path is None else Path(path).expanduser().resolve()
        self.kind, self.found, self.due = kind, self._stamp(), 0.0
        self.contents: Callable[[], Any] | None = None
        self.saved: Any = None
        if self.path is None or self.found is None:
            return
        if self.path.is_dir():
            raise ValueError(f"checkpoint {path} is a folder; give the path of a file")
        if not resume:
            raise ValueError(
                f"checkpoint {path} exists: pass resume=True to continue it, or delete it to start "
                "over"
            )
        self.saved = load_tree(self.path, kind)

    def refuse(self, difference: str) -> ValueError:
        return ValueError(
            f"checkpoint {self.path} was made with different {difference}; pass the same again, or "
            "give another checkpoint path"
        )

    def refuse_differences(self, saved: dict[str, Any], current: dict[str, Any]) -> None:
        """What an earlier release did not record is not compared."""
        shared = [name for name in current if name in saved]
        if different := [name for name in shared if not _same(saved[name], current[name])]:
            raise self.refuse(", ".join(different))

    @contextlib.contextmanager
    def saving(self, contents: Callable[[], Any]) -> Iterator[None]:
        """Saves now, whenever `save_if_due` finds it time, and once more however the work ends."""
        if self.path is None:
            yield
            return
        with self._claimed(self.path):
            save_tree(self.path, self.kind, contents())  # A bad path fails before any work.
            self.contents, self.due = contents, time.monotonic() + SECONDS_BETWEEN_SAVES
            remove_partial_writes(self.path)
            try:
                yield
            finally:
                try:
                    self.save()
                except KeyboardInterrupt:  # One impatient Ctrl-C must not cost the last save.
                    self.save()
                    raise

    def save_if_due(self) -> None:
        if self.contents is not None and time.monotonic() >= self.due:
            self.save()

    def save(self) -> None:
        if self.path is None or self.contents is None:
            return
        began = time.monotonic()
        try:
            save_tree(self.path, self.kind, self.contents())
        except OSError as error:  # A full disk must not cost the result too.
            message = f"checkpoint {self.path} keeps its last save, as this one failed: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        # A large state is saved more rarely, to keep saving under a tenth of the time.
        self.due = began + max(SECONDS_BETWEEN_SAVES, 10 * (time.monotonic() - began))

    def _stamp(self) -> tuple[int, int] | None:
        if self.path is None or not self.path.exists():
            return None
        status = self.path.stat()
        return status.st_ino, status.st_mtime_ns

    @contextlib.contextmanager
    def _claimed(self, path: Path) -> Iterator[None]:
        import filelock

        in_use = ValueError(f"checkpoint {path} is in use by another call; give each its own path")
        path.parent.mkdir(parents=True, exist_ok=True)
        lock_path = path.with_name(f".{path.name}.lock")
        try:
            lock = filelock.FileLock(lock_path).acquire(blocking=False)
        except filelock.Timeout:
            raise in_use from None
        with lock:
            try:
                if self._stamp() != self.found:
                    raise in_use
                yield
            finally:
                with contextlib.suppress(OSError):  # Windows deletes it on release instead.
                    lock_path.unlink()


def _same(saved: Any, current: Any) -> bool:
    saved_structure: Any
    saved_leaves, saved_structure = jax.tree.flatten(saved)
    leaves, structure = jax.tree.flatten(current)
    # Structures of two classes with the same fields compare equal; only their hashes differ.
    alike = saved_structure == structure and hash(saved_structure) == hash(structure)
    return alike and all(map(np.array_equal, saved_leaves, leaves))
