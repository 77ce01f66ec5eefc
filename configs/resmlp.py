"""Does a gate help a residual MLP on MNIST-1D?

    scripts/actbench run configs/resmlp.py

About two minutes on two cores. It shows a budget that is matched in the feed-forward blocks: SwiGLU gets a hidden
width of 85 for the others' 128, and the rest of the model stays as written.
"""

import actbench


def get_config():
    c = actbench.default_config()
    c.data.source = "mnist1d"
    c.models = ["resmlp(width=64, depth=2, hidden=128)"]
    c.activations = ["gelu", "prelu", "swiglu"]
    c.train.steps = 1000
    c.train.batch_size = 100
    c.train.learning_rate = 1e-2
    c.tune.learning_rates = [3e-3, 1e-2, 3e-2, 1e-1]
    c.tune.seeds = [0]
    c.seeds = list(range(100, 105))
    return c
