"""Benchmark functions, and seeded problems made from them."""

from jaxswarm.objectives.functions import ackley, griewank, rastrigin, rosenbrock, sphere
from jaxswarm.objectives.problems import NAMES, Problem, problem

__all__ = ["NAMES", "Problem", "ackley", "griewank", "problem", "rastrigin", "rosenbrock", "sphere"]
