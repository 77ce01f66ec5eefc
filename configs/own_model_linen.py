"""Does a gate help a model of your own, written in Flax Linen?

    scripts/actbench run configs/own_model_linen.py --test

`actbench plan` estimates the minutes on your machine. The model is in plugins/linen_model.py. It has batch statistics
and dropout.
"""

import actbench


def get_config():
    c = actbench.default_config()
    c.plugins = ["plugins/linen_model.py"]
    c.data.source = "digits"
    c.models = ["pooled(width=32)"]
    c.activations = ["relu", "swiglu"]
    return c
