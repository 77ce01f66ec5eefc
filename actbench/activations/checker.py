"""Mathematical checks of an activation's code."""

import numpy as np

from actbench.activations.curve import Curve
from actbench.activations.definition import Activation


def vet(activation: Activation) -> list[str]:
    """Warnings from a quick check of a user's activation. `resolve` has refused those that cannot be used at all."""
    if activation.definition.source is None or activation.definition.kind == "vector":
        return []
    z = np.concatenate([-np.logspace(-4, 4, 33), [0], np.logspace(-4, 4, 33)])
    curve = Curve(activation, "float32")
    bad = z[~np.isfinite(curve.value(z) + curve.slope(z))]
    return [f"{activation.definition.name} or its slope is not finite at z = {at:g} in float32" for at in bad[:1]]
