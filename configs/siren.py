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
    c.models = ["mlp(width=128, depth=3)"]
    c.activations = ["relu", "tanh", "gelu", "sine(omega=30)"]  # The sine brings SIREN's initialisation.
    c.baselines = ["relu", "tanh", "gelu"]
    c.budget.match = "time"  # Each arm takes as many steps as fit into ReLU's time.
    return c
