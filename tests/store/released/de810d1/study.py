import actbench


def get_config():
    c = actbench.default_config()
    c.data.source = "data.npz"
    c.plugins = ["plugin.py"]
    c.models = ["mlp(width=24, depth=2)"]
    c.activations = ["relu"]
    c.train.steps = 40
    c.train.batch_size = 16
    c.train.eval_every = 10
    c.train.checkpoint_seconds = 0
    c.tune.learning_rates = []
    c.tune.seeds = [0]
    c.seeds = [5]
    c.profile.enabled = False
    c.execution.workers = 1
    return c
