"""SmartSwarm for any objective: what it sees, does and earns has no units and no origin."""

from __future__ import annotations

from typing import Any, ClassVar

import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxswarm.core.policy import Decision, Feedback, Proposal, Search, static
from jaxswarm.core.score import Score, select, take
from jaxswarm.policies.smartswarm.actor import SharedActor, features_of

_N_RIVALS = 4
_PROBE_SHARE = 0.15
_HEADROOM = 0.3  # How far below the best the optimum is taken to be, in mean gaps to the best.
_LONGEST_STRIDE, _SPREAD_WEIGHT = 1.5, 0.5


class SmartMemory(struct.PyTreeNode):
    best_x: Array  # Every move starts from the personal best.
    best: Score
    features: Array  # At the personal best.
    last_gain: Array  # For each coordinate, the latest move in it that improved the best.
    success: Array  # The recent share of moves that did: along coordinates, and across them.
    steps: Array
    velocity: Array
    observation: Array  # This and the action await their reward.
    action: Array

    @property
    def oblique(self) -> Array:
        """Whether the next step moves all coordinates, as every second one does."""
        return self.steps % 2 == 0


class SmartSwarm(SharedActor):
    """Mostein's (2023) shared actor, made independent of units, scale and offset.

    Each step a particle is dealt a line through its personal best p, the actor draws a number
    `a`, and the particle tries p + a u. Steps alternate between two kinds of line:

    - one coordinate, where u is the distance in it between two other particles q and r, or now
      and then a random length, so that a swarm which has gathered can still leave;
    - u = (leader - p) + (q - r), where the leader is the best of four particles. Such lines
      follow valleys and constraints that no coordinate does.

    The actor sees distances in units of u, and comparisons of values but never values. A move that
    improves p earns its gain times its stride |a|, and earns or pays for widening or narrowing the
    swarm. Paid for the gain alone, the actor learns timid steps toward the centre, and the swarm
    collapses before it arrives. `load_policy("smartswarm")` is trained.
    """

    hidden: tuple[int, ...] = static((32, 32))

    n_outputs: ClassVar[int] = 2
    ppo_defaults: ClassVar[dict[str, Any]] = {
        "discount": 0.0,  # A move's reward is all its own, and comes at once.
        "learning_rate": 3e-3,
        "epochs": 1,
        "minibatch": 2048,
        "entropy_weight": 0.0,  # Where few moves succeed, any bonus outweighs the reward.
        "compare_rollouts": False,
        "critic": (32, 32),
    }

    @property
    def n_observed(self) -> int:
        return 11 + 2 * self.n_features

    def normal(self, observation: Array) -> tuple[Array, Array]:
        outputs = self._outputs(observation)
        return outputs[..., 0], jnp.exp(3 * jnp.tanh(outputs[..., 1] / 3) - 0.5)

    def standardise(self, observation: Array) -> Array:
        return jnp.clip(super().standardise(observation), -10, 10)

    def init(self, search: Search) -> SmartMemory:
        position = search.sample("position", self.size)
        return SmartMemory(
            best_x=position,
            best=search.best.worst((self.size,)),
            features=jnp.zeros((self.n_features, *position.shape), jnp.float32),
            last_gain=jnp.zeros_like(position),
            success=jnp.full(2, 0.3, jnp.float32),
            steps=jnp.int32(0),
            velocity=jnp.zeros_like(position),
            observation=jnp.zeros((self.size, self.n_observed), jnp.float32),
            action=jnp.zeros(self.size, jnp.float32),
        )

    def ask(self, memory: SmartMemory, search: Search) -> Proposal:
        return Proposal(memory.best_x + memory.velocity)

    def tell(
        self, memory: SmartMemory, feedback: Feedback, search: Search
    ) -> tuple[SmartMemory, Decision]:
        before, memory = memory, _arrive(memory, feedback, search)
        reward = _reward(before, memory, search)
        decision = Decision(before.steps > 0, before.observation, before.action, reward)

        peers = self._peers(search)
        leader = peers[2]
        for rival in peers[3:]:
            ahead = search.beats(memory.best.take(rival), memory.best.take(leader))
            leader = jnp.where(ahead, rival, leader)
        line = _line(memory, peers[0], peers[1], leader, search)
        observation = _observe(memory, line, peers[2:], leader, search)
        action = self._act(observation, search)
        velocity = line * action.astype(line.dtype)[None]
        return memory.replace(velocity=velocity, observation=observation, action=action), decision

    def _peers(self, search: Search) -> Array:
        """Two different particles for each one, and then its rivals."""
        drawn = search.stream.integers("peers", (2 + _N_RIVALS, self.size), self.size)
        apart = 1 + search.stream.integers("apart", (self.size,), self.size - 1)
        return drawn.at[1].set(lax.rem(drawn[0] + apart, jnp.int32(self.size)))

    def iterations(self, memory: SmartMemory, steps: Array) -> Array:
        return jnp.maximum(steps - 1, 0) // memory.best_x.shape[0]


def _arrive(memory: SmartMemory, feedback: Feedback, search: Search) -> SmartMemory:
    improved = search.beats(feedback.score, memory.best)
    # Keeping ties lets a particle cross a plateau, or a region where the objective fails.
    kept = feedback.live & ~search.beats(memory.best, feedback.score)
    move = search.box.difference(feedback.points, memory.best_x)
    this_kind = jnp.stack([~memory.oblique, memory.oblique]) & (memory.steps > 0)
    surprise = improved.mean(dtype=jnp.float32) - memory.success
    return memory.replace(
        best_x=jnp.where(kept[None], feedback.points, memory.best_x),
        best=select(kept, feedback.score, memory.best),
        features=jnp.where(kept[None, None], features_of(feedback), memory.features),
        last_gain=jnp.where(improved[None] & (memory.velocity != 0), move, memory.last_gain),
        success=memory.success + jnp.where(this_kind, 0.2 * surprise, 0),
        steps=memory.steps + 1,
    )


def _reward(before: SmartMemory, after: SmartMemory, search: Search) -> Array:
    old, new = search.relax(before.best), search.relax(after.best)
    stride = jnp.minimum(abs(before.action), _LONGEST_STRIDE)
    earned = stride * _gain(old, new) + _SPREAD_WEIGHT * _widening(before, after, search)
    return jnp.where(new.beats(old), earned, 0)


def _gain(before: Score, after: Score) -> Array:
    """log((f(p) - f*) / (f(p') - f*)), with f* a little below the best of the swarm.

    It is 1/2 for a particle that was infeasible, or had no finite value.
    """
    sound = before.feasible_value < jnp.inf
    least = jnp.where(sound, after.value, jnp.inf).min()
    old, new = (jnp.where(sound, score.value - least, 0) for score in (before, after))
    headroom = _HEADROOM * (old / jnp.maximum(sound.sum(dtype=old.dtype), 1)).sum()
    gain = jnp.log(jnp.where(headroom > 0, (old + headroom) / (new + headroom), 1))
    return jnp.where(sound & jnp.isfinite(gain), gain, 0.5).astype(jnp.float32)


def _widening(before: SmartMemory, after: SmartMemory, search: Search) -> Array:
    """log((d'^2 + s^2) / (d^2 + s^2)): d is p's distance from the centre, s^2 the mean of d^2."""
    box = search.box
    old, new = (box.relative(box.difference(m.best_x, search.best_x)) for m in (before, after))
    centre = old.mean(1, keepdims=True)
    unit = jnp.maximum(abs(old - centre).mean(), 1e-30)  # Keeps the squares from underflowing.
    old, new = ((jnp.clip((x - centre) / unit, -1e3, 1e3) ** 2).sum(0) for x in (old, new))
    typical = old.mean() + 1e-9
    return jnp.log((new + typical) / (old + typical)).astype(jnp.float32)


def _line(memory: SmartMemory, first: Array, second: Array, leader: Array, search: Search) -> Array:
    """Each particle's u, of shape (dimension, particles)."""
    box, best_x = search.box, memory.best_x
    apart = box.difference(take(best_x, first), take(best_x, second))
    oblique = box.difference(take(best_x, leader), best_x) + apart
    chance, length = search.stream.uniform_pair("probe", (1, best_x.shape[1]), box.dtype)
    probing = (chance < _PROBE_SHARE) | (apart == 0)
    index = lax.broadcasted_iota(jnp.int32, best_x.shape, 0)
    straight = jnp.where(probing, box.width * length**3, abs(apart))
    straight = jnp.where(index == memory.steps // 2 % box.dimension, straight, 0)
    return jnp.where(memory.oblique & (oblique != 0).any(0, keepdims=True), oblique, straight)


def _observe(
    memory: SmartMemory, line: Array, rivals: Array, leader: Array, search: Search
) -> Array:
    box, best_x = search.box, memory.best_x
    # Squares of u itself would underflow long before the search has converged.
    line = box.relative(line)
    length = abs(line).sum(0)
    length = jnp.where(length > 0, length, 1)
    heading = line / length[None]
    weights = heading / jnp.maximum((heading * heading).sum(0, keepdims=True), 1e-30)

    def along(step: Array) -> Array:
        """The multiple of u that comes closest to this step, softly limited to 4."""
        multiple = jnp.clip((weights * box.relative(step)).sum(0) / length, -1e4, 1e4)
        return multiple * lax.rsqrt(1 + multiple * multiple / 16)

    def size(step: Array) -> Array:
        """From 0 to 1 as this step goes from much shorter than u to much longer."""
        root = jnp.sqrt((abs(weights) * abs(box.relative(step))).sum(0))
        return root / (root + jnp.sqrt(length))

    to_best = box.difference(search.best_x, best_x)
    behind = search.beats(memory.best.take(rivals), memory.best[None])
    columns = [
        along(to_best),
        along(box.difference(take(best_x, leader), best_x)),
        along(to_best - to_best.mean(1, keepdims=True)),  # To the swarm's centre.
        along(memory.last_gain),
        size(memory.last_gain),
        size(abs(to_best).mean(1, keepdims=True)),
        behind.mean(0, dtype=jnp.float32),
        memory.oblique,
        jnp.where(memory.oblique, memory.success[1], memory.success[0]),
        search.progress,
        jnp.float32(box.dimension**-0.5),
        # A feature may have a direction, as a gradient has, or none.
        *(memory.features * heading.astype(jnp.float32)[None]).sum(1),
        *(memory.features * abs(heading).astype(jnp.float32)[None]).sum(1),
    ]
    return jnp.stack([jnp.full(length.shape, c.astype(jnp.float32)) for c in columns], -1)
