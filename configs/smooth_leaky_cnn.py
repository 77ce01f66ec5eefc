"""Has smooth_leaky earned its place in a CNN, with its knobs fixed, tuned or learned?

    scripts/reproduce smooth_leaky_cnn

About eight minutes on two cores.
Result: no. Its best form reaches 87.78 ± 0.09% on the test set, against GELU's 88.46 ± 0.13.
Data: Fashion-MNIST (Xiao, Rasul and Vollgraf), which TFDS downloads once:

    ACTBENCH_EXTRAS=prepare scripts/actbench data configs/smooth_leaky_cnn.py --prepare
"""

import actbench


def get_config():
    c = actbench.default_config()
    c.data.source = "tfds:fashion_mnist"
    c.data.val_fraction = 0.1
    c.models = ["cnn(width=16, depth=2)"]
    fixed, tuned, learned = "smooth_leaky(a=0.1, tau=1.0)", "smooth_leaky", "smooth_leaky(learn=True)"
    c.activations = ["relu", "gelu", "silu", "swiglu", fixed, tuned, learned]
    c.baselines = ["relu", "gelu", "silu"]
    c.budget.match = "params"
    c.train.steps = 850  # One pass over the training split.
    c.train.batch_size = 64
    c.train.eval_every = 425
    c.train.learning_rate = 1e-2
    c.tune.learning_rates = [1e-3, 2e-3, 5e-3, 1e-2, 2e-2, 5e-2, 1e-1]
    c.tune.knobs = {tuned: {"a": [0.01, 0.3], "tau": [0.1, 3.0]}}
    c.tune.seeds = [0]
    c.seeds = list(range(200, 210))
    c.decision.margin = 0.005
    return c
