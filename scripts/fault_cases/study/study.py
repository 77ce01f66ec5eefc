"""Two arms, one of them from a plugin, with dropout and a schedule: all that a checkpoint must carry."""

import os

import actbench


def get_config() -> object:
    c = actbench.default_config()
    c.data.source = "data.npz"
    c.plugins = ["fragile.py", "witness.py"]
    c.models = ["mlp(width=16, depth=1, dropout=0.2)"]
    c.activations = ["relu", "fragile"]
    c.train.steps = 3000
    c.train.eval_every = 1000
    c.train.batch_size = 16
    c.train.checkpoint_seconds = 3600
    c.tune.learning_rates = [3e-3]
    c.tune.seeds = [0]
    c.tune.recipe, c.tune.extend, c.tune.max_seeds = {}, 0, None
    c.seeds = [5]
    c.profile.enabled = False
    c.probes.enabled = False
    c.execution.workers = 1
    c.cluster.workers = 2
    if os.environ.get("FAULTS_PLUGINS"):
        c.plugins = [*c.plugins, "recipe.py"]
        c.data.source, c.data.metrics = "stored", ["likelihood"]
        c.train.optimizer, c.train.loss = "lamb", "penalised"
        c.train.select_metric = c.decision.metric = "likelihood"
    return c
