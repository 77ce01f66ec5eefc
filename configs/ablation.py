"""Does GELU's standing against ReLU in a deep MLP depend on the initialisation, or on batch normalisation?

    scripts/actbench run configs/ablation.py

A few minutes on two cores. It shows `ablations`: each runs on the study's seeds and is tuned equally, and the report
gives its effect on each arm and says whether the verdict survives it.
"""

import actbench


def get_config():
    c = actbench.default_config()
    c.data.source = "mnist1d"
    c.models = ["mlp(width=48, depth=6)"]
    c.activations = ["relu", "gelu"]
    c.ablations = {"he": {"init": "he"}, "batch_norm": {"models.norm": "batch"}}
    c.train.steps = 600
    c.train.batch_size = 100
    c.train.learning_rate = 1e-2
    c.tune.learning_rates = [1e-3, 1e-2, 1e-1]
    c.tune.seeds = [0]
    c.seeds = list(range(100, 105))
    return c
