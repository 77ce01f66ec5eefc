"""The config with which release 0.2.0 wrote the folders here, on the sources of test_token_faults.py of their names."""

import actbench


def get_config():
    c = actbench.default_config()
    c.data.source = "a.npy"
    c.data.tokenizer = "tokenizer.json"
    c.models = ["llama(width=8, depth=1, heads=1, context=8)"]
    c.activations = ["relu", "tanh"]
    c.train.steps = 10
    c.train.batch_size = 4
    c.tune.learning_rates = []
    c.seeds = [5, 6]
    c.profile.enabled = False
    c.probes.enabled = False
    return c
