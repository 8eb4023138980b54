"""The covariance of one fit's parameters, from the Jacobian of its residuals."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array, lax

from jaxswarm.moves.linalg import diagonal, product

# A parameter is not determined if the ridge accounts for this share of its variance.
_UNDETERMINED_FROM = 0.01


def unscaled_covariance(
    jacobian: Array, normals: Array | None, free: Array, ridge: float
) -> tuple[Array, Array]:
    """(J^T J)^-1 on the surface that the equalities leave, and that surface's dimension.

    Args:
        jacobian, normals: The slopes of the residuals and of the equalities, a row a parameter.
        free: Which parameters were fitted. The others have no variance.
        ridge: Singular values of J, with unit columns, below which it cannot be told from 0.
    """
    jacobian = _finite(jacobian, free)
    lengths = _lengths(jacobian)
    unit = jacobian / lengths
    tangent = jnp.diag(free.astype(unit.dtype))
    if normals is not None:
        normals = (_finite(normals, free) / lengths).T
        tangent = _ridge_share((normals / _lengths(normals)).T, ridge**0.5) * free * free[:, None]
        unit = product(tangent, unit)
    # What is not free gets a reading of its own, so that it does not count as undetermined.
    share = _ridge_share(
        jnp.concatenate([unit, jnp.eye(len(free), dtype=unit.dtype) - tangent], 1), ridge
    )
    undetermined = (share * share).sum(0) > _UNDETERMINED_FROM * diagonal(share)
    covariance = product(product(tangent, share), tangent) / ridge / lengths / ridge / lengths.T
    covariance = jnp.where(undetermined[:, None] | undetermined, jnp.inf, covariance)
    return jnp.where(free[:, None] & free, covariance, 0), jnp.round(
        diagonal(tangent).sum()
    ).astype(jnp.int32)


def _finite(slopes: Array, free: Array) -> Array:
    return jnp.where(jnp.isfinite(slopes) & free[:, None], slopes, 0)


def _lengths(rows: Array) -> Array:
    """Each row's length, or 1 if that is 0."""
    largest = abs(rows).max(1, keepdims=True)
    return jnp.where(
        largest > 0, largest * jnp.sqrt(((rows / largest) ** 2).sum(1, keepdims=True)), 1
    )


def _ridge_share(rows: Array, ridge: float) -> Array:
    """ridge^2 (A A^T + ridge^2 I)^-1, which tends to the projector on what A does not see.

    Modified Gram-Schmidt on [A, ridge I] leaves ridge R^-1 in the second block, so the condition
    number is never squared (Bjorck, 1996).
    """
    count = len(rows)
    order = lax.iota(jnp.int32, count)

    def orthogonalise(rows: Array, index: Array) -> tuple[Array, Array]:
        row = lax.dynamic_index_in_dim(rows, index)
        row /= jnp.sqrt((row * row).sum())
        return rows - (rows * row).sum(1, keepdims=True) * row, row[0, -count:]

    inverse = lax.scan(
        orthogonalise, jnp.concatenate([rows, ridge * jnp.eye(count, dtype=rows.dtype)], 1), order
    )[1]
    return product(inverse.T, inverse)
