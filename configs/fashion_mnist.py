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
    c.models = ["cnn(width=16, depth=2)"]
    c.activations = ["relu", "gelu", "swiglu"]
    return c
