"""The actor that all particles share: a normal action for a standardised observation."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxswarm.core.learned import LearnedPolicy, Perceptron, initial_weights
from jaxswarm.core.policy import Feedback, Search, static

if TYPE_CHECKING:
    import distrax

MAX_FEATURES = 1_000
_LARGEST_FEATURE = 1e15  # Its square fits in float32.


class SharedActor(LearnedPolicy):
    """A policy in which every particle is an agent.

    Beside the network, `params` holds the running `mean`, `variance` and `count` of the
    observations, so that weights never part from the statistics that they were trained with.

    Attributes:
        n_features: How many rows `features=` returns.
        hidden: The widths of the actor's hidden ReLU layers.
    """

    n_features: int = static(0)
    hidden: tuple[int, ...] = static((64, 64))

    n_outputs: ClassVar[int]

    @property
    def n_observed(self) -> int:
        """The length of a particle's observation."""
        raise NotImplementedError

    def normal(self, observation: Array) -> tuple[Array, Array]:
        """The mean and the deviation of the action, over any leading axes."""
        raise NotImplementedError

    def prepare(self, dimension: int, max_evals: int) -> Self:
        policy = super().prepare(dimension, max_evals)
        kernels = [layer["kernel"].shape[-2] for layer in policy.params["network"].values()]
        if sorted(kernels) != sorted([self.n_observed, *self._network.hidden]):
            raise ValueError(
                f"the policy's weights were not made for n_features={self.n_features} and "
                f"hidden={self.hidden}; set params=None and train it"
            )
        return policy

    def initial_params(self, seed: int) -> Any:
        network, size = self._network, self.n_observed
        return {
            "network": initial_weights(network, size, seed),
            "mean": np.zeros(size, np.float32),
            "variance": np.ones(size, np.float32),
            "count": np.zeros((), np.float32),
        }

    def standardise(self, observation: Array) -> Array:
        mean, variance = lax.stop_gradient((self.params["mean"], self.params["variance"]))
        shape = observation.shape
        scale = jnp.broadcast_to(lax.rsqrt(variance + 1e-8), shape)
        return (observation - jnp.broadcast_to(mean, shape)) * scale

    def observe(self, observations: np.ndarray) -> Self:
        """Merges a batch into the running statistics (Chan, Golub and LeVeque, 1979)."""
        mean, variance, count = (self.params[name] for name in ("mean", "variance", "count"))
        batch = observations.astype(float)
        share, shift = len(batch) / (float(count) + len(batch)), batch.mean(0) - mean
        merged = {
            "mean": mean + share * shift,
            "variance": (1 - share) * (variance + share * shift**2) + share * batch.var(0),
            "count": count + len(batch),
        }
        updated = {name: np.asarray(value, np.float32) for name, value in merged.items()}
        return self.replace(params=self.params | updated)

    def distribution(self, observation: Array) -> distrax.Distribution:
        import distrax

        return distrax.Normal(*self.normal(observation))

    def max_decisions(self, dimension: int, max_evals: int) -> int:
        return -(-max_evals // self.size)

    @property
    def feature_count(self) -> int:
        return self.n_features

    @property
    def _network(self) -> Perceptron:
        if not isinstance(self.n_features, int) or not 0 <= self.n_features <= MAX_FEATURES:
            raise ValueError(
                f"n_features must be an integer from 0 to {MAX_FEATURES}, not {self.n_features!r}"
            )
        widths = self.hidden
        if not isinstance(widths, tuple) or not all(isinstance(w, int) and w > 0 for w in widths):
            raise ValueError(f"hidden must be a tuple of positive integers, not {widths!r}")
        return Perceptron(widths, self.n_outputs, jax.nn.relu)

    def _outputs(self, observation: Array) -> Any:
        weights = {"params": self.params["network"]}
        return self._network.apply(weights, self.standardise(observation))

    def _act(self, observation: Array, search: Search) -> Array:
        mean, deviation = self.normal(observation)
        return mean + deviation * search.stream.normal("action", mean.shape)


def features_of(feedback: Feedback) -> Array:
    """The user's features as float32 (n_features, dimension, particles); 0 where not finite."""
    if feedback.features is None:
        return jnp.zeros((0, *feedback.points.shape), jnp.float32)
    features = jnp.where(jnp.isfinite(feedback.features), feedback.features, 0)
    return jnp.clip(features, -_LARGEST_FEATURE, _LARGEST_FEATURE).astype(jnp.float32)
