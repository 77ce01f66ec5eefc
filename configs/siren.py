"""In the same time, does a sine fit a photograph better than ReLU, tanh and GELU do (Sitzmann et al. 2020)?

    scripts/reproduce siren

About three minutes on two cores. The steps follow from this machine's speed, so another may give other scores.
Result: 19.85 ± 0.04 dB on held-out pixels, against 18.60 ± 0.09 for tanh, the best of the others.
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
    c.budget.match = "time"  # ReLU takes 1,500 steps, and each other arm as many as fit into that time.
    c.train.optimizer = "adam"
    c.train.steps = 1500
    c.train.batch_size = 512
    c.train.eval_every = 300
    c.train.learning_rate = 1e-4
    c.tune.learning_rates = [1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1, 3e-1]
    c.tune.extend = 2
    c.tune.seeds = [0]
    c.tune.max_seeds = 4
    c.seeds = list(range(100, 110))
    c.decision.settle_at = [5]
    c.decision.margin = 0.5
    return c
