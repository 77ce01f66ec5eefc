"""Poisson's equation u'' = -pi^2 sin(pi x) on [-1, 1], with u(-1) = u(1) = 0. Its solution is sin(pi x)."""

import jax
import jax.numpy as jnp
import numpy as np

import actbench


@actbench.source
def interval(n=1000):
    """Points of the interval, with the known solution as their target."""
    x = np.linspace(-1, 1, n)
    return {"x": x, "y": np.sin(np.pi * x)}


@actbench.loss
def residual(model, x, y, boundary_weight=10.0):
    """The squared residual of the equation at each point, and the boundary's. It never reads the solution, y."""

    def u(point):
        return model(point.reshape(1, 1))[0, 0]

    points = x[:, 0]
    equation = jax.vmap(jax.grad(jax.grad(u)))(points) + jnp.pi**2 * jnp.sin(jnp.pi * points)
    boundary = model(jnp.array([[-1.0], [1.0]]))
    return jnp.square(equation) + boundary_weight * jnp.square(boundary).mean()
