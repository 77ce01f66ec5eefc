"""Which activation gives a digit classifier the best Brier score? A metric of your own selects and decides.

    scripts/actbench run configs/own_metric.py --test

Under a minute on two cores. plugins/metrics.py has the Brier score. Both findings are unsettled.
"""

import actbench


def get_config():
    c = actbench.default_config()
    c.plugins = ["plugins/metrics.py"]
    c.data.source = "digits"
    c.data.metrics = ["brier", "macro_f1"]
    c.activations = ["relu", "tanh", "gelu"]
    c.decision.metric = "brier"
    return c
