"""The linear, MLP and CNN rows of MNIST-1D (Greydanus and Kobak), by the authors' recipe.

    scripts/reproduce mnist1d

About two minutes on two cores.
Result: test accuracies of 31.31, 64.63 and 93.58%, where the authors' code gives 31.6, 65.4 and 93.4.
Data: it is generated on the spot.
"""

import actbench


def get_config():
    c = actbench.default_config()
    c.data.source = "mnist1d"
    c.data.val_fraction = 0
    c.data.split = "random"
    c.models = [
        "linear",
        "mlp(width=100, depth=2, skip=True)",
        "cnn(width=25, depth=3, kernel=(5, 3, 3), padding=1, growth=1)",
    ]
    c.activations = ["relu"]
    c.init = "uniform"
    c.train.optimizer = "adam"
    c.train.beta2 = 0.999
    c.train.weight_decay = 0.0
    c.train.clip = None
    c.train.schedule = "constant"
    c.train.warmup_steps = 0
    c.train.learning_rate = 1e-2
    c.train.batch_size = 100
    c.train.shuffle = False
    c.train.steps = 6000
    c.train.select = "last"
    c.tune.learning_rates = []
    c.seeds = list(range(100, 110))
    c.decision.margin = 0.015
    c.profile.enabled = False
    return c
