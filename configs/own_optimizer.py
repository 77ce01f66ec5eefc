"""Does GELU's standing against ReLU depend on the optimiser? LAMB is the study's, and three others are ablations.

    scripts/actbench run configs/own_optimizer.py --test

`actbench plan` estimates the minutes on your machine. plugins/optimizers.py has `lamb` and `slow_head`.
"""

import actbench


def get_config():
    c = actbench.default_config()
    c.plugins = ["plugins/optimizers.py"]
    c.data.source = "mnist1d"
    c.activations = ["relu", "gelu"]
    c.train.optimizer = "lamb"
    c.ablations = {name: {"train.optimizer": name} for name in ("adamw", "muon", "slow_head")}
    return c
