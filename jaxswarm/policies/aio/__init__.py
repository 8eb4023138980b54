"""The adaptive intelligence optimiser of Mofrad and Chang (2018)."""

from jaxswarm.policies.aio.methods import GeneticAlgorithm, Method, ParticleSwarm
from jaxswarm.policies.aio.policy import AIO

__all__ = ["AIO", "GeneticAlgorithm", "Method", "ParticleSwarm"]
