"""Constrained and integer designs, beside restarted SLSQP and SciPy's differential evolution.

Every solver gets the same budget, and is judged by the best feasible point that it evaluated.
"""

import collections
import contextlib
import functools
import sys
import warnings
from pathlib import Path

import designs
import hock_schittkowski
import jax
import jax.numpy as jnp
import numpy as np
import parts
import scipy.optimize
from parts import Over
from scipy.optimize import NonlinearConstraint

import jaxswarm

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import wind_farm

TOLERANCE, DIGITS = 1e-4, 1e-4


class Counted:
    """A problem for a peer. Calls at one point, with or without slopes, count as one evaluation."""

    def __init__(self, outputs, slopes, budget, enough):
        self.outputs, self.slopes, self.left, self.enough = outputs, slopes, budget, enough
        self.least, self.seen = np.inf, collections.OrderedDict()

    def __call__(self, x):
        if x.tobytes() not in self.seen:
            if not self.left or self.least <= self.enough:
                raise Over
            value, g, h = self.seen[x.tobytes()] = jax.device_get(self.outputs(x))
            self.left -= 1
            if (g <= 0).all() and (abs(h) <= TOLERANCE).all():
                self.least = np.fmin(self.least, value)
            if len(self.seen) > 1000:
                self.seen.popitem(last=False)
        return self.seen[x.tobytes()]


def slsqp(problem, box, rng, exact):
    """In a unit box with a scaled value, and aimed just inside, which all help it."""
    low = box[:, 0]
    width = np.ptp(box, axis=1)
    slopes = functools.lru_cache(1)(lambda x: jax.device_get(problem.slopes(np.frombuffer(x))))

    def part(index, scale, shift=0.0):
        def values(u):
            return scale * (problem(low + width * u)[index] + shift)

        def jacobian(u):
            return scale * slopes((low + width * u).tobytes())[index] * width

        return {"fun": values, "jac": jacobian if exact else None}

    while True:
        start = rng.random(len(box))
        value, g, h = problem(low + width * start)
        limits = [part(1, -1, 1e-8) | {"type": "ineq"}] * bool(g.size) + [
            part(2, 1) | {"type": "eq"}
        ] * bool(h.size)
        scale = rng.choice([1, 1 / max(abs(value), 1)])
        scipy.optimize.minimize(
            x0=start,
            method="SLSQP",
            bounds=[(0, 1)] * len(box),
            constraints=limits,
            options={"ftol": 1e-9, "maxiter": 300},
            **part(0, scale),
        )


def evolution(problem, box, rng, exact=False, integrality=None):
    def excess(x):
        _, g, h = problem(x)
        return np.r_[g, abs(h) - TOLERANCE]

    while True:
        scipy.optimize.differential_evolution(
            lambda x: problem(x)[0],
            box,
            constraints=NonlinearConstraint(excess, -np.inf, 0),
            rng=rng,
            polish=False,
            tol=1e-8,
            integrality=integrality,
        )


def peer_runs(peer, outputs, box, budget, runs, enough=-np.inf, exact=False):
    compiled, ends = (jax.jit(outputs), jax.jit(jax.jacfwd(outputs))), []
    for seed in range(runs):
        problem = Counted(*compiled, budget, enough)
        with contextlib.suppress(Over), warnings.catch_warnings(action="ignore"):
            peer(problem, box, np.random.default_rng(seed), exact)
        ends.append(problem.least)
    return np.array(ends)


def outputs_of(design, x):
    sides = (jnp.zeros(0) if side is None else side(x) for side in design[2:4])
    return jnp.float64(design.fun(x)).reshape(()), *sides


def as_one_batch(group, **options):
    """Problems of one dimension as the rows of a batch, so that they share one compilation.

    A last variable, fixed in each row, says which problem it is. Constraints are padded.
    """
    dimension = len(group[0].box)
    shapes = [jax.eval_shape(functools.partial(outputs_of, each), each.box[:, 0]) for each in group]

    def part(index, filler):
        size = max(1, *(shape[index].size for shape in shapes))

        def padded(design, x):
            values = outputs_of(design, x)[index].ravel().astype(float)
            return jnp.pad(values, (0, size - len(values)), constant_values=filler)

        branches = [functools.partial(padded, each) for each in group]
        return lambda x: jax.lax.switch(x[-1].astype(int), branches, x[:-1])

    found = jaxswarm.minimize_batch(
        part(0, 0),
        np.array([[*each.box, (row, row)] for row, each in enumerate(group)]),
        bounds_axes=0,
        constraints=[part(1, -1), NonlinearConstraint(part(2, 0), 0, 0)],
        equality_tolerance=TOLERANCE,
        max_evals=1000 * dimension,
        **options,
    )
    return np.where(found.success, found.fun, np.inf)


def published(options):
    """Hock and Schittkowski's problems: share of runs that are feasible and within 0.01%"""
    from sif2jax import cutest

    groups, rows = collections.defaultdict(list), []
    for design in list(hock_schittkowski.designs(cutest))[: options.problems]:
        groups[len(design.box)].append(design)
    for group in groups.values():
        ours = {
            name: as_one_batch(group, runs=options.runs, gradient=exact)
            for name, exact in (("ours", "auto"), ("by differences", False))
        }
        for row, design in enumerate(group):
            ends = {name: each[row] for name, each in ours.items()}
            leeway = DIGITS * max(abs(design.optimum), 0.01)
            enough = design.optimum + leeway
            run = functools.partial(
                peer_runs,
                outputs=functools.partial(outputs_of, design),
                box=design.box,
                budget=1000 * len(design.box),
                enough=enough,
            )
            ends["SLSQP"] = run(slsqp, runs=options.peer_runs, exact=True)
            ends["SLSQP by differences"] = run(slsqp, runs=options.peer_runs)
            ends["evolution"] = run(evolution, runs=1)
            shares = {name: float((each <= enough).mean()) for name, each in ends.items()}
            rows.append({"problem": design.name} | shares)
    yield from (row for row in rows if row["ours"] + row["by differences"] < 1.6)
    reached = [row for row in rows if any(list(row.values())[1:])]
    for name, some in (f"all {len(rows)}", rows), (f"the {len(reached)} that any solved", reached):
        yield {"problem": name} | {
            key: np.mean([row[key] for row in some]) for key in list(rows[0])[1:]
        }


def farm_outputs(x):
    layout = x.reshape(-1, 2)
    return (
        -wind_farm.energy(layout),
        jnp.concatenate(list(wind_farm.rules(layout).values())) / 1e6,
        jnp.zeros(0),
    )


def search_farm(turbines, **options):
    return jaxswarm.minimize_batch(
        lambda x: -wind_farm.energy(x),
        wind_farm.site(turbines),
        constraints=wind_farm.rules,
        **options,
    )


def farm(options):
    """The 16-turbine farm with gradients: median MWh"""
    box = np.tile([-1300.0, 1300.0], (32, 1))
    for budget in options.budgets:
        ours = search_farm(16, runs=options.runs, max_evals=budget)
        theirs = peer_runs(slsqp, farm_outputs, box, budget, options.peer_runs, exact=True)
        evolved = peer_runs(evolution, farm_outputs, box, budget, 1)
        yield {"evaluations": budget, "feasible": ours.success.mean()} | {
            name: round(-np.median(ends), 0)
            for name, ends in (("ours", ours.fun), ("SLSQP", theirs), ("evolution", evolved))
        }


def large_farms(options):
    """One search of a larger farm with gradients: milliseconds an evaluation, warm"""
    budget = options.budgets[0] // 3
    for turbines, radius in list(wind_farm.RADII.items())[: options.problems]:
        search_farm(turbines, runs=1, max_evals=1)
        ours, seconds = parts.timed(search_farm, turbines, runs=1, max_evals=budget)
        box = np.tile([-radius, radius], (2 * turbines, 1))
        _, their_seconds = parts.timed(
            peer_runs, slsqp, farm_outputs, box, budget // 4, 1, exact=True
        )
        yield {
            "turbines": turbines,
            "ours": 1e3 * seconds / budget,
            "SLSQP": 4e3 * their_seconds / budget,
            "our MWh": round(-ours.fun[0]),
        }


def integers(options):
    """Generated integer problems: percent above `milp`, as the median and the worst"""
    for family in designs.FAMILIES[: options.problems]:
        gaps = collections.defaultdict(list)
        for seed in range(options.runs):
            p = family(np.random.default_rng(seed))
            least = p.optimum()
            settings = {"integrality": p.integral, "constraints": p.constraint, "args": (p.cost,)}
            settings["target"] = least + 1e-6 * abs(least)  # Only to save time.
            for name, exact in ("ours", "auto"), ("by differences", False):
                found = jaxswarm.minimize(
                    lambda x, cost: cost @ x, p.box, gradient=exact, **settings
                )
                gaps[name].append(
                    100 * (found.fun - least) / abs(least) if found.success else np.inf
                )
            if seed == 0:
                peer = functools.partial(evolution, integrality=p.integral)
                (end,) = peer_runs(
                    peer, functools.partial(linear_outputs, p), p.box, 1000 * len(p.box), 1
                )
                gaps["evolution, once"].append(100 * (end - least) / abs(least))
        yield {"family": family.__name__.replace("_", " "), "variables": len(p.box)} | {
            name: f"{np.median(each):.2f}, {max(each):.2f}" for name, each in gaps.items()
        }


def linear_outputs(p, x):
    excess, equal = p.matrix @ x - p.upper, np.broadcast_to(p.lower == p.upper, len(p.matrix))
    return p.cost @ x, excess[~equal], excess[equal]


if __name__ == "__main__":
    sizes = {"runs": (10, 1), "peer_runs": (3, 1), "problems": (None, 1)}
    sizes["budgets"] = [3000, 32_000], [60]
    with jax.enable_x64():  # For the peers' evaluations.
        parts.main(__file__, __doc__, [published, farm, large_farms, integers], **sizes)
