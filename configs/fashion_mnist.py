"""Does GELU or SwiGLU beat ReLU in a small convolutional network on Fashion-MNIST (Xiao, Rasul and Vollgraf)?

    ACTBENCH_EXTRAS=prepare scripts/actbench data configs/fashion_mnist.py --prepare    # once
    scripts/actbench run configs/fashion_mnist.py

About five minutes on two cores, once the data is prepared. It shows a TFDS data set in a study: validation is carved
from the training split, and the official test split stays sealed. Each arm reaches 89 to 90% on validation.
"""

import actbench


def get_config():
    c = actbench.default_config()
    c.data.source = "tfds:fashion_mnist"
    c.data.val_fraction = 0.1
    c.models = ["cnn(width=16, depth=2)"]
    c.activations = ["relu", "gelu", "swiglu"]
    c.train.steps = 2000
    c.train.batch_size = 64
    c.train.learning_rate = 1e-2
    c.train.eval_every = 500
    c.tune.learning_rates = [1e-3, 3e-3, 1e-2, 3e-2]
    c.tune.seeds = [0]
    c.seeds = list(range(100, 103))
    return c
