"""Does any activation beat a linear model at predicting the progression of diabetes?

    scripts/actbench run configs/mlp.py --test

Under a minute on two cores. It shows `mlp` on a regression, with `linear` as a reference row that gets no verdict.
"""

import actbench


def get_config():
    c = actbench.default_config()
    c.data.source = "diabetes"
    c.models = ["linear", "mlp(width=64, depth=2, dropout=0.1)"]
    c.activations = ["relu", "prelu", "swiglu"]
    return c
