"""Batches of searches in other libraries. Each returns a function that runs the batch."""

import jax
import jax.numpy as jnp
from evosax import algorithms

from jaxswarm.moves.swarm import ACCELERATION, INERTIA


def evosax_pso(fun, side, searches, particles, dimension, iterations):
    """With our coefficients. It draws a random pair for each particle, and we for each variable."""
    swarm = algorithms.PSO(particles, jnp.zeros(dimension))
    params = swarm.default_params.replace(
        inertia_coeff=INERTIA, cognitive_coeff=ACCELERATION, social_coeff=ACCELERATION
    )

    def start(key):
        points = jax.random.uniform(key, (particles, dimension), minval=-side, maxval=side)
        return swarm.init(key, points, jax.vmap(fun)(points), params)

    return _evosax_batch(swarm, params, start, fun, side, searches, iterations - 1)


def evosax_cma(fun, side, searches, population, dimension, iterations):
    strategy = algorithms.CMA_ES(population, jnp.zeros(dimension))
    params = strategy.default_params.replace(std_init=jnp.float32(0.4 * side))

    def start(key):
        mean = jax.random.uniform(key, (dimension,), minval=-0.8 * side, maxval=0.8 * side)
        return strategy.init(key, mean, params)

    return _evosax_batch(strategy, params, start, fun, side, searches, iterations)


def _evosax_batch(algorithm, params, start, fun, side, searches, iterations):
    """`jit(vmap(scan))`, with points clipped to the box."""

    def step(state, key):
        points, state = algorithm.ask(key, state, params)
        points = jnp.clip(points, -side, side)
        return algorithm.tell(key, points, jax.vmap(fun)(points), state, params)[0], None

    def search(key):
        keys = jax.random.split(key, iterations + 1)
        return jax.lax.scan(step, start(keys[0]), keys[1:])[0].best_fitness

    keys = jax.random.split(jax.random.key(0), searches)
    batch = jax.jit(jax.vmap(search)).lower(keys).compile()
    return lambda: batch(keys)
