"""Linear learning automata (Narendra and Thathachar, 1989).

An automaton is a column of probabilities, one for each action. An array of shape (actions, ...)
holds one automaton for each of its trailing indices.
"""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxswarm.core.stream import Stream


def uniform(actions: int, shape: tuple[int, ...] = (), dtype: DTypeLike = np.float32) -> Array:
    """Automata that have learnt nothing yet."""
    return jnp.full((actions, *shape), 1 / actions, dtype)


def choose(probabilities: Array, stream: Stream, name: str) -> Array:
    """An action of each automaton, by the stream's draw of this name."""
    return stream.categorical(name, jnp.log(probabilities))


def reinforce(
    probabilities: Array,
    action: ArrayLike,
    rewarded: ArrayLike,
    reward_rate: ArrayLike,
    penalty_rate: ArrayLike,
) -> Array:
    """The probabilities of r actions after each automaton's `action` was rewarded or penalised.

    A reward moves them a share a = `reward_rate` of the way to certainty of the action. A penalty
    moves them a share b = `penalty_rate` of the way to 1 / (r - 1) for each of the others.
    a = b is reward-penalty, b = 0 reward-inaction, and b much less than a reward-epsilon-penalty.

    Examples:
        >>> reinforce(uniform(2), 0, True, 0.5, 0.5).tolist()
        [0.75, 0.25]
    """
    actions, dtype = len(probabilities), probabilities.dtype
    if actions == 1:
        return probabilities
    index = lax.broadcasted_iota(jnp.int32, probabilities.shape, 0)
    chosen = (index == jnp.broadcast_to(action, index.shape)).astype(dtype)
    rewarded = jnp.broadcast_to(rewarded, index.shape)
    goal = jnp.where(rewarded, chosen, (1 - chosen) / (actions - 1))
    rate = jnp.where(rewarded, reward_rate, penalty_rate).astype(dtype)
    return probabilities + rate * (goal - probabilities)
