"""Has smooth_leaky or SwiGLU earned its place against ReLU, GELU and SiLU in a small MLP?

    scripts/actbench run configs/quickstart.py --test

About a minute on two cores. MNIST-1D (Greydanus and Kobak) is generated on the spot, so nothing is downloaded. Every
arm is tuned over the same rates, and the grid grows while a best rate is on its edge. Then seeds are added until each
candidate is settled, at 5, 10 or 20. The README shows one finding, and `scripts/reproduce quickstart` compares a
fresh run with them.
"""

import actbench


def get_config():
    c = actbench.default_config()
    c.data.source = "mnist1d"
    c.models = ["mlp(width=100, depth=2)"]
    c.activations = ["relu", "gelu", "silu", "swiglu", "smooth_leaky(a=0.1, tau=1.0)"]
    c.baselines = ["relu", "gelu", "silu"]
    c.decision.margin = 0.02  # The test split has 1,000 examples, which cannot resolve the default of half a point.
    return c
