"""Pytrees as arrays by name, which is how files hold them."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from jaxswarm.files.storage import PathLike


def named_leaves(tree: Any) -> dict[str, np.ndarray]:
    """Leaves by their paths. Renaming a field needs a migration, and adding one does not."""
    pairs = jax.tree.leaves_with_path(tree)
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): np.asarray(a) for path, a in pairs
    }


def restore_leaves(
    fresh: Any, saved: dict[str, np.ndarray], path: PathLike, *, fills: bool = False
) -> Any:
    """The tree `fresh` with the saved leaves. If it `fills`, a newer field keeps its own value."""
    leaves = named_leaves(fresh)
    odd = saved.keys() - leaves.keys() if fills else saved.keys() ^ leaves.keys()
    odd |= {
        name for name in saved.keys() & leaves.keys() if saved[name].shape != leaves[name].shape
    }
    if odd:
        raise ValueError(f"{path} does not fit its policy as that is defined now: {sorted(odd)}")
    return jax.tree.unflatten(jax.tree.structure(fresh), (leaves | saved).values())
