"""Which activations let a plain MLP train at 2, 8 and 32 layers, and how much is the initialisation's doing?

    scripts/actbench run configs/depth.py

It has 54 arms, and `actbench plan` estimates the minutes on your machine. results/depth has this question under a
recipe of its own, which `scripts/reproduce depth` trains again.
Data: MNIST-1D (Greydanus and Kobak) is generated on the spot.
"""

import actbench


def get_config():
    c = actbench.default_config()
    c.data.source = "mnist1d"
    c.models = [f"mlp(width=64, depth={depth})" for depth in (2, 8, 32)]
    c.activations = ["relu", "sigmoid", "tanh", "gelu", "silu", "selu"]
    c.ablations = {"he": {"init": "he"}, "critical": {"init": "critical"}}
    return c
