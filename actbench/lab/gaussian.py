"""The second moment of an activation under a standard normal input, from which its gain follows."""

import numpy as np

from actbench.activations import Activation
from actbench.activations.curve import Curve
from actbench.lab.plane import expect_pair
from actbench.lab.quadrature import expect

VECTOR_WIDTH = 64
"""The width at which a vector activation is measured when no layer gives one."""


def normal_rows(width: int) -> np.ndarray:
    """A fixed sample of standard normal vectors, stratified in each coordinate."""
    from scipy.special import ndtri

    count = max(64, 2**18 // width)
    strata = np.tile(np.arange(count)[:, None], width)
    generator = np.random.default_rng(0)
    return ndtri((generator.permuted(strata, axis=0) + generator.random(strata.shape)) / count)


def second_moment(activation: Activation, width: int = VECTOR_WIDTH) -> float:
    """E[f(Z)^2] for a standard normal Z, rounded so that machines agree on it. It is not finite if the integral is not.

    For two inputs it is E[f(G, U)^2], which for a gate times u equals the second moment of the gate. A vector
    activation's depends on the width of its layer, and is a Monte Carlo estimate.
    """
    curve = Curve(activation)
    with np.errstate(all="ignore"):
        if curve.activation.definition.kind == "vector":
            moment = np.mean(curve.rows(normal_rows(width)) ** 2)
        elif activation.two_inputs:
            (moment,) = expect_pair(lambda g, u: [curve.value(g, u) ** 2], rtol=max(1e-11, curve.epsilon))
        else:
            (moment,) = expect(lambda z: [curve.value(z) ** 2])
    return float(f"{moment:.8g}")
