"""Scores, confidence intervals and rank tests, on plain arrays."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

TARGETS = 10.0 ** (np.arange(-40, 11) / 5)
MOST_EXACT_PAIRS = 500  # The cost of an exact p-value grows as the cube of the pairs.


class Interval(NamedTuple):
    """A mean with its confidence interval; `f"{interval:.2f}"` formats all three."""

    mean: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        mean, low, high = (format(value, spec or ".3g") for value in self)
        return f"{mean} [{low}, {high}]"


def target_share(error: np.ndarray) -> np.ndarray:
    """The share of COCO's 51 targets, 1e2 down to 1e-8, that each error reaches."""
    return 1 - np.searchsorted(TARGETS, error) / len(TARGETS)


def t_interval(strata: Sequence[np.ndarray], confidence: float = 0.95) -> Interval:
    """The mean of the strata's means, with Student's t interval.

    For k strata of n values and sample variance s^2 each, let v = s^2 / n. The half-width is
    t sqrt(sum v) / k, where t has (sum v)^2 / sum(v^2 / (n - 1)) degrees of freedom (Satterthwaite,
    1946; Welch, 1947). The interval is NaN if a stratum has one value, or any is not finite.
    """
    from scipy import stats

    if not 0 < confidence < 1:
        raise ValueError(f"confidence must lie between 0 and 1, not {confidence}")
    strata = [np.asarray(values, float) for values in strata]
    sizes = np.array([len(values) for values in strata])
    with np.errstate(invalid="ignore"):
        mean = float(np.mean([values.mean() for values in strata]))
    if not np.isfinite(mean) or sizes.min() < 2:
        return Interval(mean, np.nan, np.nan)
    spread = max(np.ptp(values) for values in strata)
    if spread == 0:
        return Interval(mean, mean, mean)
    # In units of the spread, as the squares of errors such as 1e-200 would underflow.
    variances = np.array([np.var((values - values[0]) / spread, ddof=1) for values in strata])
    variances /= sizes
    freedom = variances.sum() ** 2 / (variances**2 / (sizes - 1)).sum()
    standard_error = spread * np.sqrt(variances.sum()) / len(strata)
    half_width = float(stats.t.ppf((1 + confidence) / 2, freedom) * standard_error)
    return Interval(mean, mean - half_width, mean + half_width)


def paired_differences(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """`first - second`, where two infinite values tie."""
    return np.subtract(first, second, out=np.zeros(len(first)), where=first != second)


def signed_rank_test(differences: np.ndarray) -> tuple[float, int]:
    """Wilcoxon's (1945) two-sided p-value, and the sign of the differences that rank higher.

    Zeros are dropped, and equal sizes share their mean rank. With W the smaller of the two signs'
    sums of ranks, p = 2 P(S <= W), where the sum S takes each rank r with chance 1/2. Past
    `MOST_EXACT_PAIRS`, S is taken as normal, with mean sum(r) / 2 and variance sum(r^2) / 4.
    """
    from scipy import stats

    differences = differences[differences != 0]
    if not len(differences):
        return 1.0, 0
    # Mean ranks may be halves. As coprime whole numbers, their sums lie on a grid of step 1.
    ranks = (2 * stats.rankdata(np.abs(differences))).astype(np.int64)
    ranks //= np.gcd.reduce(ranks)
    positive, negative = int(ranks[differences > 0].sum()), int(ranks[differences < 0].sum())
    smaller = min(positive, negative)
    if len(ranks) <= MOST_EXACT_PAIRS:
        tail = _chance_of_sum_at_most(smaller, ranks)
    else:
        tail = stats.norm.cdf(smaller + 0.5, ranks.sum() / 2, np.linalg.norm(ranks) / 2)
    return min(2 * float(tail), 1.0), int(np.sign(positive - negative))


def _chance_of_sum_at_most(limit: int, ranks: np.ndarray) -> float:
    """The share of all subsets of the ranks whose sum is at most `limit`."""
    subsets_by_sum = np.zeros(limit + 1)
    subsets_by_sum[0] = 1
    for rank in ranks[ranks <= limit]:
        subsets_by_sum[rank:] = subsets_by_sum[rank:] + subsets_by_sum[:-rank]
    return float(subsets_by_sum.sum() / 2.0 ** len(ranks))


def holm(p_values: Sequence[float]) -> np.ndarray:
    """P-values adjusted so that the chance of any false finding stays at the level (Holm, 1979)."""
    order = np.argsort(p_values)
    scaled = np.asarray(p_values)[order] * np.arange(len(order), 0, -1)
    return np.minimum(np.maximum.accumulate(scaled), 1)[np.argsort(order)]


def quantiles(values: np.ndarray, levels: Sequence[float]) -> np.ndarray:
    """Quantiles over the first axis, infinite where they touch an infinite value."""
    with np.errstate(invalid="ignore"):
        between = np.quantile(values, levels, axis=0)
    return np.where(
        np.isnan(between), np.quantile(values, levels, axis=0, method="higher"), between
    )
