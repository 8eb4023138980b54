"""Proximal policy optimisation (Schulman et al., 2017): the settings, the loss and the update."""

from __future__ import annotations

import dataclasses
import math
from numbers import Real
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxswarm.core.learned import LearnedPolicy, Perceptron


@dataclasses.dataclass(frozen=True, kw_only=True)
class PPO:
    """The settings of training. `PPO.for_policy(policy)` gives those that suit a policy.

    Attributes:
        learning_rate: Adam's step, which falls linearly to `final_rate` times itself.
        clip: How far the probability ratio may leave 1 and still earn.
        kl_penalty: The first weight of the KL term. It adapts to hold `kl_target`; 0 is off.
        value_weight, entropy_weight: The weights of the other terms of the loss.
        fading_entropy: Whether the entropy's weight falls with the learning rate.
        discount, gae_lambda: Of generalised advantage estimation.
        compare_rollouts: Whether advantages are taken across rollouts of the same problem.
        haste: For policies rewarded by the search's progress: how much more a gain is worth at
            the start of the budget than at its end.
        late_reward: For those too: pays the same sum for the error left, not for each gain, so
            that a poor critic does not favour moves whose gains come soonest.
        thrift: For those too: the decades of error that ten times the evaluations cost, where a
            search can stop early.
        epochs, minibatch: Passes over an iteration's decisions, and decisions a gradient step.
        max_samples: The most decisions that an iteration learns from, drawn at random.
        max_gradient: The norm at which the actor's gradient, and the critic's, is clipped.
        critic: The widths of the critic's hidden ReLU layers.
    """

    learning_rate: float = 2e-3
    final_rate: float = 0.1
    clip: float = 0.2
    kl_penalty: float = 0.2
    kl_target: float = 0.01
    value_weight: float = 1.0
    entropy_weight: float = 0.003
    fading_entropy: bool = False
    discount: float = 1.0
    gae_lambda: float = 0.95
    compare_rollouts: bool = True
    haste: float = 0.5
    late_reward: bool = False
    thrift: float = 0.0
    epochs: int = 3
    minibatch: int = 1024
    max_samples: int = 2**17
    max_gradient: float = 0.5
    critic: tuple[int, ...] = (64, 64)

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name in ("epochs", "minibatch", "max_samples"):
                if not isinstance(value, int) or value < 1:
                    raise ValueError(f"PPO: {name} must be a positive integer, not {value!r}")
            elif name == "critic":
                widths = value if isinstance(value, tuple) else [None]
                if not all(isinstance(width, int) and width > 0 for width in widths):
                    raise ValueError(f"PPO: critic must be a tuple of widths, not {value!r}")
            else:
                most = 1 if name in ("discount", "gae_lambda", "final_rate") else math.inf
                if not isinstance(value, Real) or not 0 <= float(value) <= most:
                    raise ValueError(f"PPO: {name} must be from 0 to {most}, not {value!r}")

    @classmethod
    def for_policy(cls, policy: LearnedPolicy, **changes: Any) -> PPO:
        return cls(**policy.ppo_defaults | changes)

    @property
    def critic_network(self) -> Perceptron:
        return Perceptron(self.critic, 1, jax.nn.relu)


class Samples(NamedTuple):
    """Decisions along the first axis. Those with `weight` 0 are padding."""

    observation: Any
    hints: Any  # What the critic may know and the actor may not.
    action: Any
    advantage: Any
    target: Any
    weight: Any


def critic_value(
    ppo: PPO, weights: Any, policy: LearnedPolicy, observation: Any, hints: Any
) -> Any:
    inputs = jnp.concatenate([policy.standardise(observation), hints], -1)
    return ppo.critic_network.apply({"params": weights}, inputs)[..., 0]  # type: ignore[call-overload]


def ppo_loss(
    ppo: PPO, new: Any, old: Any, value: Array, samples: Samples, kl_penalty: Any
) -> tuple[Array, dict[str, Array]]:
    """-min(r A, clip(r) A) + b KL(old, new) + c (V - target)^2 - e H(new), with r = new / old.

    `new` and `old` are distrax distributions, discrete or continuous.
    """
    ratio = jnp.exp(new.log_prob(samples.action) - old.log_prob(samples.action))
    clipped = jnp.clip(ratio, 1 - ppo.clip, 1 + ppo.clip)
    terms = {
        "policy_loss": -jnp.minimum(ratio * samples.advantage, clipped * samples.advantage),
        "kl": old.kl_divergence(new),
        "value_loss": (value - samples.target) ** 2,
        "entropy": new.entropy(),
    }
    share = samples.weight / jnp.maximum(samples.weight.sum(), 1)
    means = {name: (term * share).sum() for name, term in terms.items()}
    total = (
        means["policy_loss"]
        + kl_penalty * means["kl"]
        + ppo.value_weight * means["value_loss"]
        - ppo.entropy_weight * means["entropy"]
    )
    return total, means


def adapted_penalty(penalty: float, kl: float, target: float) -> float:
    """Doubles or halves the KL term's weight when an update moved too far or too little."""
    if penalty and kl > 1.5 * target:
        return min(2 * penalty, 1e3)
    if penalty and kl < target / 1.5:
        return max(penalty / 2, 1e-3)
    return penalty


def optimiser(ppo: PPO) -> optax.GradientTransformation:
    """Adam without its rate. The critic's larger gradients must not clip the actor's."""
    each = optax.chain(optax.clip_by_global_norm(ppo.max_gradient), optax.scale_by_adam())
    return optax.partition({"actor": each, "critic": each}, {"actor": "actor", "critic": "critic"})


def run_epoch(
    weights: Any,
    moments: Any,
    old_policy: LearnedPolicy,
    samples: Samples,
    order: Array,
    count: Array,
    rate: Array,
    kl_penalty: Array,
    *,
    ppo: PPO,
) -> tuple[Any, Any, dict[str, Array]]:
    """Steps through the minibatches in the first `count` rows of `order`."""

    def loss(weights: Any, batch: Samples) -> tuple[Array, dict[str, Array]]:
        new = old_policy.replace(params=weights["actor"]).distribution(batch.observation)
        old = old_policy.distribution(batch.observation)
        value = critic_value(ppo, weights["critic"], old_policy, batch.observation, batch.hints)
        total, terms = ppo_loss(ppo, new, old, value, batch, kl_penalty)
        if ppo.fading_entropy:
            total += (1 - rate / ppo.learning_rate) * ppo.entropy_weight * terms["entropy"]
        return total, terms

    def step(i: Array, carry: Any) -> Any:
        weights, moments, sums = carry
        batch = jax.tree.map(lambda leaf: leaf[order[i]], samples)
        gradient, terms = jax.grad(loss, has_aux=True)(weights, batch)
        direction, moments = optimiser(ppo).update(gradient, moments)
        weights = jax.tree.map(lambda w, d: w - rate * d, weights, direction)
        return weights, moments, jax.tree.map(lambda s, t: s + t / count, sums, terms)

    sums = dict.fromkeys(("policy_loss", "kl", "value_loss", "entropy"), jnp.float32(0))
    return lax.fori_loop(0, count, step, (weights, moments, sums))
