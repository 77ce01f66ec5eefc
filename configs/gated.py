"""Do gated feed-forward blocks beat plain ones in a small transformer, as they do in Shazeer's T5 (2020)?

    scripts/reproduce gated

About 40 minutes on two cores. The warm-up is tuned beside the rate, and seeds are added until no candidate could win.
Result: none wins. SwiGLU's test loss is 1.972 ± 0.018, against GELU's 1.971 ± 0.011.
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
    c.tune.learning_rates = [2.5e-3, 5e-3, 1e-2, 2e-2]
    c.tune.extend = 3
    c.tune.recipe = {"train.warmup_steps": [40, 400]}
    c.tune.seeds = [0]
    c.tune.max_seeds = 4
    c.seeds = list(range(100, 115))
    c.decision.settle_at = [5, 10]
    c.decision.margin = 0.01
    c.decision.max_time_ratio = c.decision.max_memory_ratio = 1.5
    return c
