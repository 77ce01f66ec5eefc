"""Can a search find an activation that beats ReLU, GELU and SiLU in a small MLP, and does evolution help?

    scripts/actbench search configs/search.py
    scripts/actbench run runs/search/confirm.py --out runs/search/confirm --test

Each command takes minutes on two cores. Evolution and random search get the same number of runs.
"""

import actbench


def get_config():
    c = actbench.default_config()
    c.data.source = "mnist1d"
    c.models = ["mlp(width=100, depth=2)"]
    c.activations = ["relu", "gelu", "silu"]
    c.baselines = ["relu", "gelu", "silu"]
    c.train.steps = 1500
    c.search.runs = 840
    c.decision.margin = 0.02
    return c
