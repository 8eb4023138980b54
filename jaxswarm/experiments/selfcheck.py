"""Compares a JAX backend with the CPU.

A search is chaotic: one rounding that falls the other way sends it elsewhere. So only the random
streams must be equal. The first steps must be close, and whole searches alike in distribution.
"""

from __future__ import annotations

import time
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.stats

from jaxswarm import objectives
from jaxswarm.core.stream import Stream
from jaxswarm.files.policies import resolve_policy
from jaxswarm.running.batch import minimize_batch

DIMENSION, MAX_EVALS = 10, 4_000
_FIRST_STEPS = 3
_CLOSE = 1e-3
_SHARE_CLOSE = 0.9  # A near tie may go either way even in the first steps.
_SIGNIFICANCE = 1e-4


class Sample(NamedTuple):
    """The best values of a batch of searches on one device, and its evaluations a second."""

    early: np.ndarray
    final: np.ndarray
    speed: float


def streams_agree(device: Any, reference: Any) -> bool:
    """Whether both devices draw the same words, and normal numbers equal to rounding."""

    @jax.jit
    def draw(words: jax.Array) -> tuple[jax.Array, jax.Array]:
        stream = Stream.from_words(*words).fold(1, 2)
        return stream.bits("words", (64, 64)), stream.normal("normal", (64, 64))

    seed = np.array([0xDEADBEEF, 7], np.uint32)
    ours, theirs = (jax.device_get(draw(jax.device_put(seed, d))) for d in (device, reference))
    return np.array_equal(ours[0], theirs[0]) and np.allclose(ours[1], theirs[1], atol=_CLOSE)


def sample(policy: Any, device: Any, runs: int) -> Sample:
    """Searches a rotated Rastrigin, whose matrix product shows up reduced precision."""
    problem = objectives.problem("shifted_rotated_rastrigin", DIMENSION, offset=0.0)
    policy = resolve_policy(policy).prepare(DIMENSION, MAX_EVALS)
    options = {"args": problem.args, "policy": policy, "runs": runs, "devices": [device]}
    options["dtype"] = np.float32  # Every backend has it.

    def search(max_evals: int) -> np.ndarray:
        with jax.default_device(device):
            result = minimize_batch(problem.fun, problem.bounds, max_evals=max_evals, **options)
        return np.asarray(result.fun)

    early = search(_FIRST_STEPS * policy.n_points)  # This compiles the next call too.
    began = time.perf_counter()
    final = search(MAX_EVALS)
    return Sample(early, final, runs * MAX_EVALS / (time.perf_counter() - began))


def compare(ours: Sample, reference: Sample) -> dict[str, Any]:
    """The share of searches that begin alike, a rank test of how they end, and the verdict."""
    alike = float(np.isclose(ours.early, reference.early, rtol=_CLOSE, atol=0).mean())
    # Searches that end in the same minimum should tie, whichever way each device rounds.
    ends = (np.round(each.final / _CLOSE) for each in (ours, reference))
    p = float(scipy.stats.mannwhitneyu(*ends).pvalue)
    return {
        "first steps alike": alike,
        "median": float(np.median(ours.final)),
        "CPU median": float(np.median(reference.final)),
        "p": p,
        "agrees": alike >= _SHARE_CLOSE and p >= _SIGNIFICANCE,
        "million evals/s": round(ours.speed / 1e6, 2),
        "times the CPU": round(ours.speed / reference.speed, 2),
    }
