"""Lanes give what `jax.vmap` gives, on generated programs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.extend import core
from jax.interpreters import mlir

from jaxswarm.running.lanes import Lanes

COUNT = 5
SHARED = np.linspace(-1, 1, 12).reshape(3, 4)

unbatchable = core.Primitive("unbatchable")
unbatchable.def_abstract_eval(lambda aval: aval)
mlir.register_lowering(unbatchable, mlir.lower_fun(jnp.cos, multiple_results=False))


@jax.custom_jvp
def softened(x):
    return jnp.tanh(x)


softened.defjvps(lambda tangent, value, x: tangent)


def index(x, size):
    return (abs(x[0, 0]) * 100).astype(jnp.int32) % size


# Each takes two matrices of shape (3, 4) and returns one.
OPERATIONS = [
    lambda a, b: a * b - SHARED,
    lambda a, b: a + jax.grad(lambda x: x + jnp.sin(x))(b[0, 0]),
    lambda a, b: jnp.where(a > b, a, 0.5),
    lambda a, b: jnp.clip(a, b.min(), 0.3) ** 3,
    lambda a, b: a - b.sum(0) + b.max(1, keepdims=True) * a.prod(),
    lambda a, b: a + jnp.tile(b.ravel(), 7)[:77].sum() + (b > 0).any(0) + (a > -1).all(),
    lambda a, b: a.T.reshape(3, 4) + b[::-1],
    lambda a, b: lax.reshape(a, (3, 4), (1, 0)),
    lambda a, b: jnp.concatenate([a[:, ::2], SHARED[:, :1], b[:, -1:]], 1),
    lambda a, b: jnp.stack([a[0], b[1], a[2]]) + jnp.split(b, 2, 1)[1].mean(),
    lambda a, b: (
        jnp.pad(a[1:, 1:], ((1, 0), (0, 1))) + lax.pad(b[:2], a[0, 0], [(0, 0, 1), (0, 0, 0)])
    ),
    lambda a, b: a @ b.T @ a + (SHARED @ a.T) @ b + a @ (SHARED.T @ SHARED),
    lambda a, b: jnp.einsum("ij,ij->i", a, b)[:, None] + jnp.einsum("ij,ij->", a, b) + a,
    lambda a, b: jnp.cumsum(a, 1) + lax.cummax(b, 0),
    lambda a, b: jnp.sort(a, 1) + b.argmax(0) + jnp.argsort(b, 0),
    lambda a, b: a + b[index(a, 3)] + jnp.asarray(SHARED)[index(b, 3)],
    lambda a, b: a.at[index(b, 3)].add(b[0]).at[:, 1].set(2),
    lambda a, b: lax.dynamic_update_slice(a, b[:2, :2], (index(a, 2), index(b, 3))),
    lambda a, b: lax.cond(a[0, 0] > b[0, 0], lambda: a @ b.T @ b, lambda: jnp.asarray(SHARED)),
    lambda a, b: lax.switch(
        index(a, 4), [jnp.sin, lambda x: x @ x.T @ x, lambda x: x.sum() * b], a
    ),
    lambda a, b: lax.cond(SHARED[0, 0] < jnp.zeros(()), lambda: a, lambda: b),
    lambda a, b: lax.while_loop(lambda x: abs(x).sum() > 1, lambda x: x * b / 3, a),
    lambda a, b: lax.fori_loop(0, index(a, 4), lambda i, x: x + i * b, jnp.asarray(SHARED)),
    lambda a, b: lax.scan(lambda c, x: (c * x[0] + x[1], c), b[0], (a, SHARED), reverse=True)[1],
    lambda a, b: jax.grad(lambda x: (softened(x) * jax.nn.relu(b)).sum())(a) + softened(b),
    lambda a, b: jax.checkpoint(jnp.sin)(a) + jax.jit(jnp.multiply)(a, b),
    lambda a, b: jnp.linalg.solve(a @ a.T + jnp.eye(3), b),
    lambda a, b: abs(jnp.fft.fft(a + 1j * b)) + (a * 1j).imag,
    lambda a, b: a + jax.random.normal(jax.random.key(index(b, 99)), a.shape),
    lambda a, b: jax.pure_callback(np.add, a, a, b, vmap_method="broadcast_all"),
    lambda a, b: a + b[:0].sum() + (a * 9).astype(jnp.int32).sum(0),
]


def assert_like_vmap(function, on_cpu=True, reference=None):
    a, b = np.random.default_rng(0).uniform(-1, 1, (2, 3, 4, COUNT)).astype(np.float32)
    found = jax.jit(lambda a, b: Lanes(COUNT, on_cpu=on_cpu).map(function, a, b))(a, b)
    expected = jax.jit(jax.vmap(reference or function, -1, -1))(a, b)
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_each_operation(operation):
    assert_like_vmap(operation)


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(st.sampled_from(OPERATIONS), st.integers(0, 9), st.integers(0, 9)),
        min_size=2,
        max_size=5,
    ),
    st.booleans(),
)
def test_generated_programs(steps, on_cpu):
    def program(a, b):
        values = [a, b, jnp.asarray(SHARED)]
        for operation, *places in steps:
            values.append(jnp.sin(operation(*(values[-1 - i % len(values)] for i in places))))
        return sum(values[3:])

    assert_like_vmap(program, on_cpu)


def test_an_operation_that_vmap_does_not_know_runs_lane_by_lane():
    assert_like_vmap(lambda a, b: unbatchable.bind(a) + b, reference=lambda a, b: jnp.cos(a) + b)


def test_a_loop_that_would_never_end_in_an_idle_lane_is_not_waited_for():
    def halvings(x):
        return lax.while_loop(lambda s: s[0] > 1, lambda s: (s[0] / 2, s[1] + 1), (x, 0))[1]

    found = Lanes(2, active=jnp.array([True, False])).map(halvings, jnp.array([8, jnp.inf]))
    assert found[0] == 3
