"""Has smooth_leaky earned its place in an MLP, with its knobs fixed, tuned or learned?

    scripts/actbench run configs/smooth_leaky_mlp.py --test

`actbench plan` estimates the minutes on your machine. results/smooth_leaky_mlp has this question under a recipe of its
own, which `scripts/reproduce smooth_leaky_mlp` trains again.
Data: MNIST-1D (Greydanus and Kobak) is generated on the spot.
"""

import actbench


def get_config():
    c = actbench.default_config()
    c.data.source = "mnist1d"
    c.models = ["mlp(width=100, depth=2)"]
    fixed, tuned, learned = "smooth_leaky(a=0.1, tau=1.0)", "smooth_leaky", "smooth_leaky(learn=True)"
    c.activations = ["relu", "gelu", "silu", "swiglu", fixed, tuned, learned]
    c.baselines = ["relu", "gelu", "silu"]
    c.tune.knobs = {tuned: {"a": [0.01, 0.3], "tau": [0.1, 3.0]}}
    c.tune.trials = 12  # Each trial of the tuned form has one setting of its knobs, so it needs more than the grid's.
    return c
