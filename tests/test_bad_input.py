"""Promise 12: bad input raises before anything compiles, naming the argument and the remedy."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from scipy.optimize import LinearConstraint, NonlinearConstraint

import jaxswarm
from jaxswarm import PSO, Bounds, Policy, Proposal
from jaxswarm.problem.precision import is_staging

PLANE = [(0, 1), (0, 1)]
NAMED = {"b": (0, 1), "a": (0, 1)}


def total(x, *args):
    return sum(leaf.sum() for leaf in jax.tree.leaves(x))


def assigns(x):
    x[0] = 1
    return x.sum()


BAD = [
    ({"bounds": [(0, 1), (3, 2)]}, r"bounds \(3.0, 2.0\) of x\[1\] are reversed"),
    ({"bounds": {"rate": (1, 0)}}, r"x\['rate'\] are reversed"),
    ({"bounds": [(0, np.nan)]}, "bounds.*finite"),
    ({"bounds": [(0, np.inf)]}, "bounds.*finite"),
    ({"bounds": [(0, None)]}, "bounds.*finite"),
    ({"bounds": [(-1e308, 1e308)], "jit": False}, "bounds.*overflow.*rescale"),
    ({"bounds": ([0, 0], [1, 1])}, "bounds.*jaxswarm.Bounds"),
    ({"bounds": (np.zeros(3), np.ones(3))}, "bounds.*jaxswarm.Bounds"),
    ({"bounds": (0, 1)}, "bounds.*pair for each variable"),
    ({"bounds": []}, "bounds"),
    ({"bounds": None}, "bounds"),
    ({"bounds": {}}, "bounds"),
    ({"bounds": [(0, 1), (2,)]}, "bounds"),
    ({"bounds": [("0", "1")]}, "bounds.*real numbers"),
    ({"bounds": {"rate": 3}}, r"bounds\['rate'\].*pair"),
    ({"bounds": Bounds([0, 0], [1, 1, 1])}, "bounds.*same shapes"),
    ({"bounds": Bounds({"a": 0}, {"b": 1})}, "bounds.*structure"),
    ({"bounds": [(0.2, 0.8)], "integrality": True}, "no whole number"),
    ({"integrality": [True]}, "integrality.*each variable"),
    ({"integrality": [0, 2]}, "integrality.*True or False"),
    ({"bounds": NAMED, "periodic": {"c": True}}, "periodic.*structure"),
    ({"x0": [0.5, 2]}, r"x0 has x\[1\] = 2.0.*inside"),
    ({"x0": [0.5, np.nan]}, "x0.*inside"),
    ({"x0": [0.5]}, "x0 has shape"),
    ({"x0": [0.5, 1], "integrality": True}, "x0.*whole number"),
    ({"x0": np.zeros((3, 2)), "max_evals": 2}, "x0.*max_evals"),
    ({"fun": 3}, "fun must be a function"),
    ({"fun": lambda x: x}, "fun must return a scalar.*sum"),
    ({"fun": lambda x: None}, "fun must return a scalar"),
    ({"fun": lambda x: (x[0], x[1])}, "fun must return a scalar"),
    ({"fun": lambda x: 1j * x[0]}, "fun must return real"),
    ({"fun": lambda x: math.sin(x[0])}, "cannot trace fun.*jit=False"),
    ({"fun": lambda x: np.sin(x).sum()}, "cannot trace fun.*jit=False"),
    ({"fun": lambda x: x[0] if x[0] > 0 else 1}, "cannot trace fun.*jit=False"),
    ({"fun": lambda x: x[x > 0].sum()}, "cannot trace fun.*jit=False"),
    ({"fun": scipy.optimize.rosen}, "cannot trace fun.*jit=False"),
    ({"fun": assigns}, "cannot trace fun.*jit=False"),
    ({"args": (np.array(["a"]),)}, r"args\[0\].*jit=False"),
    ({"args": (np.ma.array([1.0], mask=True),)}, r"args\[0\] is masked"),
    ({"policy": "psoo"}, "policy 'psoo'.*'pso'"),
    ({"policy": PSO}, r"policy must be a Policy such as PSO\(\)"),
    ({"policy": PSO(topology="star")}, "topology must be one of"),
    ({"policy": PSO(inertia=np.nan)}, "policy.*numbers"),
    ({"policy": PSO(inertia="0.7")}, "policy.*numbers"),
    *(({"max_evals": bad}, "max_evals.*whole number") for bad in (0, -1, 2.5, 1e10, True, [5])),
    ({"patience": 0}, "patience"),
    ({"target": np.nan}, "target"),
    ({"history": -1}, "history"),
    *(({"seed": bad}, "seed") for bad in (-1, 2**64, 0.5, None, np.arange(3))),
    ({"constraints": {"type": "eq"}}, "constraints must be functions"),
    ({"constraints": lambda x: x[0] > 0}, "constraints must return real"),
    ({"constraints": lambda x: None}, "constraints must return real"),
    ({"constraints": lambda x: float(x[0])}, "cannot trace constraints.*jit=False"),
    ({"constraints": LinearConstraint([[1, 1, 1]], 0, 1)}, "constraints.*3 columns"),
    ({"constraints": LinearConstraint([[1, 2]], 0, 1), "bounds": NAMED}, "constraints.*function"),
    ({"constraints": NonlinearConstraint(total, 1, 0)}, "constraints.*lb <= ub"),
    ({"constraints": NonlinearConstraint(total, [0, 0], 1)}, "constraints.*1 values for 2"),
    ({"features": total}, "features"),
    ({"gradient": "yes"}, "gradient"),
    ({"gradient": True, "jit": False}, "gradient=True.*jit=False"),
    ({"workers": 2}, "workers.*jit=False"),
    ({"workers": 0, "jit": False}, "workers must be"),
    ({"workers": map, "jit": False}, "workers must be"),
    ({"vectorized": True}, "vectorized needs jit=False"),
    ({"vectorized": True, "workers": 2, "jit": False}, "workers or vectorized"),
    ({"callback": True}, "callback must be a function"),
    ({"resume": True}, "resume.*checkpoint"),
    ({"checkpoint": True}, "checkpoint must be the path"),
]
BAD_BATCHES = [
    ({}, "needs runs=, or rows to map over"),
    ({"runs": 0}, "runs"),
    ({"runs": 2, "maxiter": 3}, "maxiter"),
    ({"args": (np.ones(2), np.ones(3)), "in_axes": 0}, "in_axes.*one size"),
    ({"args": (np.ones(0),), "in_axes": 0}, "in_axes.*one size"),
    ({"args": (np.ones(2), 1.0), "in_axes": (0,)}, "in_axes.*each of the 2 args"),
    ({"args": (np.ones(2), 1.0), "in_axes": 0}, r"in_axes maps axis 0 of args\[1\]"),
    ({"args": (np.ones(9),), "in_axes": 0, "runs": 10**9}, "at most"),
    ({"policy": []}, "policy is an empty list"),
    ({"policy": [PSO(8), PSO(16)]}, "differ only in their numbers"),
    ({"runs": 2, "devices": "gpu"}, "devices must be JAX devices"),
    ({"runs": 2, "devices": []}, "devices must be JAX devices"),
]


@pytest.mark.parametrize(
    ("search", "options", "message"),
    [(jaxswarm.minimize, *case) for case in BAD]
    + [(jaxswarm.minimize_batch, *case) for case in BAD_BATCHES],
    ids=[message for _, message in BAD + BAD_BATCHES],
)
def test_bad_input_is_named_before_compiling(search, options, message, compilations):
    is_staging()  # JAX may compile this one operation, once.
    compilations.clear()
    with pytest.raises((ValueError, TypeError), match=message):
        search(**{"fun": total, "bounds": PLANE, "policy": "pso"} | options)
    assert compilations == []


@pytest.mark.parametrize(
    "option", [{"callback": print}, {"progress": True}, {"checkpoint": "unwritten"}, {"jit": False}]
)
def test_what_needs_python_is_refused_under_jit(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))}.*needs Python"):
        jax.jit(lambda: jaxswarm.minimize(total, PLANE, policy="pso", **option))()


def test_devices_are_refused_where_they_cannot_be_used():
    options = {"policy": "pso", "runs": 2, "devices": jax.devices()[:1]}
    with pytest.raises(ValueError, match="devices cannot be honoured"):
        jaxswarm.minimize_batch(total, PLANE, jit=False, **options)
    with pytest.raises(ValueError, match="devices must be distinct"):
        jaxswarm.minimize_batch(total, PLANE, **options | {"devices": options["devices"] * 2})


def test_an_error_of_the_objective_keeps_its_type():
    with pytest.raises(KeyError, match="rtae"):
        jaxswarm.minimize(lambda x: x["rtae"], {"rate": (0, 1)}, policy="pso")


def test_a_policy_that_proposes_rows_is_told_the_shape():
    class Sideways(Policy):
        def init(self, search):
            return ()

        def ask(self, memory, search):
            return Proposal(jnp.zeros((self.size, search.box.dimension)))

    with pytest.raises(ValueError, match=r"\(dimension, n_points\)"):
        jaxswarm.minimize(total, PLANE, policy=Sideways(5))
