"""A sweep's finished cells on disk: one SQLite file, a row a cell, a transaction a write."""

import contextlib
import os
import sqlite3
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy

from jaxswarm.experiments.cells import Runs

_APPLICATION = int.from_bytes(b"jxsw")
_VERSION = 1


class Checkpoint:
    """Rows are only ever added. Each is safetensors inside zlib, whose checksum guards it."""

    def __init__(self, path: str | os.PathLike[str], resume: bool) -> None:
        self.path = Path(path)
        if self.path.exists() and not resume:
            raise FileExistsError(f"{path} exists; pass resume=True to add to it")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._connect() as database:
            if self.path.stat().st_size == 0:
                database.executescript(
                    f"BEGIN; PRAGMA application_id={_APPLICATION}; PRAGMA user_version={_VERSION};"
                    "CREATE TABLE IF NOT EXISTS cells (key TEXT PRIMARY KEY, runs BLOB); COMMIT"
                )
            if database.execute("PRAGMA application_id").fetchone() != (_APPLICATION,):
                raise ValueError(f"{path} is not a sweep's checkpoint")
            if database.execute("PRAGMA user_version").fetchone() != (_VERSION,):
                raise ValueError(f"{path} was written by a newer jaxswarm; upgrade to read it")

    def read(self, keys: Mapping[str, str]) -> dict[str, Runs]:
        """Given a key for each label, the runs of those that are saved."""
        with self._connect() as database:
            return {
                label: Runs(**safetensors.numpy.load(zlib.decompress(blob)))
                for label, key in keys.items()
                for (blob,) in database.execute("SELECT runs FROM cells WHERE key = ?", [key])
            }

    def add(self, cells: Mapping[str, Runs]) -> None:
        rows = [(key, _encode(runs)) for key, runs in cells.items()]
        with self._connect() as database, database:
            database.executemany("INSERT OR IGNORE INTO cells VALUES (?, ?)", rows)

    @contextlib.contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        try:
            with contextlib.closing(sqlite3.connect(self.path, timeout=600)) as database:
                yield database
        except sqlite3.OperationalError as error:
            raise OSError(f"cannot use {self.path}: {error}") from error
        except (sqlite3.DatabaseError, zlib.error) as error:
            raise ValueError(f"{self.path} is damaged or not a checkpoint: {error}") from error


def _encode(runs: Runs) -> bytes:
    arrays = {name: np.ascontiguousarray(array) for name, array in runs._asdict().items()}
    return zlib.compress(safetensors.numpy.save(arrays))
