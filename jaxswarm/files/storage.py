"""The file format: safetensors with a JSON description, a version and a checksum."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from jaxswarm.core.policy import Storable
from jaxswarm.files import migrations

FORMAT_VERSION = 3
PathLike = str | os.PathLike[str]


def write_atomically(path: PathLike, data: bytes) -> None:
    """After a crash at any moment, `path` holds either its old contents or the new."""
    path = Path(path).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            if path.exists():
                shutil.copymode(path, partial)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_partial_writes(path: PathLike) -> None:
    """Deletes what killed writers of `path` left behind. Only its one writer may call this."""
    path = Path(path).resolve()
    pattern = re.compile(re.escape(f".{path.name}.") + r"[0-9a-f]{32}\.partial")
    for neighbour in path.parent.iterdir():
        if pattern.fullmatch(neighbour.name):
            neighbour.unlink(missing_ok=True)


def save_tree(path: PathLike, kind: str, tree: Any) -> None:
    """Saves nested dicts, lists, tuples, policies, arrays and plain values."""
    arrays: dict[str, np.ndarray] = {}
    header = {
        "format": str(FORMAT_VERSION),
        "kind": kind,
        "tree": json.dumps(_encode(tree, arrays)),
    }
    header["checksum"] = _checksum(header, arrays)
    data = safetensors.numpy.save(arrays, {"jaxswarm": json.dumps(header)})
    write_atomically(Path(path).expanduser(), data)


def load_tree(path: PathLike, kind: str) -> Any:
    """Reads what `save_tree` wrote. Raises ValueError for a damaged, newer or other file."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"there is no {kind} file at {path}")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = json.loads((file.metadata() or {})["jaxswarm"])
            version = int(header["format"])
            if version <= FORMAT_VERSION:
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
                intact = header["checksum"] == _checksum(header, arrays)
    except (safetensors.SafetensorError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or is not a jaxswarm file ({error})") from None
    if version > FORMAT_VERSION:
        raise ValueError(f"{path} has format {version}, from a newer jaxswarm; upgrade to open it")
    if not intact:
        raise ValueError(f"{path} is damaged: its checksum does not match its contents")
    if header["kind"] != kind:
        raise ValueError(f"{path} holds {_one(header['kind'])}, not {_one(kind)}")
    try:
        contents = _decode(json.loads(header["tree"]), arrays, version)
    except LookupError as error:
        raise ValueError(f"{path} holds a {error}; import or define that class first") from None
    except TypeError as error:
        raise ValueError(f"{path} does not fit the class as it is defined now: {error}") from None
    return migrations.upgrade_contents(kind, contents, version)


def _checksum(header: Mapping[str, str], arrays: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(
        json.dumps([header[key] for key in ("format", "kind", "tree")]).encode()
    )
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {list(array.shape)}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def _encode(node: Any, arrays: dict[str, np.ndarray]) -> Any:
    if hasattr(node, "__array__") and not isinstance(node, str):
        name = str(len(arrays))
        # safetensors writes the raw buffer, which scrambles an array that is not contiguous.
        arrays[name] = np.array(node, order="C")
        return {"scalar" if isinstance(node, np.generic) else "array": name}
    if node is None or isinstance(node, bool | int | float | str):
        return node
    if isinstance(node, Storable):
        fields = {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
        return {"class": node.stored_name(), "fields": _encode(fields, arrays)}
    if isinstance(node, Mapping):
        return {"dict": [[_encode(k, arrays), _encode(v, arrays)] for k, v in node.items()]}
    if type(node) in (list, tuple):
        return {type(node).__name__: [_encode(item, arrays) for item in node]}
    raise TypeError(
        f"cannot save a {type(node).__name__}: use arrays, numbers, text, dicts, lists and tuples"
    )


def _decode(node: Any, arrays: Mapping[str, np.ndarray], version: int) -> Any:
    decode = functools.partial(_decode, arrays=arrays, version=version)
    match node:
        case {"array": name}:
            return arrays[name]
        case {"scalar": name}:
            return arrays[name][()]
        case {"class": name, "fields": fields}:
            cls, fields = Storable.classes[name], decode(fields)
            return cls(**migrations.upgrade_fields(cls, fields, version))
        case {"dict": items}:
            return {decode(key): decode(value) for key, value in items}
        case {"list": items}:
            return list(map(decode, items))
        case {"tuple": items}:
            return tuple(map(decode, items))
    return node


def _one(kind: str) -> str:
    return f"{'an' if kind[0] in 'aeiou' else 'a'} {kind}"
