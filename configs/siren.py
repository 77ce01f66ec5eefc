"""How much better does a sine fit a photograph than ReLU, tanh and GELU do (Sitzmann et al. 2020)?

    scripts/reproduce siren

About six minutes on two cores.
Result: 20.37 ± 0.05 dB on held-out pixels, against 18.71 ± 0.11 for tanh, the best of the others.
Data: a photograph by danielbuechele (CC BY 2.0), which ships with scikit-learn.
"""

from importlib.resources import files

import actbench


def get_config():
    c = actbench.default_config()
    c.data.source = str(files("sklearn.datasets.images") / "china.jpg")
    c.data.val_fraction = c.data.test_fraction = 0.02
    c.models = ["mlp(width=128, depth=3)"]
    c.activations = ["relu", "tanh", "gelu", "sine(omega=30)"]  # The sine brings SIREN's initialisation.
    c.baselines = ["relu", "tanh", "gelu"]
    c.train.optimizer = "adam"
    c.train.steps = 1500
    c.train.batch_size = 512
    c.train.eval_every = 300
    c.train.learning_rate = 1e-4
    c.tune.learning_rates = [1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1, 3e-1]
    c.tune.seeds = [0]
    c.seeds = list(range(100, 105))
    c.decision.margin = 0.5
    return c
