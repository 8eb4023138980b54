"""Comparing optimisers: sweeps, their statistics, tables and figures."""

from jaxswarm.experiments.policies import grid
from jaxswarm.experiments.results import SweepResult
from jaxswarm.experiments.statistics import Interval

__all__ = ["Interval", "SweepResult", "grid"]
