"""Does the activation matter to a small residual network on handwritten digits?

    scripts/actbench run configs/resnet.py --test

`actbench plan` estimates the minutes on your machine. It shows `resnet` in two dimensions, with batch normalisation, at
matched FLOPs.
"""

import actbench


def get_config():
    c = actbench.default_config()
    c.data.source = "digits"
    c.models = ["resnet(width=12, depth=2)"]
    c.activations = ["relu", "prelu", "swiglu"]
    c.budget.match = "flops"
    return c
