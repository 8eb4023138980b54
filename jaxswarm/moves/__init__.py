"""The methods that a Portfolio shares its budget between, and the parts that they are made of."""

from jaxswarm.moves.cloud import CloudMove
from jaxswarm.moves.descent import DescentMove
from jaxswarm.moves.differential import DifferentialMove
from jaxswarm.moves.exchange import ExchangeMove
from jaxswarm.moves.marquardt import MarquardtMove
from jaxswarm.moves.model import ModelMove
from jaxswarm.moves.move import Move
from jaxswarm.moves.noisy import NoisyCloudMove
from jaxswarm.moves.particles import ParticleMove
from jaxswarm.moves.probes import ProbeMove
from jaxswarm.moves.sqp import SQPMove
from jaxswarm.moves.survey import SurveyMove

# To ship a move, add it here.
MOVES: dict[str, Move] = {
    move.name: move
    for move in (
        ParticleMove("global", topology="global"),
        ParticleMove("ring", topology="ring"),
        ParticleMove("dynamic", topology="dynamic"),
        DifferentialMove("differential"),
        CloudMove("small cloud", swarms=1),
        CloudMove("medium cloud", swarms=3),
        CloudMove("large cloud", swarms=8),
        CloudMove("small local cloud", swarms=1, local=True),
        CloudMove("medium local cloud", swarms=3, local=True),
        ProbeMove("probes"),
        DescentMove("descent"),
        DescentMove("multistart", anywhere=True),
        DescentMove("hops", redraws=True),
        MarquardtMove("least squares"),
        SQPMove("sqp"),
        ExchangeMove("exchange"),
        ModelMove("model"),
        NoisyCloudMove("noisy cloud"),
        CloudMove("slow cloud", swarms=3, pace=0.45),
        SurveyMove("survey"),
    )
}
# These added nothing on generated problems, and cost compilation. Saved policies still name them.
_UNUSED = "global", "ring", "dynamic", "differential", "small local cloud", "medium local cloud"
DEFAULT_MOVES = tuple(name for name in MOVES if name not in _UNUSED)
