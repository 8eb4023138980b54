"""Gradients are traced once for each program, and must still never be stale."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxswarm.running.job import make_job
from jaxswarm.running.options import Options


def gradient_at_ones(fun):
    job = make_job(fun, [(-2, 2)] * 2, Options())
    with job.running():
        return job.objective.evaluate({}, jnp.ones((2, 1)), True).slopes.value[:, 0].tolist()


def test_closed_over_data_is_fresh():
    weights = np.float32([1, 2])
    assert gradient_at_ones(lambda x: (weights * x * x).sum()) == [2, 4]
    weights *= 3
    assert gradient_at_ones(lambda x: (weights * x * x).sum()) == [6, 12]


def test_a_custom_rule_is_fresh_though_the_value_is_the_same():
    for slope in (2.0, 5.0):
        total = jax.custom_jvp(lambda x: x.sum())
        total.defjvps(lambda tangent, value, x, slope=slope: slope * tangent.sum())
        assert gradient_at_ones(jax.jit(total)) == [slope, slope]
