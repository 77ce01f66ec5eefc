"""Has smooth_leaky or SwiGLU earned its place against ReLU, GELU and SiLU in a small MLP?

    scripts/actbench run configs/quickstart.py --test

Under a minute on two cores. MNIST-1D (Greydanus and Kobak) is generated on the spot, so nothing is downloaded. Every
arm is tuned over the same rates and weight decays, and seeds are added until each candidate has a finding.
docs/studies.md quotes one, and `scripts/reproduce quickstart` compares a fresh run with the shipped one.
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
