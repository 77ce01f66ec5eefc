"""Does the activation matter to a small residual network on handwritten digits?

    scripts/actbench run configs/resnet.py

A few minutes on two cores. It shows `resnet` in two dimensions, with batch normalisation, at matched FLOPs.
"""

import actbench


def get_config():
    c = actbench.default_config()
    c.data.source = "digits"
    c.models = ["resnet(width=12, depth=2)"]
    c.activations = ["relu", "prelu", "swiglu"]
    c.budget.match = "flops"
    c.train.steps = 200
    c.train.batch_size = 32
    c.train.learning_rate = 1e-2
    c.tune.learning_rates = [3e-3, 3e-2, 3e-1]
    c.tune.seeds = [0]
    c.seeds = list(range(100, 103))
    return c
