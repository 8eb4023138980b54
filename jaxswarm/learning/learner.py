"""What training keeps between iterations, and one iteration's update of it."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxswarm.core.learned import LearnedPolicy, initial_weights
from jaxswarm.learning import advantages
from jaxswarm.learning.experience import Episode
from jaxswarm.learning.ppo import PPO, Samples, adapted_penalty, critic_value, optimiser, run_epoch
from jaxswarm.running.programs import run_compiled

_CRITIC_CHUNK = 4096


class Learner(NamedTuple):
    policy: LearnedPolicy
    critic: Any
    moments: Any
    kl_penalty: float
    value_scale: float  # The critic predicts returns in this unit; 0 until there are some.


def new_learner(policy: LearnedPolicy, n_observed: int, ppo: PPO, seed: int) -> Learner:
    critic = initial_weights(ppo.critic_network, n_observed + advantages.N_HINTS, seed)
    with jax.enable_x64(False):
        moments = optimiser(ppo).init({"actor": policy.params, "critic": critic})
    return Learner(policy, critic, moments, ppo.kl_penalty, 0.0)


def learn(
    learner: Learner, episodes: list[Episode], ppo: PPO, rate: float, rng: np.random.Generator
) -> tuple[Learner, dict[str, float]]:
    """One PPO update, and figures for the log. Networks learn in float32."""
    with jax.enable_x64(False):
        samples, figures = _samples(learner, episodes, ppo)
        count = len(samples.weight)
        if count == 0:
            raise ValueError("the searches ended before any decision; raise max_evals")
        if count > ppo.max_samples:
            kept = rng.choice(count, ppo.max_samples, replace=False)
            samples, count = jax.tree.map(lambda leaf: leaf[kept], samples), ppo.max_samples
        size = float(np.sqrt(np.mean(samples.target**2))) + 1e-6
        scale = 0.9 * learner.value_scale + 0.1 * size if learner.value_scale else size
        advantage = (samples.advantage - samples.advantage.mean()) / (
            samples.advantage.std() + 1e-8
        )
        samples = samples._replace(advantage=advantage, target=samples.target / scale)
        weights, moments, terms = _epochs(learner, samples, ppo, rate, rng)
    policy = learner.policy.replace(params=weights["actor"]).observe(samples.observation)
    penalty = adapted_penalty(learner.kl_penalty, terms["kl"], ppo.kl_target)
    learner = Learner(policy, weights["critic"], moments, penalty, scale)
    return learner, figures | terms | {"kl_penalty": penalty, "decisions": count}


def _epochs(
    learner: Learner, samples: Samples, ppo: PPO, rate: float, rng: np.random.Generator
) -> tuple[Any, Any, dict[str, float]]:
    count = len(samples.weight)
    used = -(-count // ppo.minibatch)
    rows = 1 << (used - 1).bit_length()  # Padding to few sizes spares recompiling.
    with np.errstate(over="ignore"):  # What overflows float32 is reported as a divergence.
        padded = jax.device_put(
            jax.tree.map(lambda leaf: _pad(leaf, rows * ppo.minibatch), samples)
        )
    weights, moments = {"actor": learner.policy.params, "critic": learner.critic}, learner.moments
    for _ in range(ppo.epochs):
        order = _pad(rng.permutation(used * ppo.minibatch).astype(np.int32), rows * ppo.minibatch)
        weights, moments, terms = run_compiled(
            run_epoch,
            weights,
            moments,
            learner.policy,
            padded,
            order.reshape(rows, -1),
            np.int32(used),
            np.float32(rate),
            np.float32(learner.kl_penalty),
            ppo=ppo,
        )
    figures = {name: float(term) for name, term in terms.items()}
    if not np.isfinite(list(figures.values())).all():
        raise FloatingPointError(f"training diverged ({figures}); lower PPO's learning_rate")
    return jax.device_get(weights), jax.device_get(moments), figures


def _pad(array: np.ndarray, length: int) -> np.ndarray:
    return np.pad(array, [(0, length - len(array))] + [(0, 0)] * (array.ndim - 1))


def _samples(
    learner: Learner, episodes: list[Episode], ppo: PPO
) -> tuple[Samples, dict[str, float]]:
    parts, errors, rewards = [], [], []
    for task, rollouts in episodes:
        thrift = ppo.thrift if task.thrift is None else task.thrift
        reward, hints, error = advantages.rewards_of(
            rollouts, task.optimum, task.tolerance, ppo.haste, ppo.late_reward, thrift
        )
        valid = np.broadcast_to(rollouts.valid[..., None], reward.shape)
        observation, hints = rollouts.observation[valid].astype(np.float32), hints[valid]
        value = np.zeros(reward.shape)
        value[valid] = learner.value_scale * _values(learner, observation, hints, ppo)
        advantage = advantages.generalised_advantage(
            reward, value, valid, ppo.discount, ppo.gae_lambda
        )
        target = advantage + value
        if ppo.compare_rollouts:
            advantage = advantage - advantages.mean_of_others(advantage, valid)
        advantage *= task.weight
        numbers = (array[valid].astype(np.float32) for array in (advantage, target, valid))
        parts.append(Samples(observation, hints, rollouts.action[valid], *numbers))
        errors.append(error)
        rewards.append(reward[valid])
    figures = {
        "best": np.median([rollouts.final for _, rollouts in episodes]),
        "log_error": np.mean(errors),
        "reward": np.concatenate(rewards).sum() / max(sum(map(len, rewards)), 1),
        "found_at": np.mean([rollouts.found_at for _, rollouts in episodes]),
    }
    samples = jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)
    return samples, {name: float(figure) for name, figure in figures.items()}


def _critic(weights: Any, policy: LearnedPolicy, observation: Any, hints: Any, *, ppo: PPO) -> Any:
    return critic_value(ppo, weights, policy, observation, hints)


def _values(learner: Learner, observation: np.ndarray, hints: np.ndarray, ppo: PPO) -> np.ndarray:
    values = [np.zeros(0)]
    chunk = _CRITIC_CHUNK if len(hints) > _CRITIC_CHUNK // 8 else _CRITIC_CHUNK // 8
    for start in range(0, len(hints), chunk):
        inputs = (_pad(array[start : start + chunk], chunk) for array in (observation, hints))
        values.append(run_compiled(_critic, learner.critic, learner.policy, *inputs, ppo=ppo))
    return np.concatenate(values)[: len(hints)]
