"""Six activations in an MLP on Fashion-MNIST, by the recipe of Tutorial 3 of the UvA Deep Learning course (Lippe).

    scripts/reproduce fashion_mnist

About half an hour on two cores. The swap stage is the published recipe, on five seeds where the tutorial has one. The
tuned stage gives every arm the same search for its rate.
Result: a test accuracy of 88.67% for ReLU, where the tutorial has 88.62 in PyTorch and 88.65 in JAX.
Data: Debian's package dataset-fashion-mnist, or any folder with the four IDX files of Xiao, Rasul and Vollgraf.
"""

import actbench

STEPS_PER_EPOCH = 50_000 // 256  # The tutorial drops each epoch's last, short batch.


def get_config():
    c = actbench.default_config()
    c.data.source = "/usr/share/datasets/fashion-mnist"
    c.data.val_fraction = 1 / 6
    c.data.split = "random"
    c.data.pixel_mean = [0.5]
    c.data.pixel_std = [0.5]
    c.models = ["mlp(width=(512, 256, 256, 128), depth=4)"]
    c.activations = ["relu", "sigmoid", "tanh", "leaky_relu(alpha=0.1)", "elu", "silu"]
    c.baselines = ["relu"]
    c.init = "uniform"  # This is PyTorch's default, for the biases too.
    c.train.optimizer = "sgd"
    c.train.learning_rate = 0.01
    c.train.momentum = 0.9
    c.train.clip = None
    c.train.schedule = "constant"
    c.train.batch_size = 256
    c.train.steps = 50 * STEPS_PER_EPOCH
    c.train.eval_every = STEPS_PER_EPOCH
    c.train.patience = 7
    c.tune.learning_rates = [0.01, 0.03, 0.1, 0.3]
    c.tune.seeds = [0]
    c.tune.extend = 1
    c.tune.max_seeds = None
    c.seeds = list(range(100, 105))
    c.profile.enabled = False
    c.probes.enabled = False
    return c
