"""Does GELU or SwiGLU beat ReLU in a small convolutional network on Fashion-MNIST (Xiao, Rasul and Vollgraf)?

    ACTBENCH_EXTRAS=prepare scripts/actbench data configs/fashion_mnist.py --prepare    # once
    scripts/actbench run configs/fashion_mnist.py --test

`actbench plan` estimates the minutes on your machine. It shows a TFDS data set in a study: validation is carved from
the training split, and the official test split stays sealed until the look.
"""

import actbench


def get_config():
    c = actbench.default_config()
    c.data.source = "tfds:fashion_mnist"
    c.models = ["cnn(width=16, depth=2)"]
    c.activations = ["relu", "gelu", "swiglu"]
    return c
