"""Short ways to a network, without a study."""

import jax
import numpy as np

from actbench.config import BudgetSettings
from actbench.models import Budget, ModelConfig, Network, resolve_model
from actbench.models.placement import arm_rule
from actbench.resolve import resolve_arm

SMALL = {
    "linear": ("linear(", (12,)),
    "mlp": ("mlp(width=8, depth=2, skip=True, ", (12,)),
    "resmlp": ("resmlp(width=8, depth=1, ", (12,)),
    "cnn": ("cnn(width=4, depth=2, ", (6, 6, 2)),
    "resnet": ("resnet(width=4, depth=2, ", (12,)),
    "convnext": ("convnext(width=4, depth=2, kernel=3, ", (6, 6, 2)),
    "vit": ("vit(width=8, depth=1, heads=2, ", (6, 6, 2)),
    "transformer": ("transformer(width=8, depth=1, heads=2, context=6, ", (6,)),
    "llama": ("llama(width=8, depth=1, heads=2, kv_heads=1, context=6, ", (6,)),
}


def model_config(model, activation="relu", in_shape=(40,), out_dim=10, init="matched", dtype="float32"):
    activation = resolve_arm(activation)
    return ModelConfig(resolve_model(model), activation, arm_rule(init, activation)[0], in_shape, out_dim, dtype)


def small_model_config(family, arguments="", activation="relu", **rest):
    opening, in_shape = SMALL[family]
    return model_config(f"{opening}{arguments})", activation, in_shape, **rest)


def built(plan, seed=0):
    """The network, its initial weights, and those by name."""
    network = Network(plan)
    weights = jax.device_get(jax.jit(network.init)(jax.random.key(seed), plan.hyperparameters()))
    return network, weights, network.named(weights)


def outputs(network, weights, x, train=False):
    return jax.device_get(jax.jit(network.apply, static_argnums=2)(weights, x, train))


def matched(plan, batch_size=4, steps=1000, **settings):
    return Budget(plan, batch_size, steps, BudgetSettings(**settings)).match(plan)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)
