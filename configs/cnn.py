"""Which activation suits the convolutional network of MNIST-1D (Greydanus and Kobak)?

    scripts/actbench run configs/cnn.py --test

About a minute on two cores. It shows `cnn` in one dimension, as the authors lay it out, with 5,210 parameters.
"""

import actbench


def get_config():
    c = actbench.default_config()
    c.data.source = "mnist1d"
    c.models = ["cnn(width=25, depth=3, kernel=(5, 3, 3), padding=1, growth=1)"]
    c.activations = ["relu", "prelu", "swiglu"]
    return c
