"""Do gated feed-forward blocks beat plain ones in a small transformer, as they do in Shazeer's T5 (2020)?

    scripts/actbench run configs/gated.py --test

It can take hours on two cores, and `actbench plan` estimates the time. results/gated has this question under a recipe
of its own, which `scripts/reproduce gated` trains again.
Data: save data/tinyshakespeare/input.txt of github.com/karpathy/char-rnn as data/tinyshakespeare.txt in this checkout.
"""

import actbench


def get_config():
    c = actbench.default_config()
    c.data.source = "../data/tinyshakespeare.txt"
    c.models = ["transformer(width=64, depth=2, heads=4, hidden=256, context=32, bias=False, norm=rms)"]
    c.activations = ["relu", "gelu", "silu", "glu", "bilinear", "reglu", "swiglu", "geglu"]
    c.baselines = ["relu", "gelu"]
    return c
