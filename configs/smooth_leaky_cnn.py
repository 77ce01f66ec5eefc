"""Has smooth_leaky earned its place in a CNN, with its knobs fixed, tuned or learned?

    scripts/actbench run configs/smooth_leaky_cnn.py --test

`actbench plan` estimates the minutes on your machine. results/smooth_leaky_cnn has this question under a recipe of its
own, which `scripts/reproduce smooth_leaky_cnn` trains again.
Data: Fashion-MNIST (Xiao, Rasul and Vollgraf), which TFDS downloads once:
    ACTBENCH_EXTRAS=prepare scripts/actbench data configs/smooth_leaky_cnn.py --prepare
"""

import actbench


def get_config():
    c = actbench.default_config()
    c.data.source = "tfds:fashion_mnist"
    c.models = ["cnn(width=16, depth=2)"]
    fixed, tuned, learned = "smooth_leaky(a=0.1, tau=1.0)", "smooth_leaky", "smooth_leaky(learn=True)"
    c.activations = ["relu", "gelu", "silu", "swiglu", fixed, tuned, learned]
    c.baselines = ["relu", "gelu", "silu"]
    c.tune.knobs = {tuned: {"a": [0.01, 0.3], "tau": [0.1, 3.0]}}
    c.tune.trials = 12  # Each trial of the tuned form has one setting of its knobs, so it needs more than the grid's.
    return c
