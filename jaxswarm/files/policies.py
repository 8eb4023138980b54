"""Policies by name and from files."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxswarm.core.policy import Policy
from jaxswarm.files.storage import PathLike, load_tree, save_tree
from jaxswarm.policies import DEFAULT, TRAINED, UNTRAINED, WEIGHTS


def save_policy(policy: Policy, path: PathLike) -> None:
    """Writes a policy's settings and weights to a safetensors file, replacing it atomically."""
    if not isinstance(policy, Policy):
        raise TypeError(f"policy must be a Policy, not {type(policy).__name__}")
    save_tree(path, "policy", policy)


def load_policy(name: PathLike) -> Any:
    """A shipped policy by its name, or a saved one by its path.

    Examples:
        >>> load_policy("pso").topology
        'ring'
    """
    if name in UNTRAINED:
        return UNTRAINED[name]()
    if name in TRAINED:
        return jax.tree.map(lambda leaf: leaf, _shipped(str(name)))  # New dicts, shared arrays.
    if not Path(name).expanduser().is_file():
        names = ", ".join(map(repr, sorted([*TRAINED, *UNTRAINED])))
        raise ValueError(f"policy {os.fspath(name)!r} is neither a file nor one of {names}")
    return load_tree(name, "policy")


@functools.cache
def _shipped(name: str) -> Policy:
    policy = load_tree(WEIGHTS / f"{name}.safetensors", "policy")
    for leaf in jax.tree.leaves(policy):
        if isinstance(leaf, np.ndarray):
            leaf.flags.writeable = False
    return policy


def resolve_policy(policy: Any) -> Policy:
    """The policy that a `policy=` argument stands for."""
    if isinstance(policy, Policy):
        return policy
    if policy is None or isinstance(policy, str | os.PathLike):
        return load_policy(DEFAULT if policy is None else policy)
    raise TypeError(f"policy must be a Policy such as PSO(), a name or a path; got {policy!r}")


def is_shipped_name(name: Any, policy: Policy) -> bool:
    """Whether `name` is that of a shipped policy of this one's class."""
    return isinstance(name, str) and (TRAINED | UNTRAINED).get(name) is type(policy)
