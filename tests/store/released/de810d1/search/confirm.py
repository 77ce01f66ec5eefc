"""Do the finalists of a search earn their place, on seeds that it never used?

`actbench search` wrote this file. `searched` holds what it tried and what that cost, which the report states.
"""

import actbench


def get_config():
    c = actbench.default_config()
    c.data.source = '../data.npz'
    c.models = ['mlp(width=6, depth=1)']
    c.activations = [
        'relu',
        'formula("relu(z) * tanh(z)", name="evolution_1")',
        'formula("z * relu(z)", name="random_1")',
    ]
    c.baselines = ['relu']
    c.plugins = ['../plugin.py']
    c.train.steps = 40
    c.train.batch_size = 16
    c.train.eval_every = 10
    c.train.checkpoint_seconds = 0.0
    c.tune.learning_rates = []
    c.tune.seeds = [0]
    c.seeds = [5]
    c.profile.enabled = False
    c.execution.workers = 1
    c.searched.proposed = 11
    c.searched.candidates = 4
    c.searched.runs = 8
    c.searched.steps = 216
    c.searched.seconds = 11.5
    c.searched.seeds = [7, 8]
    return c
