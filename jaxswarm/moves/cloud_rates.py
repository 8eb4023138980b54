"""The weights and learning rates of a cloud, under their symbols in Hansen's (2016) tutorial."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

# Past this dimension a full matrix takes longer to learn than most budgets last.
MOST_DENSE = 100
_RANK_MU_HASTE = 2.0  # Times the usual rank-mu rate.
_STEP_HASTE = 1.3  # Times the usual rate at which sigma changes.
_LEAST_PATIENCE, _PATIENCE_PER_VARIABLE = 15, 40  # In generations, and in evaluations.


class Rates(NamedTuple):
    """For a generation of one size."""

    c_sigma: Any  # How fast the evolution path forgets.
    c_1: Any  # The rate of the rank-one update, from the path.
    c_mu: Any  # The rate of the rank-mu update, from this generation.
    weight_sum: Any  # The weights' sum, negative ones included.
    sigma_rate: Any  # c_sigma / d_sigma: how fast the step size follows the path's length.
    patience: Any  # Generations without improvement before an attempt is given up.


def weights_and_rates(n: int, popsize: int) -> tuple[np.ndarray, Rates]:
    """The weight of each rank, and the rates, for `popsize` points in `n` dimensions."""
    raw = math.log((popsize + 1) / 2) - np.log(np.arange(popsize) + 1)
    good, bad = np.maximum(raw, 0), np.maximum(-raw, 0)
    # The variance-effective number of the better half, and of the worse.
    mu_eff, mu_eff_minus = (part.sum() ** 2 / (part**2).sum() for part in (good, bad))
    # A diagonal has n numbers to learn and not n^2 / 2 (Ros and Hansen, 2008).
    separable = 1 if n <= MOST_DENSE else (n + 2) / 3
    c_1 = separable * 2 / ((n + 1.3) ** 2 + mu_eff)
    c_mu = _RANK_MU_HASTE * separable * 2 * (mu_eff - 1.75 + 1 / mu_eff) / ((n + 2) ** 2 + mu_eff)
    c_mu = min(1 - c_1, c_mu)
    c_sigma = (mu_eff + 2) / (n + mu_eff + 5)
    d_sigma = 1 + c_sigma + 2 * max(0, math.sqrt((mu_eff - 1) / (n + 1)) - 1)
    # The negative weights may not shrink the matrix overall, outweigh the rest, or collapse it.
    alpha_mu = 1 + c_1 / c_mu
    alpha_mu_eff = 1 + 2 * mu_eff_minus / (mu_eff + 2)
    alpha_pos_def = 2 * (1 - c_1 - c_mu) / (n * c_mu)
    weights = good / good.sum() - min(alpha_mu, alpha_mu_eff, alpha_pos_def) * bad / bad.sum()
    patience = _LEAST_PATIENCE + _PATIENCE_PER_VARIABLE * n / popsize
    sigma_rate = _STEP_HASTE * c_sigma / d_sigma
    return weights, Rates(c_sigma, c_1, c_mu, weights.sum(), sigma_rate, patience)


def expected_length(n: int) -> float:
    """E |z| for a standard normal z."""
    return math.sqrt(n) * (1 - 1 / (4 * n) + 1 / (21 * n**2))
