"""A physics-informed network: which activations can solve a differential equation from its residual alone?

    scripts/actbench run configs/physics.py --test

Under two minutes on two cores. plugins/poisson.py has the equation, as a loss on the second derivative. ReLU loses to
tanh, because its second derivative is 0, and the report warns of that. The solution is used to tune and to score, never
to train.
"""

import actbench


def get_config():
    c = actbench.default_config()
    c.plugins = ["plugins/poisson.py"]
    c.data.source = "interval(n=1000)"
    c.data.scale = False  # The loss differentiates in x, so x and u must keep the equation's units.
    c.train.loss = "residual"
    c.models = ["mlp(width=32, depth=2)"]
    c.activations = ["tanh", "silu", "gelu", "relu"]
    c.train.steps = 2000
    c.train.select = "last"
    return c
