"""Does ConvNeXt need its GELU? A small one on handwritten digits.

    scripts/actbench run configs/convnext.py --test

`actbench plan` estimates the minutes on your machine. It shows `convnext` with every setting at its default.
"""

import actbench


def get_config():
    c = actbench.default_config()
    c.data.source = "digits"
    c.models = ["convnext"]
    c.activations = ["gelu", "relu", "swiglu"]
    return c
