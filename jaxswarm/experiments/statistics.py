"""Scores, confidence intervals and rank tests, on plain arrays."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

TARGETS = 10.0 ** (np.arange(-40, 11) / 5)
_RESAMPLES = 4_000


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


def bootstrap(strata: Sequence[np.ndarray], confidence: float = 0.95) -> Interval:
    """The mean of the strata's means, with a percentile interval from resampling within each.

    Drawing n - 1 of a stratum's n values keeps the variance unbiased however small n is (McCarthy
    and Snowden, 1985). The interval is NaN if a stratum has one value, or any is not finite.
    """
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must lie between 0 and 1, not {confidence}")
    with np.errstate(invalid="ignore"):
        mean = float(np.mean([np.mean(values) for values in strata]))
    if not np.isfinite(mean) or min(map(len, strata)) < 2:
        return Interval(mean, np.nan, np.nan)
    rng = np.random.default_rng(0)
    means = np.zeros(_RESAMPLES)
    for values in strata:
        for part in np.array_split(means, 1 + len(values) // 1_000):  # bounds the memory
            part += rng.choice(values, (len(part), len(values) - 1)).mean(axis=1) / len(strata)
    low, high = np.quantile(means, [(1 - confidence) / 2, (1 + confidence) / 2])
    return Interval(mean, float(low), float(high))


def paired_differences(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """`first - second`, where two infinite values tie."""
    return np.subtract(first, second, out=np.zeros(len(first)), where=first != second)


def signed_rank_test(differences: np.ndarray) -> tuple[float, int]:
    """Wilcoxon's two-sided p-value, and the sign of the differences that rank higher."""
    from scipy import stats

    differences = differences[differences != 0]
    if not len(differences):
        return 1.0, 0
    signed_ranks = np.sign(differences) * stats.rankdata(np.abs(differences))
    return float(stats.wilcoxon(signed_ranks).pvalue), int(np.sign(signed_ranks.sum()))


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
