"""Does a gate help a residual MLP on MNIST-1D?

    scripts/actbench run configs/resmlp.py --test

`actbench plan` estimates the minutes on your machine. It shows a budget that is matched in the feed-forward blocks:
SwiGLU gets a hidden width of 88 for the others' 128, and the rest of the model stays as written.
"""

import actbench


def get_config():
    c = actbench.default_config()
    c.data.source = "mnist1d"
    c.models = ["resmlp(width=64, depth=2, hidden=128)"]
    c.activations = ["gelu", "prelu", "swiglu"]
    return c
