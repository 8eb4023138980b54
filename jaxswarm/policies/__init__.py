"""The methods, and the names that they ship under."""

from pathlib import Path
from typing import Any

from jaxswarm.policies.aio import AIO
from jaxswarm.policies.portfolio import Portfolio
from jaxswarm.policies.pso import PSO
from jaxswarm.policies.smartswarm import SmartSwarm
from jaxswarm.policies.topology_switch import TopologySwitch

WEIGHTS = Path(__file__).parent / "weights"
UNTRAINED: dict[Any, type] = {"pso": PSO, "aio": AIO}
TRAINED: dict[Any, type] = {
    "portfolio": Portfolio,
    "topology": TopologySwitch,
    "smartswarm": SmartSwarm,
}
DEFAULT = "portfolio"
