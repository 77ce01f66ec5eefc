"""Points on spiral arms, each arm a class."""

import numpy as np

import actbench


@actbench.source
def spirals(n=1000, arms=3, noise=0.25):
    rng = np.random.default_rng(0)  # Every call must give the same data.
    y, radius = np.arange(n) % arms, rng.uniform(0.1, 1, n)
    angle = 2 * np.pi * (y / arms + 2 * radius) + rng.normal(0, noise, n)
    return {"x": radius[:, None] * np.column_stack([np.cos(angle), np.sin(angle)]), "y": y}
