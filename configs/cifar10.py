"""Do GELU, SiLU or SwiGLU beat ReLU in a residual network on CIFAR-10 (Krizhevsky)?

    ACTBENCH_EXTRAS=prepare scripts/actbench data configs/cifar10.py --prepare    # once
    ACTBENCH_EXTRAS=cuda scripts/actbench run configs/cifar10.py

Not run: it is sized for an accelerator, and has no measured time or result. It shows crop and flip, which are the same
for all arms. The network has twenty layers, and sees the training split about 28 times.
"""

import actbench


def get_config():
    c = actbench.default_config()
    c.data.source = "tfds:cifar10"
    c.data.val_fraction = 0.1
    c.models = ["resnet(width=16, depth=9)"]
    c.activations = ["relu", "gelu", "silu", "swiglu"]
    c.train.steps = 10_000
    c.train.batch_size = 128
    c.train.learning_rate = 1e-2
    c.train.weight_decay = 0.05
    c.train.augment = ["crop", "flip"]
    c.tune.learning_rates = [1e-3, 3e-3, 1e-2, 3e-2, 1e-1]
    c.tune.seeds = [0]
    c.seeds = list(range(100, 105))
    return c
