"""Does a gate help a vision transformer on handwritten digits?

    scripts/actbench run configs/vit.py --test

`actbench plan` estimates the minutes on your machine. It shows `vit` on 16 patches of 2 by 2 pixels. The arms keep
their widths, and the gated one, whose steps cost more, gets fewer of them.
"""

import actbench


def get_config():
    c = actbench.default_config()
    c.data.source = "digits"
    c.models = ["vit(width=32, depth=2, heads=4, hidden=64)"]
    c.activations = ["gelu", "geglu"]
    c.budget.match = "flops"
    c.budget.adjust = "steps"
    return c
