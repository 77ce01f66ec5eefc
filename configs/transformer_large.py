"""Do gated feed-forward blocks beat GELU in a language model of over ten million parameters?

    ACTBENCH_EXTRAS=cuda scripts/actbench run configs/transformer_large.py

Not run: it is sized for an accelerator, and has no measured time or result. It passes over the text many times, so
it also measures how each arm overfits. For a longer text: --set data.source=book.txt
Data: save data/tinyshakespeare/input.txt of github.com/karpathy/char-rnn as data/tinyshakespeare.txt in this checkout.
"""

import actbench


def get_config():
    c = actbench.default_config()
    c.data.source = "../data/tinyshakespeare.txt"
    c.models = ["transformer(width=384, depth=6, heads=6, context=256, dropout=0.2, bias=False)"]
    c.activations = ["gelu", "relu2", "geglu", "swiglu"]
    c.train.steps = 5000
    c.train.batch_size = 64
    c.train.dtype = "bfloat16"
    return c
