import actbench


def get_config():
    c = actbench.default_config()
    c.data.source = "data.npz"
    c.models = ["mlp(width=24, depth=2)"]
    c.activations = ["relu", "prelu"]
    c.train.steps = 40
    c.train.batch_size = 16
    c.train.eval_every = 10
    c.tune.learning_rates = [3e-3, 3e-2]
    c.tune.seeds = [0]
    c.seeds = [5, 6]
    return c
