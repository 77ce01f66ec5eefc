"""Does GELU's standing against ReLU in a deep MLP depend on the initialisation, or on batch normalisation?

    scripts/actbench run configs/ablation.py --test

`actbench plan` estimates the minutes on your machine. It shows `ablations`: each runs on the study's seeds and is tuned
equally, and the report gives its effect on each arm and says whether the verdict survives it.
"""

import actbench


def get_config():
    c = actbench.default_config()
    c.data.source = "mnist1d"
    c.models = ["mlp(width=48, depth=6)"]
    c.activations = ["relu", "gelu"]
    c.ablations = {"he": {"init": "he"}, "batch_norm": {"models.norm": "batch"}}
    return c
