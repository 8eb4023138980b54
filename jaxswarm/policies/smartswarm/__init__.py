"""Swarms whose particles share one learned actor (Mostein, 2023), and the thesis's baselines."""

from jaxswarm.policies.smartswarm.baselines import CoordinatePSO, RandomSwarm
from jaxswarm.policies.smartswarm.scale_free import SmartSwarm
from jaxswarm.policies.smartswarm.thesis import ThesisSmartSwarm

__all__ = ["CoordinatePSO", "RandomSwarm", "SmartSwarm", "ThesisSmartSwarm"]
