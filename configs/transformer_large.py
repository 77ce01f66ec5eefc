"""Do gated feed-forward blocks beat GELU in a character model of ten million parameters?

    ACTBENCH_EXTRAS=cuda scripts/actbench run configs/transformer_large.py

Not run: it is sized for an accelerator, and has no measured time or result. It passes over the text about 80 times, so
it also measures how each arm overfits. For a longer text: --set data.source=book.txt
Data: save data/tinyshakespeare/input.txt of github.com/karpathy/char-rnn as data/tinyshakespeare.txt in this checkout.
"""

import actbench


def get_config():
    c = actbench.default_config()
    c.data.source = "../data/tinyshakespeare.txt"
    c.data.val_fraction = c.data.test_fraction = 0.05
    c.models = ["transformer(width=384, depth=6, heads=6, context=256, dropout=0.2, bias=False)"]
    c.activations = ["gelu", "relu2", "geglu", "swiglu"]
    c.init = "gpt2"
    c.train.steps = 5000
    c.train.batch_size = 64
    c.train.dtype = "bfloat16"
    c.train.beta2 = 0.99
    c.train.weight_decay = 0.1
    c.train.clip = 1.0
    c.train.learning_rate = 1e-3
    c.tune.learning_rates = [1e-4, 3e-4, 1e-3, 3e-3, 1e-2]
    c.tune.seeds = [0, 1]
    c.seeds = list(range(100, 105))
    c.decision.margin = 0.01
    return c
