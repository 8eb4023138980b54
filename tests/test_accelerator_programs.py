"""What an accelerator would be asked to run, checked as StableHLO without compiling it.

Apple's backend (jax-mps) has no float64 and no host callbacks, sends factorisations back to the
CPU, sorts by the first key alone, and rejects a batched scatter over several axes.
NVIDIA's rounds a product to TF32 unless told otherwise.
"""

import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy.optimize import LinearConstraint, NonlinearConstraint
from trials import BOX, POLICIES, START, D, bowl

import jaxswarm
from jaxswarm import PSO
from jaxswarm.policies import TRAINED
from jaxswarm.running import geometry, programs

BANNED = {
    "float64": r"[<x]f64>",
    "host callback": r"custom_call @\w*callback|stablehlo\.(send|recv|infeed|outfeed)",
    "factorisation": r"custom_call @lapack|stablehlo\.(cholesky|triangular_solve)",
    "custom call": r"custom_call @(?!lapack|\w*callback)",
    "batched scatter": r"input_batching_dims = .*scatter_dims_to_operand_dims = \[\d+, ",
    "rough product": r"stablehlo\.dot_general(?!.*HIGHEST, HIGHEST).*xf32>",
}
SORT = re.compile(r'"stablehlo\.sort".*\n\s*\^bb0\((.*)\):\n((?:.*\n)*?)\s*stablehlo\.return')


def faults(text):
    found = {name for name, pattern in BANNED.items() if re.search(pattern, text)}
    sorts = SORT.findall(text)
    assert len(sorts) == text.count("stablehlo.sort")
    for arguments, comparator in sorts:
        later_keys = re.findall(r"%\w+", arguments)[2:]
        if set(later_keys) & set(re.findall(r"%\w+", comparator)):
            found.add("multi-key sort")
    return found


@pytest.fixture
def lowered(monkeypatch):
    """Takes the accelerator's path, and keeps each program's text. Results are all ones."""
    texts, jitted = {}, programs._jitted

    class Unrun:
        def __init__(self, function, *signature):
            self.name, self.program = function.__name__, jitted.__wrapped__(function, *signature)
            self.eval_shape = self.program.eval_shape

        def __call__(self, *inputs):
            lowering = self.program.lower(*inputs)
            texts[self.name] = texts.get(self.name, "") + lowering.as_text()
            return jax.tree.map(lambda out: np.ones(out.shape, out.dtype), lowering.out_info)

        def lower(self, *inputs):
            return SimpleNamespace(out_info=self.eval_shape(*inputs), compile=lambda: self)

    monkeypatch.setattr(programs, "_jitted", Unrun)
    monkeypatch.setattr(geometry, "is_cpu", lambda device: False)
    return texts


EVERY_OPTION = {
    "x0": [START, -START],
    "target": 0.1,
    "patience": 500,
    "integrality": [True, False, True, False],
    "periodic": [True, True, False, False],
    "constraints": [
        lambda x, shift: x[:2] - shift,
        LinearConstraint(np.ones((2, D)), [0, 1], [1, 1]),
        NonlinearConstraint(jnp.prod, 2, 2),
    ],
    "gradient": True,
    "dtype": jnp.float32,
    "args": (np.arange(3.0),),
    "in_axes": 0,
}
VARIANTS = [PSO(topology="global", final_inertia=0.4), PSO(topology="dynamic")]


@pytest.mark.parametrize("policy", POLICIES + VARIANTS)
def test_a_plain_batch(policy, lowered):
    jaxswarm.minimize_batch(bowl, BOX, policy=policy, runs=3, gradient=False, dtype=jnp.float32)
    assert faults(lowered["work"]) == set()


@pytest.mark.parametrize("policy", POLICIES + VARIANTS)
def test_a_batch_with_every_option(policy, lowered, tmp_path):
    options = EVERY_OPTION | {"runs": 2, "history": True, "checkpoint": tmp_path / "batch"}
    jaxswarm.minimize_batch(lambda x, shift: bowl(x - shift), BOX, policy=[policy] * 2, **options)
    assert "stablehlo.while" in lowered["work"]
    assert faults("".join(lowered.values())) == set()


def test_a_fit_and_a_small_budget(lowered):
    options = {"runs": 2, "dtype": jnp.float32}
    jaxswarm.minimize_batch(bowl, BOX, gradient=False, max_evals=100, **options)
    jaxswarm.least_squares(lambda x: x**2 - 1, BOX, **options)
    assert faults("".join(lowered.values())) == set()


@pytest.mark.parametrize("policy", TRAINED)
def test_the_training_step(policy, lowered):
    jaxswarm.train(
        policy, bowl, BOX, iterations=1, problems=1, rollouts=2, max_evals=500, dtype=jnp.float32
    )
    assert {"roll_out", "run_epoch"} <= lowered.keys()
    assert faults("".join(lowered.values())) == set()


def square(x):
    return x[:, None] * x + jnp.eye(D)


@pytest.mark.parametrize(
    ("fun", "expected"),
    [
        (lambda x: jnp.argsort(x)[0] + jnp.sort(x)[1], set()),
        (lambda x: jnp.lexsort((x, -x))[0], {"multi-key sort"}),
        (lambda x: jnp.linalg.cholesky(square(x)).sum(), {"factorisation"}),
        (lambda x: jnp.linalg.qr(square(x))[0].sum(), {"factorisation"}),
        (lambda x: jnp.linalg.eigh(square(x))[0].sum(), {"factorisation"}),
        (lambda x: jnp.linalg.svd(square(x))[1].sum(), {"factorisation"}),
        (lambda x: jax.pure_callback(abs, x[0], x[0], vmap_method="sequential"), {"host callback"}),
        (lambda x: jax.ffi.ffi_call("own", x, vmap_method="sequential")(x)[0], {"custom call"}),
        (
            lambda x: lax.dynamic_update_slice(square(x), x[:2, None], x[:2].astype(int)),
            {"batched scatter"},
        ),
        (lambda x: (square(x) @ x).sum(), {"rough product"}),
    ],
)
def test_the_check_finds_each_fault(fun, expected):
    assert faults(jax.jit(jax.vmap(fun)).lower(np.ones((2, D), np.float32)).as_text()) == expected


def test_the_check_finds_float64_in_a_search(lowered):
    jaxswarm.minimize_batch(bowl, BOX, policy="pso", runs=3)
    assert faults(lowered["work"]) == {"float64"}
