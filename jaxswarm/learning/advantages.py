"""Rewards and advantages for rollouts of one problem. Axes are (rollouts, decisions, agents)."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from jaxswarm.learning.rollouts import Rollouts

N_HINTS = 4


class Rewards(NamedTuple):
    reward: np.ndarray
    hints: np.ndarray
    final_error: np.ndarray  # In decades, for each rollout.


def log_errors(rollouts: Rollouts, optimum: float | None, tolerance: float | None) -> np.ndarray:
    """log10 of the error before each decision, and at the end as a last column.

    Without a known optimum the error is measured from the best that any rollout found, so it
    ignores the objective's offset and, up to a constant, its scale.
    """
    best = np.where(rollouts.valid, rollouts.best, rollouts.final[:, None])
    best = np.column_stack([best, rollouts.final]).astype(float)
    finite = np.isfinite(best)
    if not finite.any():
        return np.zeros_like(best)
    least = best[finite].min() if optimum is None else optimum
    spread = best[finite].max() - least
    floor = 1e-10 * spread if tolerance is None else tolerance
    if optimum is None:
        # Being the best by a hair must not count as solving the problem.
        lead = np.median(best[finite[:, -1], -1]) - least
        floor = max(floor, 0.1 * lead, 4 * np.finfo(rollouts.final.dtype).eps * abs(least))
    error = np.where(finite, best - least, 10 * max(spread, floor))
    return np.log10(np.maximum(error, max(floor, 1e-300)))


def rewards_of(
    rollouts: Rollouts,
    optimum: float | None,
    tolerance: float | None,
    haste: float,
    late: bool = False,
    thrift: float = 0.0,
) -> Rewards:
    """The policy's own rewards, or else the decades that the error fell after each decision."""
    errors = log_errors(rollouts, optimum, tolerance)
    if rollouts.reward is not None:
        reward = np.where(rollouts.valid[..., None], rollouts.reward, 0)
        return Rewards(reward, np.zeros((*reward.shape, N_HINTS), np.float32), errors[:, -1])
    now, gain = errors[:, :-1], -np.diff(errors)
    reward = gain * (1 + haste * (1 - rollouts.progress))
    if late:
        # Summed by parts: the error's mean over the budget, times haste, and the error at the end.
        left = errors[:, 1:] - (
            np.log10(tolerance) if optimum is not None and tolerance else errors.min()
        )
        weight = np.where(rollouts.valid, 1 + haste * (1 - rollouts.progress), 0)
        reward = left * np.diff(weight, append=0)
    if thrift:
        spent = np.where(rollouts.valid, rollouts.progress, rollouts.spent[:, None])
        reward -= thrift * np.diff(np.log10(np.column_stack([spent, rollouts.spent])))
    # How the other rollouts fare tells the critic how hard this problem is.
    others = mean_of_others(errors, np.ones_like(errors, bool), alone=errors[:, :1])
    hints = [
        now - others[:, -1:],
        now - others[:, :-1],
        others[:, :1] - now,
        now - (np.log10(tolerance) if tolerance else others[:, :1] - 10),
    ]
    hints_array = np.stack(hints, -1)[:, :, None].astype(np.float32) / 4
    return Rewards(reward[..., None], hints_array, errors[:, -1])


def generalised_advantage(
    reward: np.ndarray, value: np.ndarray, valid: np.ndarray, discount: float, gae_lambda: float
) -> np.ndarray:
    """A_t = sum_k (discount lambda)^k (r + discount V' - V)_(t+k) (Schulman et al., 2016).

    Time is axis 1. A search that has ended is worth nothing more.
    """
    value = np.where(valid, value, 0)
    advantage = np.where(valid, reward, 0) - value
    advantage[:, :-1] += discount * value[:, 1:]
    for t in reversed(range(advantage.shape[1] - 1)):
        advantage[:, t] += discount * gae_lambda * advantage[:, t + 1]
    return advantage


def mean_of_others(
    values: np.ndarray, valid: np.ndarray, alone: np.ndarray | float = 0
) -> np.ndarray:
    """For each rollout, the mean over the other valid ones: a baseline that it cannot bias."""
    values = np.where(valid, values, 0)
    others = valid.sum(0) - valid
    return np.where(others > 0, (values.sum(0) - values) / np.maximum(others, 1), alone)
