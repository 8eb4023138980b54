"""A pytree as a few flat arrays: a call or a gather costs by their number more than their size."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

Blocks = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Packing:
    """Leaves are joined along a first axis. They may all have further last axes, such as lanes."""

    structure: Any
    shapes: tuple[jax.ShapeDtypeStruct, ...]
    names: tuple[str, ...]  # The block of each leaf.

    @classmethod
    def of(cls, tree: Any, family: Callable[[Any], str] = lambda path: "") -> Packing:
        """A block for each type, and within it for each `family` of paths."""
        pairs, structure = jax.tree.flatten_with_path(tree)
        shapes = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for _, leaf in pairs)
        return cls(structure, shapes, tuple(f"{a.dtype.name}{family(path)}" for path, a in pairs))

    @property
    def n_bytes(self) -> int:
        return sum(shape.size * shape.dtype.itemsize for shape in self.shapes)

    @property
    def blocks(self) -> dict[str, tuple[int, Any]]:
        """The length and type of each block."""
        blocks: dict[str, tuple[int, Any]] = {}
        for name, shape in zip(self.names, self.shapes, strict=True):
            blocks[name] = blocks.get(name, (0,))[0] + shape.size, shape.dtype
        return blocks

    def pack(self, tree: Any, xp: Any = jnp) -> Blocks:
        pieces: dict[str, list[Any]] = {}
        for name, shape, leaf in zip(self.names, self.shapes, jax.tree.leaves(tree), strict=True):
            pieces.setdefault(name, []).append(leaf.reshape(shape.size, *leaf.shape[shape.ndim :]))
        return {name: xp.concatenate(each) for name, each in pieces.items()}

    def unpack(self, blocks: Blocks) -> Any:
        offsets, leaves = dict.fromkeys(blocks, 0), []
        for name, shape in zip(self.names, self.shapes, strict=True):
            piece = blocks[name][offsets[name] : offsets[name] + shape.size]
            leaves.append(piece.reshape(shape.shape + piece.shape[1:]))
            offsets[name] += shape.size
        return self.structure.unflatten(leaves)

    def changed(self, old: Any, new: Any) -> set[str]:
        """The blocks with a leaf that is not the very same array in both trees."""
        leaves = zip(self.names, jax.tree.leaves(old), jax.tree.leaves(new), strict=True)
        return {name for name, one, other in leaves if one is not other}
