"""Two optimisers from Optax. The second gives the output layer a rate of its own."""

import optax

import actbench


@actbench.optimizer
def lamb(learning_rate, b1=0.9, weight_decay=0.0):
    """It scales each array's update by that array's norm, so it needs the real tree."""
    return optax.lamb(learning_rate, b1, weight_decay=weight_decay)


@actbench.optimizer
def slow_head(learning_rate, factor=0.1):
    return optax.multi_transform(
        {"body": optax.adam(learning_rate), "head": optax.adam(lambda step: factor * learning_rate(step))},
        lambda params: {name: "head" if name == "head" else "body" for name in params},
    )
