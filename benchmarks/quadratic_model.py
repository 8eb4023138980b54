"""A candidate move that moves.py weighs against the portfolio's own."""

import jax.numpy as jnp
import numpy as np

import jaxswarm


class QuadraticModel(jaxswarm.Policy):
    """Fits a full quadratic to a Gaussian sample, and moves the sample to its minimum.

    The sample takes the shape of the model's contours, and shrinks as fast as the fit is good.
    """

    def default_particles(self, dimension, max_evals):
        return 3 * (dimension + 1) * (dimension + 2) // 4

    def init(self, search):
        return search.sample("centre", 1), 0.2 * jnp.diag(search.box.width[:, 0])

    def ask(self, memory, search):
        centre, shape = memory
        draws = search.stream.normal("draws", (len(centre), self.size), centre.dtype)
        return jaxswarm.Proposal(centre + shape @ draws.at[:, 0].set(0))

    def tell(self, memory, feedback, search):
        centre, shape = memory
        z = jnp.linalg.solve(shape, feedback.points - centre)
        values = feedback.score.value - feedback.score.value.mean()
        upper = np.triu_indices(len(z))
        terms = jnp.concatenate([z, z[upper[0]] * z[upper[1]], jnp.ones_like(z[:1])])
        fit = jnp.linalg.solve(terms @ terms.T + 1e-9 * jnp.eye(len(terms)), terms @ values)
        misfit = jnp.sqrt(3 * ((fit @ terms - values) ** 2).sum() / (values**2).sum())
        half = jnp.zeros_like(shape).at[upper].set(fit[len(z) : -1])
        bends, axes = jnp.linalg.eigh(half + half.T)
        bends = abs(bends) + (0.3 * misfit + 1e-9) * abs(bends).max()
        step = -axes @ (axes.T @ fit[: len(z)] / bends)
        reach = jnp.linalg.norm(step) / len(z) ** 0.5
        stretch = (bends / jnp.exp(jnp.log(bends).mean())) ** -0.4
        shrink = jnp.clip(jnp.maximum(misfit**0.5, 0.5 * reach), 0.1, 1.1 - 0.25 * (reach < 1))
        centre = search.box.confine(centre + shape @ step[:, None] / jnp.maximum(reach / 2, 1))
        shape = shrink * shape @ (axes * stretch)
        alive = abs(search.box.relative(shape)).max() > 1e-9
        fresh = self.init(search)
        return (jnp.where(alive, centre, fresh[0]), jnp.where(alive, shape, fresh[1])), None
