"""Which move has the next turn: the network, its named weights, and its baselines."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxswarm.core.learned import LearnedPolicy, Perceptron, initial_weights
from jaxswarm.core.policy import SHOWABLE, Search, static
from jaxswarm.core.score import take
from jaxswarm.moves import DEFAULT_MOVES, MOVES, Move
from jaxswarm.policies.portfolio import features

if TYPE_CHECKING:
    import distrax

CONTROLLERS = ("learned", "schedule", "random")
# Nearly the best that a search found for generated 9-D problems, at 1,000 evaluations a variable.
SCHEDULE = (
    "multistart", "medium cloud", "multistart", "medium cloud", "medium cloud", "small cloud",
    "descent", "small cloud", "small cloud", "probes", "multistart", "descent",
)  # fmt: skip
SCHEDULED = "the scheduled move"  # An output that adds to the lean.
_BARRED = -1e9


def _distinct(*names: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))


_SHIPPED_INPUTS = features.feature_names(
    list(MOVES), _distinct(*(move.report_name for move in MOVES.values()))
)


class Controller(LearnedPolicy):
    """The settings of a Portfolio, and its choice of move.

    logits = sharpness (network(observation) + (lean + further_lean) scheduled), or in training
    network(observation) + lean scheduled. A cloud pays only if it is kept to for many turns, which
    training from even odds does not discover, so the network starts from a schedule. It may learn
    to cancel the lean, as well as to score each move.

    Attributes:
        moves: Which moves it may pick: shipped ones by name, and any `Move` of your own.
        controller: "learned", or one of its baselines: "schedule" or "random".
        schedule: The move for each equal part of the budget. The weights are trained to depart
            from the default one.
        explores: Whether it draws its moves as loosely as it does in training.
        inputs, outputs: The features that the weights read, and the moves that they score. Any
            other feature has no weight, and any other move a score of 0.
        hidden: The widths of the network's hidden layers.
        opening_swarms: How many swarms of scattered points come before the first turn, unless the
            budget is small.
        turn_swarms: How many swarms a turn lasts at least, unless the budget is small.
        turn_of_spent, turn_of_budget: A turn lasts the evaluations so far over the first, up to
            the budget over the second.
    """

    moves: tuple[str | Move, ...] = static(DEFAULT_MOVES)
    controller: str = static("learned")
    schedule: tuple[str, ...] = static(SCHEDULE)
    explores: bool = static(False)
    inputs: tuple[str, ...] = static(_SHIPPED_INPUTS)
    outputs: tuple[str, ...] = static((*MOVES, SCHEDULED))
    hidden: tuple[int, ...] = static((64, 64))
    lean: float = static(3.5)
    further_lean: float = static(2.5)
    sharpness: float = static(3.0)
    opening_swarms: int = static(4)
    turn_swarms: int = static(2)
    turn_of_spent: int = static(3)
    turn_of_budget: int = static(24)

    uses_gradient: ClassVar[bool] = True
    # One turn is a small part of the outcome, so advantages lean on the critic.
    ppo_defaults: ClassVar[dict[str, Any]] = {
        "gae_lambda": 0.6,
        "compare_rollouts": False,
        "haste": 0.05,
        "late_reward": True,
        "thrift": 0.5,
        "learning_rate": 1e-3,
        "final_rate": 0.05,
        "kl_target": 0.02,
        "entropy_weight": 0.01,
        "fading_entropy": True,
        "epochs": 5,
        "minibatch": 512,
        "critic": (128, 128),
    }

    def prepare(self, dimension: int, max_evals: int) -> Self:
        if self.controller not in CONTROLLERS:
            raise ValueError(f"controller must be one of {CONTROLLERS}, not {self.controller!r}")
        names = [move.name for move in self.allowed]
        usable = names if self.controller == "schedule" else self.choices
        if not self.schedule or not set(self.schedule) <= set(usable):
            raise ValueError(f"schedule must name some of {usable}, not {self.schedule!r}")
        policy = super().prepare(dimension, max_evals)
        return policy.replace(moves=tuple(self.moves), schedule=tuple(self.schedule))

    @property
    def allowed(self) -> list[Move]:
        """`moves`, with names looked up. The default ones take in any that are scheduled."""
        moves: list[Any] = [MOVES.get(m) if isinstance(m, str) else m for m in self.moves]
        if self.controller == "schedule" and self.moves == DEFAULT_MOVES:
            moves += [MOVES[name] for name in self.schedule if name in MOVES]
        if not moves or not all(isinstance(move, Move) and move.name for move in moves):
            raise ValueError(
                f"moves must be a tuple of named Moves and some of {tuple(MOVES)}, not "
                f"{self.moves!r}"
            )
        moves = list(dict.fromkeys(moves))
        if len({move.name for move in moves}) < len(moves):
            raise ValueError(f"moves must have distinct names, unlike {self.moves!r}")
        for move in moves:
            for need in (move.needs | move.uses) - SHOWABLE:
                raise ValueError(
                    f"move {move.name!r} needs {need!r}, not one of {sorted(SHOWABLE)}"
                )
        return moves

    @property
    def choices(self) -> tuple[str, ...]:
        scored = (name for name in self.outputs if name != SCHEDULED)
        return _distinct(*scored, *(move.name for move in self.allowed))

    @property
    def reports(self) -> tuple[str, ...]:
        own = (move.report_name for move in self.allowed)
        return _distinct(*features.reports_in(self.inputs), "flock", *own)

    def usable(self, shows: frozenset[str]) -> list[Move]:
        """The moves whose needs are met, and that no other among those replaces."""
        able = [move for move in self.allowed if move.needs <= shows]
        replaced = frozenset().union(*(move.replaces for move in able))
        return [move for move in able if move.name not in replaced]

    def observation(self, record: features.Record, move: Array, search: Search) -> Array:
        """The features that `inputs` names."""
        names = features.feature_names(self.choices, self.reports)
        usable = {move.name for move in self.usable(search.shows)}
        observation = features.observe(record, move, [n in usable for n in self.choices], search)
        if names == self.inputs:
            return observation
        return take(observation, jnp.asarray([names.index(name) for name in self.inputs]))

    def pick(self, observation: Array, search: Search) -> Array:
        """The index in `choices` of the move that has the next turn."""
        usable = [move.name for move in self.usable(search.shows)]
        if self.controller == "schedule":
            return self._scheduled(self._among(usable, self.schedule) or usable, observation)
        return search.stream.categorical("move", self._logits(observation, usable))

    def distribution(self, observation: Array) -> distrax.Distribution:
        import distrax

        if self.controller != "learned":
            raise ValueError(f'only controller="learned" can be trained, not {self.controller!r}')
        return distrax.Categorical(self._logits(observation, [m.name for m in self.allowed]))

    def _standing_for(self, name: str) -> list[str]:
        return [name, *(move.name for move in self.allowed if name in move.replaces)]

    def _among(self, usable: Sequence[str], schedule: Sequence[str]) -> list[str]:
        """The schedule with each move, or what replaces it, that is usable."""
        return [each for name in schedule for each in self._standing_for(name) if each in usable]

    def _logits(self, observation: Array, usable: Sequence[str]) -> Array:
        choices = self.choices
        barred = np.where([name in usable for name in choices], 0, _BARRED).astype(np.float32)
        flags = [f"usable: {name}" for name in choices]
        if set(flags) <= set(self.inputs):  # Training sees the observation alone.
            shown = observation[..., np.array([self.inputs.index(flag) for flag in flags])]
            barred = barred + np.float32(_BARRED) * (1 - shown)
        if self.controller == "random":
            return jnp.broadcast_to(barred, (*observation.shape[:-1], len(choices)))
        scores: Any = self._network.apply({"params": self.params}, observation)
        # A column of zeros stands for whatever has no output.
        scores = jnp.pad(scores, [(0, 0)] * (scores.ndim - 1) + [(0, 1)])
        places = {name: place for place, name in enumerate(self.outputs)}
        lean = np.float32(self.lean) + scores[..., places.get(SCHEDULED, -1), None]
        scores = own = take(scores, jnp.asarray([places.get(n, len(places)) for n in choices]))
        for move in self.allowed:  # A move starts from the score of the best that it replaces.
            replaced = np.array([name in move.replaces for name in choices])
            if replaced.any():
                best = jnp.where(replaced, own, _BARRED).max(-1, keepdims=True)
                scores += jnp.where(np.array(choices) == move.name, best, 0)
        stands_for = [[each in self._standing_for(name) for each in choices] for name in choices]
        scheduled = jnp.asarray(stands_for)[self._scheduled(self.schedule, observation)]
        if self.explores:
            return scores + barred + lean * scheduled
        lean += np.float32(self.further_lean)
        return self.sharpness * (scores + lean * scheduled) + barred

    def _scheduled(self, schedule: Sequence[str], observation: Array) -> Array:
        plan = jnp.asarray([self.choices.index(name) for name in schedule], jnp.int32)
        part = (features.progress_in(observation, self.inputs) * len(plan)).astype(jnp.int32)
        return take(plan, jnp.minimum(part, len(plan) - 1))

    @property
    def _network(self) -> Perceptron:
        return Perceptron(self.hidden, len(self.outputs))

    def initial_params(self, seed: int) -> Any:
        return initial_weights(self._network, len(self.inputs), seed)

    def exploring(self, on: bool) -> Self:
        return self.replace(explores=on)

    def widened(self) -> Self:
        """The same logits, from weights of 0 for each feature and move that had none."""
        inputs = _distinct(*self.inputs, *features.feature_names(self.choices, self.reports))
        outputs = _distinct(*self.outputs, *self.choices, SCHEDULED)
        rows, columns = len(inputs) - len(self.inputs), len(outputs) - len(self.outputs)
        first, last = "Dense_0", f"Dense_{len(self.hidden)}"
        params = {name: dict(layer) for name, layer in self.params.items()}
        params[first]["kernel"] = np.pad(params[first]["kernel"], ((0, rows), (0, 0)))
        params[last]["kernel"] = np.pad(params[last]["kernel"], ((0, 0), (0, columns)))
        params[last]["bias"] = np.pad(params[last]["bias"], (0, columns))
        return self.replace(params=params, inputs=inputs, outputs=outputs)

    def max_decisions(self, dimension: int, max_evals: int) -> int:
        # Turns grow by a share of what is spent until they reach their share of the budget.
        growing = np.log(np.iinfo(np.int32).max) / np.log1p(1 / self.turn_of_spent)
        return int(growing) + self.turn_of_budget
