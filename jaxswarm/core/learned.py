"""The protocol of policies that PPO can train."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxswarm.core.policy import Policy

if TYPE_CHECKING:
    import distrax

_SMALL_LAYER = 2048


def _product(inputs: Array, kernel: Array, *dimensions: Any, **options: Any) -> Array:
    # A matrix product stops XLA from compiling a small CPU loop into one kernel, so a small
    # layer multiplies a single observation out instead.
    if inputs.ndim == 1 and kernel.size <= _SMALL_LAYER:
        return (inputs[:, None] * kernel).sum(0)
    return jnp.matmul(inputs, kernel, precision="highest")


class Perceptron(nn.Module):
    """Dense layers whose output starts near zero, so an untrained actor has no preference."""

    hidden: tuple[int, ...]
    outputs: int
    activation: Callable[[Array], Array] = jnp.tanh

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        for width in self.hidden:
            inputs = self.activation(nn.Dense(width, dot_general=_product)(inputs))
        small = nn.initializers.normal(0.01)
        return nn.Dense(self.outputs, kernel_init=small, dot_general=_product)(inputs)


@functools.partial(jax.jit, static_argnums=0)
def _initialise(network: nn.Module, key: Array, inputs: Array) -> Any:
    return network.init(key, inputs)


@functools.lru_cache(maxsize=16)
def initial_weights(network: nn.Module, n_inputs: int, seed: int) -> Any:
    """A network's untrained parameters, as NumPy arrays."""
    with jax.core.eval_context(), jax.enable_x64(False):
        variables = _initialise(network, jax.random.key(seed), np.zeros(n_inputs, np.float32))
    return jax.tree.map(np.asarray, variables["params"])


class LearnedPolicy(Policy):
    """A policy whose `tell` emits decisions drawn from `distribution`.

    Training changes `params` by gradient, and other leaves only through `observe`.
    """

    params: Any = None

    # Fields of `jaxswarm.PPO` that suit this policy better than its defaults.
    ppo_defaults: ClassVar[dict[str, Any]] = {}

    def initial_params(self, seed: int) -> Any:
        """Untrained weights."""
        raise NotImplementedError

    def distribution(self, observation: Array) -> distrax.Distribution:
        """The distribution of the action, over any leading axes."""
        raise NotImplementedError

    def max_decisions(self, dimension: int, max_evals: int) -> int:
        """A bound on the records that one search emits."""
        raise NotImplementedError

    def exploring(self, on: bool) -> Self:
        """This policy as training runs it, or as training returns it."""
        return self

    def widened(self) -> Self:
        """This policy as training begins, with a weight for all that it could learn from."""
        return self

    def standardise(self, observation: Array) -> Array:
        """The observation as networks should see it."""
        return observation

    def observe(self, observations: np.ndarray) -> Self:
        """Called after each update with its observations, to keep running statistics."""
        return self

    def prepare(self, dimension: int, max_evals: int) -> Self:
        policy = super().prepare(dimension, max_evals)
        return policy.replace(params=self.initial_params(0)) if self.params is None else policy
