"""How much better does a sine fit a photograph than ReLU does?

    scripts/actbench run configs/siren.py

A few minutes on two cores. It shows a coordinate `mlp`, which with `sine` is SIREN (Sitzmann et al. 2020): that arm
brings its own initialisation. The photograph ships with scikit-learn.
"""

from importlib.resources import files

import actbench


def get_config():
    c = actbench.default_config()
    c.data.source = str(files("sklearn.datasets.images") / "flower.jpg")
    c.data.val_fraction = c.data.test_fraction = 0.05
    c.models = ["mlp(width=64, depth=3)"]
    c.activations = ["relu", "sine(omega=30)"]
    c.decision.margin = 0.5
    c.train.steps = 500
    c.train.batch_size = 1024
    c.train.learning_rate = 1e-3
    c.tune.learning_rates = [1e-4, 1e-3, 1e-2, 1e-1]
    c.tune.seeds = [0]
    c.seeds = list(range(100, 103))
    return c
