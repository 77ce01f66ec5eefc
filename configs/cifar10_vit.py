"""Do SiLU, GEGLU or SwiGLU beat GELU in a vision transformer on CIFAR-10 (Krizhevsky)?

    ACTBENCH_EXTRAS=prepare scripts/actbench data configs/cifar10_vit.py --prepare    # once
    ACTBENCH_EXTRAS=cuda scripts/actbench run configs/cifar10_vit.py

Not run: it is sized for an accelerator, and has no measured time or result. The model reads 64 patches of 4 by 4
pixels, and sees the training split about 57 times.
"""

import actbench


def get_config():
    c = actbench.default_config()
    c.data.source = "tfds:cifar10"
    c.data.val_fraction = 0.1
    c.models = ["vit(width=192, depth=6, heads=3, hidden=768, dropout=0.1)"]
    c.activations = ["gelu", "silu", "geglu", "swiglu"]
    c.train.steps = 20_000
    c.train.batch_size = 128
    c.train.dtype = "bfloat16"
    c.train.learning_rate = 1e-3
    c.train.weight_decay = 0.05
    c.train.clip = 1.0
    c.train.augment = ["crop", "flip"]
    c.tune.learning_rates = [1e-4, 3e-4, 1e-3, 3e-3, 1e-2]
    c.tune.seeds = [0, 1]
    c.seeds = list(range(100, 105))
    c.decision.margin = 0.005
    return c
