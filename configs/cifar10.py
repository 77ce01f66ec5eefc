"""Do GELU, SiLU or SwiGLU beat ReLU in a residual network on CIFAR-10 (Krizhevsky)?

    ACTBENCH_EXTRAS=prepare scripts/actbench data configs/cifar10.py --prepare    # once
    ACTBENCH_EXTRAS=cuda scripts/actbench run configs/cifar10.py

Not run: it is sized for an accelerator, and has no measured time or result. It shows crop and flip, which are the same
for all arms. The network has twenty layers, and sees the training split 30 times.
"""

import actbench


def get_config():
    c = actbench.default_config()
    c.data.source = "tfds:cifar10"
    c.models = ["resnet(width=16, depth=9)"]
    c.activations = ["relu", "gelu", "silu", "swiglu"]
    c.train.epochs = 30
    c.train.batch_size = 128
    c.train.augment = ["crop", "flip"]
    return c
