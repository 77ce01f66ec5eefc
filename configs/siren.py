"""In the same time, does a sine fit a photograph better than ReLU, tanh and GELU do (Sitzmann et al. 2020)?

    scripts/actbench run configs/siren.py --test

About a minute on two cores, and the sine wins. The steps follow from the machine's speed, so another may give other
scores. results/siren has this question under a recipe of its own, which `scripts/reproduce siren` trains again.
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
