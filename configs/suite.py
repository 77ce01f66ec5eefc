"""Do GELU and a squared ReLU beat ReLU across three tasks?

    scripts/actbench run configs/suite.py --test

A few minutes on two cores. It is a suite: one command runs every task into one folder, and ends with the main table.
"""

import actbench


def task(source, model):
    c = actbench.default_config()
    c.data.source = source
    c.models = [model]
    c.activations = ["relu", "gelu", "relu2"]
    return c


def get_config():
    return {
        "digits": task("digits", "mlp(width=64, depth=2)"),
        "mnist1d": task("mnist1d", "mlp(width=100, depth=2)"),
        "diabetes": task("diabetes", "mlp(width=64, depth=2)"),
    }
