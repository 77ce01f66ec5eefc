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
    c.budget.match = "params"
    c.train.steps = 1500
    c.train.batch_size = 100
    c.train.learning_rate = 1e-2
    c.tune.learning_rates = [1e-2, 3e-2, 1e-1]
    c.tune.extend = 3
    c.tune.seeds = [0, 1]
    c.tune.max_seeds = 4
    c.seeds = list(range(100, 120))
    c.decision.settle_at = [5, 10]
    c.decision.margin = 0.02
    return c
