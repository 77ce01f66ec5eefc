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
    c.train.schedule = "wsd"
    c.train.epochs = 20
    c.ablations = {name: {"train.optimizer": name} for name in ("adamw", "muon", "slow_head")}
    c.tune.learning_rates = [3e-3, 1e-2, 3e-2, 1e-1, 3e-1]
    c.seeds = list(range(100, 105))
    c.decision.margin = 0.02
    return c
