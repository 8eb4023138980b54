"""Global optimisation that learns which method to use."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxswarm import objectives
from jaxswarm.core.learned import LearnedPolicy
from jaxswarm.core.policy import Decision, Feedback, Policy, Proposal, Search, static
from jaxswarm.files.policies import load_policy, save_policy
from jaxswarm.fitting.bands import confidence_band
from jaxswarm.fitting.curves import curve_fit
from jaxswarm.fitting.fit import Fit
from jaxswarm.fitting.squares import least_squares
from jaxswarm.moves.move import Move, Report
from jaxswarm.policies import AIO, PSO, Portfolio, SmartSwarm, TopologySwitch
from jaxswarm.problem.bounds import Bounds
from jaxswarm.problem.output import Output
from jaxswarm.problem.variables import Choice, Float, Int
from jaxswarm.running.asktell import ask, init, result, tell
from jaxswarm.running.batch import minimize_batch
from jaxswarm.running.records import Evaluations
from jaxswarm.running.result import Result, Status
from jaxswarm.running.scipy_method import scipy_method
from jaxswarm.running.single import minimize
from jaxswarm.running.state import State
from jaxswarm.running.state_files import load_state, save_state

if TYPE_CHECKING:
    from jaxswarm import plot
    from jaxswarm.experiments.sweep import sweep
    from jaxswarm.learning.experience import Task
    from jaxswarm.learning.ppo import PPO
    from jaxswarm.learning.training import train

__all__ = [
    "AIO",
    "PPO",
    "PSO",
    "Bounds",
    "Choice",
    "Decision",
    "Evaluations",
    "Feedback",
    "Fit",
    "Float",
    "Int",
    "LearnedPolicy",
    "Move",
    "Output",
    "Policy",
    "Portfolio",
    "Proposal",
    "Report",
    "Result",
    "Search",
    "SmartSwarm",
    "State",
    "Status",
    "Task",
    "TopologySwitch",
    "ask",
    "confidence_band",
    "curve_fit",
    "init",
    "least_squares",
    "load_policy",
    "load_state",
    "minimize",
    "minimize_batch",
    "objectives",
    "plot",
    "result",
    "save_policy",
    "save_state",
    "scipy_method",
    "static",
    "sweep",
    "tell",
    "train",
]
__all__.remove("plot")  # It needs matplotlib, which `import *` must not.

# These pull in optax, SciPy's statistics or matplotlib, which a search does not need.
_LAZY = {
    "PPO": "learning.ppo",
    "train": "learning.training",
    "sweep": "experiments.sweep",
    "Task": "learning.experience",
}


def __getattr__(name: str) -> Any:
    if name == "plot":
        return importlib.import_module("jaxswarm.plot")
    if name in _LAZY:
        return getattr(importlib.import_module(f"jaxswarm.{_LAZY[name]}"), name)
    raise AttributeError(f"module 'jaxswarm' has no attribute {name!r}")
