"""Does GELU's standing against ReLU depend on the optimiser? LAMB is the study's, and three others are ablations.

    scripts/actbench run configs/own_optimizer.py

Under two minutes on two cores. plugins/optimizers.py has `lamb` and `slow_head`. GELU is equivalent to ReLU under LAMB,
and five seeds leave the comparison inconclusive under the other three.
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
