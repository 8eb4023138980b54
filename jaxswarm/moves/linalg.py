"""Small dense linear algebra in plain array operations, which run in lanes and on any backend."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

_SMALL_PRODUCT = 2048


def product(left: Array, right: Array) -> Array:
    """A matrix product at full precision, which NVIDIA GPUs do not give unasked."""
    if left.size * right.shape[1] <= _SMALL_PRODUCT:
        return (left[:, :, None] * right).sum(1)  # Cheaper than a call to a matrix kernel.
    return jnp.matmul(left, right, precision="highest")
