"""SmartSwarm exactly as Mostein (2023) has it."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxswarm.core.policy import Decision, Feedback, Proposal, Search
from jaxswarm.policies.smartswarm.actor import SharedActor, features_of
from jaxswarm.policies.smartswarm.coordinates import CoordinatePolicy, Particles
from jaxswarm.problem.layout import is_traced

_LEAST_RATIO = 1e-10  # The floor under f / f0 in the reward.


class ThesisMemory(struct.PyTreeNode):
    particles: Particles
    reference: Array  # f0; 0 until a positive value has been seen.
    negative: Array
    observation: Array  # This and the action await their reward.
    action: Array


class ThesisSmartSwarm(SharedActor, CoordinatePolicy):
    """Each step, a shared actor sets every particle's velocity in one coordinate.

    A particle observes (g - x) / W, (p - x) / W and v / W in that coordinate, the coordinate's
    index, f(x) / f0, f(g) / f0, the share of iterations done, and then the user's features. W is
    the box's width, p and g the personal and global bests, and f0 the swarm's mean initial value.
    The action `a` is normal about the actor's output; v = sqrt(D) W tanh(a) / beta; the reward is
    -log(f(x) / f0). A negative value ends the search with `Status.REFUSED`.

    Attributes:
        initial_deviation: Of the action, before training. The thesis has 1 / e in two dimensions.
    """

    initial_deviation: Any = math.exp(-0.5)

    n_outputs: ClassVar[int] = 1
    # Far fewer gradient steps than the thesis takes; `smartswarm_recipes.PRINTED_PPO` has its own.
    ppo_defaults: ClassVar[dict[str, Any]] = {
        "discount": 0.9,
        "learning_rate": 2e-3,
        "epochs": 1,
        "minibatch": 1024,
        "max_samples": 2**16,
        "entropy_weight": 0.05,
        "kl_penalty": 0.0,
        "compare_rollouts": False,
    }

    @property
    def n_observed(self) -> int:
        return 7 + self.n_features

    def initial_params(self, seed: int) -> Any:
        deviation = self.initial_deviation
        if not is_traced(deviation) and not 0 < deviation < math.inf:
            raise ValueError(f"initial_deviation must be positive, not {deviation!r}")
        xp: Any = jnp if is_traced(deviation) else np
        log_deviation = xp.asarray(xp.log(deviation), np.float32)
        return super().initial_params(seed) | {"log_deviation": log_deviation}

    def normal(self, observation: Array) -> tuple[Array, Array]:
        mean = self._outputs(observation)[..., 0]
        return mean, jnp.broadcast_to(jnp.exp(self.params["log_deviation"]), mean.shape)

    def init(self, search: Search) -> ThesisMemory:
        return ThesisMemory(
            self._scatter(search),
            reference=jnp.zeros((), search.box.dtype),
            negative=jnp.bool_(False),
            observation=jnp.zeros((self.size, self.n_observed), jnp.float32),
            action=jnp.zeros(self.size, jnp.float32),
        )

    def ask(self, memory: ThesisMemory, search: Search) -> Proposal:
        return super().ask(memory.particles, search)

    def tell(
        self, memory: ThesisMemory, feedback: Feedback, search: Search
    ) -> tuple[ThesisMemory, Decision]:
        particles, values = memory.particles.arrive(feedback, search), feedback.score.value
        finite = values < jnp.inf
        mean = jnp.where(finite, values / finite.sum(dtype=values.dtype), 0).sum()
        reference = jnp.where(memory.reference > 0, memory.reference, mean)
        unit = jnp.where(reference > 0, reference, 1)
        # A failed point counts as the worst of this step, and as no better than the start.
        worst = jnp.maximum(jnp.where(finite, values, 0).max(), unit)
        ratio = jnp.minimum(values, worst) / unit
        reward = -jnp.log(jnp.maximum(ratio, _LEAST_RATIO)).astype(jnp.float32)
        decision = Decision(memory.particles.steps > 0, memory.observation, memory.action, reward)

        best_ratio = jnp.minimum(search.best.value, worst) / unit
        observation = self._observe(particles, ratio, best_ratio, feedback, search)
        action = self._act(observation, search)
        velocity = self._top_speed(particles, search) * jnp.tanh(action).astype(values.dtype)
        negative = memory.negative | (values < 0).any()
        memory = ThesisMemory(particles.steer(velocity), reference, negative, observation, action)
        return memory, decision

    def _observe(
        self,
        particles: Particles,
        ratio: Array,
        best_ratio: Array,
        feedback: Feedback,
        search: Search,
    ) -> Array:
        box, row = search.box, particles.row
        planned = (search.max_evals - self.size).astype(jnp.float32) / (self.size * box.dimension)
        columns = [
            row(box.relative(box.difference(search.best_x, particles.position))),
            row(box.relative(box.difference(particles.best_x, particles.position))),
            row(box.relative(particles.velocity)),
            particles.coordinate,
            ratio,
            best_ratio,
            particles.iterations.astype(jnp.float32) / jnp.maximum(planned, 1),
            *row(features_of(feedback)),
        ]
        return jnp.stack([jnp.full(self.size, c.astype(jnp.float32)) for c in columns], -1)

    def iterations(self, memory: ThesisMemory, steps: Array) -> Array:
        return memory.particles.iterations

    def refuses(self, memory: ThesisMemory) -> Array:
        return memory.negative
