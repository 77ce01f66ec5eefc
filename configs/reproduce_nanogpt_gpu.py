"""nanoGPT's GPU recipe (Karpathy) on the characters of tinyshakespeare, whose README gives a loss of 1.4697.

    ACTBENCH_EXTRAS=cuda scripts/actbench run configs/reproduce_nanogpt_gpu.py

Not run: it is sized for an accelerator, and has no measured time or result. The mean should be within 0.03 of that.
Data: save data/tinyshakespeare/input.txt of github.com/karpathy/char-rnn as data/tinyshakespeare.txt in this checkout.
"""

import runpy
from pathlib import Path


def get_config():
    c = runpy.run_path(str(Path(__file__).with_name("reproduce_nanogpt.py")))["get_config"]()
    c.models = ["transformer(width=384, depth=6, heads=6, context=256, dropout=0.2, attention_dropout=0.2, bias=False)"]
    c.train.batch_size = 64
    c.train.steps = 5000
    c.train.dtype = "bfloat16"
    c.train.eval_every = 250
    c.train.select = "best"
    c.decision.margin = 0.03
    return c
