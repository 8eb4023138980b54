"""Cheap counter-based random numbers.

Threefry costs several times more than the PSO update that it feeds. A keyed hash of each
element's index is a few uint32 operations, which XLA fuses into the update.
"""

from __future__ import annotations

import math
import zlib

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

_GOLDEN = 0x9E3779B9
# Low-bias multipliers found by Wellons's hash prospector.
_FIRST, _SECOND = np.uint32(0x21F0AAAD), np.uint32(0x735A2D97)


def _xorshift(word: Array, by: int) -> Array:
    return lax.bitwise_xor(word, lax.shift_right_logical(word, np.uint32(by)))


def _mix(word: Array, key: ArrayLike) -> Array:
    word = lax.mul(_xorshift(word, 16), _FIRST)
    word = lax.mul(lax.bitwise_xor(_xorshift(word, 15), key), _SECOND)
    return _xorshift(word, 15)


@jax.jit
def _permute(high: Array, low: Array) -> tuple[Array, Array]:
    """A Feistel network: a bijection, so distinct 64-bit inputs never collide."""
    for round_ in range(1, 4):
        high, low = low, high ^ _mix(low, np.uint32(round_ * _GOLDEN % 2**32))
    return high, low


def _fraction(word: Array, bits: int, dtype: DTypeLike) -> Array:
    # Signed integers convert to floats in one vector instruction; unsigned ones do not.
    return (word.astype(jnp.int32).astype(dtype) + 0.5) * 2.0**-bits


class Stream(struct.PyTreeNode):
    """A 64-bit key. Each draw has a name: the same name gives the same numbers.

    Examples:
        >>> stream = Stream.from_words(0, 7)
        >>> stream.uniform("jitter", (2, 3)).shape
        (2, 3)
    """

    high: Array
    low: Array

    @classmethod
    def from_words(cls, high: ArrayLike, low: ArrayLike) -> Stream:
        """The stream of the seed whose two 32-bit halves are given."""
        return cls(*_permute(jnp.asarray(high, jnp.uint32), jnp.asarray(low, jnp.uint32)))

    def fold(self, first: ArrayLike, second: ArrayLike = 0) -> Stream:
        """An independent stream for each pair of 32-bit integers."""
        return self.from_words(
            self.high ^ jnp.asarray(first, jnp.uint32), self.low ^ jnp.asarray(second, jnp.uint32)
        )

    def bits(self, name: str, shape: tuple[int, ...]) -> Array:
        """Uniform 32-bit words."""
        salt = zlib.crc32(name.encode())
        index = lax.iota(np.uint32, math.prod(shape)).reshape(shape)
        word = lax.add(lax.mul(index, np.uint32(_GOLDEN)), lax.add(self.high, np.uint32(salt)))
        return _mix(word, lax.add(self.low, np.uint32(salt * _GOLDEN % 2**32)))

    def uniform(self, name: str, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> Array:
        """Uniform numbers strictly between 0 and 1, with 23 bits each."""
        return _fraction(self.bits(name, shape) >> 9, 23, dtype)

    def uniform_pair(
        self, name: str, shape: tuple[int, ...], dtype: DTypeLike = np.float32
    ) -> tuple[Array, Array]:
        """Two arrays of 16-bit uniform numbers for the price of one."""
        word = self.bits(name, shape)
        return _fraction(word >> 16, 16, dtype), _fraction(word & 0xFFFF, 16, dtype)

    def integers(self, name: str, shape: tuple[int, ...], count: ArrayLike) -> Array:
        """Uniform integers from 0 to `count - 1`."""
        return lax.rem((self.bits(name, shape) >> 1).astype(jnp.int32), jnp.int32(count))

    def normal(self, name: str, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> Array:
        """Standard normal numbers, by the Box-Muller transform."""
        word = self.bits(name, shape)
        radius = jnp.sqrt(-2 * jnp.log(_fraction(word >> 12, 20, np.float32)))
        angle = (_fraction(word & 0xFFF, 12, np.float32) - 0.5) * math.pi
        # The series is good to 2e-4 on this range, and vectorises where `sin` does not.
        square = angle * angle
        sine = angle * (1 - square * (1 / 6 - square * (1 / 120 - square / 5040)))
        return (radius * sine).astype(dtype)

    def categorical(self, name: str, logits: Array) -> Array:
        """An index along the first axis, drawn with probability softmax(logits)."""
        gumbel = -jnp.log(-jnp.log(self.uniform(name, logits.shape, logits.dtype)))
        return lax.argmax(logits + gumbel, 0, jnp.int32)
