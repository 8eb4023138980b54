"""Small dense linear algebra in plain array operations, which run in lanes and on any backend."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_SMALL_PRODUCT = 2048


def product(left: Array, right: Array) -> Array:
    """A matrix product at full precision, which NVIDIA GPUs do not give unasked."""
    if left.size * right.shape[1] <= _SMALL_PRODUCT:
        return (left[:, :, None] * right).sum(1)  # Cheaper than a call to a matrix kernel.
    return jnp.matmul(left, right, precision="highest")


def sweep(matrix: Array, right: Array) -> tuple[Array, Array]:
    """Solves a positive definite system for the columns of `right`, by Gauss-Jordan elimination.

    Returns the pivots too: the share of each row's diagonal that the rows before it leave.
    """
    rows = lax.iota(jnp.int32, len(matrix))

    def eliminate(table: Array, index: Array) -> tuple[Array, Array]:
        row = lax.dynamic_index_in_dim(table, index, 0)
        column = lax.dynamic_index_in_dim(table, index, 1)
        pivot = lax.dynamic_index_in_dim(row, index, 1)
        row /= pivot
        return jnp.where(rows[:, None] == index, row, table - column * row), pivot[0, 0]

    table, pivots = lax.scan(eliminate, jnp.concatenate([matrix, right], 1), rows)
    return table[:, len(matrix) :], pivots / diagonal(matrix)


def inverse(matrix: Array) -> Array:
    """Of a positive definite matrix, by Goodnight's (1979) sweep of each row in turn."""
    rows, scale = lax.iota(jnp.int32, len(matrix)), lax.rsqrt(diagonal(matrix))

    def eliminate(table: Array, index: Array) -> tuple[Array, None]:
        line, own = lax.dynamic_index_in_dim(table, index, keepdims=False), rows == index
        pivot = lax.dynamic_index_in_dim(line, index)
        line, ratios = lax.optimization_barrier((line, jnp.where(own, -1, line) / pivot))
        return jnp.where(
            own[:, None], ratios, jnp.where(own, 0, table) - line[:, None] * ratios
        ), None

    return -scale[:, None] * lax.scan(eliminate, scale[:, None] * matrix * scale, rows)[0] * scale


def diagonal(matrix: Array) -> Array:
    return jnp.where(np.eye(len(matrix), dtype=bool), matrix, 0).sum(0)


def with_diagonal(matrix: Array, added: Array) -> Array:
    return matrix + jnp.where(np.eye(len(matrix), dtype=bool), added, 0)
