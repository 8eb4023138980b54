"""The policy protocol and what it is made of. Imports nothing else of jaxswarm."""

import random

# flax imports rich, which draws from Python's global generator as it loads.
_state = random.getstate()
import flax.linen  # noqa: E402, F401

random.setstate(_state)
