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
    c.models = ["transformer(width=64, depth=2, heads=4, hidden=256, context=32, bias=False, norm=rms)"]
    c.activations = ["relu", "gelu", "silu", "glu", "bilinear", "reglu", "swiglu", "geglu"]
    c.baselines = ["relu", "gelu"]
    return c
