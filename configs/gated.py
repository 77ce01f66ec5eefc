"""Do gated feed-forward blocks beat plain ones in a small transformer, as they do in Shazeer's T5 (2020)?

    scripts/reproduce gated

About 26 minutes on two cores.
Result: not with this recipe. The best gated arm, ReGLU, has a test loss of 2.045 ± 0.022, against GELU's 1.992 ± 0.008.
gated_warmup.py looks for the cause.
Data: save data/tinyshakespeare/input.txt of github.com/karpathy/char-rnn as data/tinyshakespeare.txt in this checkout.
"""

import actbench


def get_config():
    c = actbench.default_config()
    c.data.source = "../data/tinyshakespeare.txt"
    c.data.val_fraction = c.data.test_fraction = 0.05
    c.models = ["transformer(width=64, depth=2, heads=4, hidden=256, context=32, bias=False, norm=rms)"]
    c.activations = ["relu", "gelu", "silu", "glu", "bilinear", "reglu", "swiglu", "geglu"]
    c.baselines = ["relu", "gelu"]
    c.budget.match = "params"
    c.init = "gpt2"
    c.train.steps = 800
    c.train.batch_size = 32
    c.train.beta2 = 0.99
    c.train.weight_decay = 0.1
    c.train.clip = 1.0
    c.train.eval_every = 200
    c.train.learning_rate = 1e-2
    c.tune.learning_rates = [1e-3, 3e-3, 1e-2, 3e-2, 1e-1]
    c.tune.seeds = [0]
    c.seeds = list(range(100, 105))
    c.decision.margin = 0.01
    return c
