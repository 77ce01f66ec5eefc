"""Does a gate help a model of your own, written in Flax NNX?

    scripts/actbench run configs/own_model_nnx.py --test

`actbench plan` estimates the minutes on your machine. The model is in plugins/nnx_model.py. It scans over its blocks,
and has batch statistics and dropout.
"""

import actbench


def get_config():
    c = actbench.default_config()
    c.plugins = ["plugins/nnx_model.py"]
    c.data.source = "mnist1d"
    c.models = ["scanned(width=32, depth=2)"]
    c.activations = ["relu", "swiglu"]
    return c
