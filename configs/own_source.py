"""Which activation untangles three spirals in a small network? The data comes from a function of your own.

    scripts/actbench run configs/own_source.py --test

Under a minute on two cores. plugins/spirals.py makes the data. Tanh loses to ReLU, and SiLU is unsettled.
"""

import actbench


def get_config():
    c = actbench.default_config()
    c.plugins = ["plugins/spirals.py"]
    c.data.source = "spirals(n=3000, noise=0.3)"
    c.models = ["mlp(width=16, depth=2)"]
    c.activations = ["relu", "tanh", "silu"]
    return c
