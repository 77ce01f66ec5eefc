"""nanoGPT's CPU recipe (Karpathy) on the characters of tinyshakespeare.

    scripts/reproduce nanogpt

About six minutes on two cores.
Result: a validation loss of 1.907 ± 0.013, where nanoGPT's README gives 1.88.
Data: save data/tinyshakespeare/input.txt of github.com/karpathy/char-rnn as data/tinyshakespeare.txt in this checkout.
"""

import actbench


def get_config():
    c = actbench.default_config()
    c.data.source = "../data/tinyshakespeare.txt"
    c.data.tokenizer = None  # Characters.
    c.data.split = "random"  # The whole validation passage is scored, as nanoGPT does.
    c.data.val_fraction = 0.1
    c.data.test_fraction = 0
    c.models = ["transformer(width=128, depth=4, heads=4, context=64, bias=False)"]
    c.activations = ["gelu"]
    c.init = "gpt2"
    c.train.optimizer = "adamw"
    c.train.beta2 = 0.99
    c.train.weight_decay = 0.1
    c.train.clip = 1.0
    c.train.batch_size = 12
    c.train.steps = 2000
    c.train.learning_rate = 1e-3
    c.train.schedule = "cosine"
    c.train.warmup_steps = 100
    c.train.final_rate_fraction = 0.1
    c.train.eval_every = 500
    c.train.select = "last"
    c.tune.learning_rates = []
    c.seeds = [100, 101, 102]
    c.decision.margin = 0.04
    c.profile.enabled = False
    return c
