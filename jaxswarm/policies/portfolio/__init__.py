"""A learned controller over several kinds of move."""

from jaxswarm.policies.portfolio.policy import Portfolio

__all__ = ["Portfolio"]
