"""Do SiLU, GEGLU or SwiGLU beat GELU in a vision transformer on CIFAR-10 (Krizhevsky)?

    ACTBENCH_EXTRAS=prepare scripts/actbench data configs/cifar10_vit.py --prepare    # once
    ACTBENCH_EXTRAS=cuda scripts/actbench run configs/cifar10_vit.py

Not run: it is sized for an accelerator, and has no measured time or result. The model reads 64 patches of 4 by 4
pixels, and sees the training split 60 times.
"""

import actbench


def get_config():
    c = actbench.default_config()
    c.data.source = "tfds:cifar10"
    c.models = ["vit(width=192, depth=6, heads=3, hidden=768, dropout=0.1)"]
    c.activations = ["gelu", "silu", "geglu", "swiglu"]
    c.train.epochs = 60
    c.train.batch_size = 128
    c.train.dtype = "bfloat16"
    c.train.augment = ["crop", "flip"]
    return c
