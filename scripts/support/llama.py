"""A pretrained Llama's outputs, for the tests and for the comparison with `transformers`."""

import jax
import numpy as np

from actbench.models import ModelConfig, Network, resolve_model
from actbench.resolve import resolve


def logits_of(name, tokens):
    """In float32, from the weights that a run starts with, and with the gate that they were trained with."""
    model = resolve_model(f"llama(pretrained={name!r}, context={tokens.shape[1]})")
    saved = model.pretrained.config
    config = ModelConfig(model, resolve(saved.gate), model.init, tokens.shape[1:], saved.vocab_size)
    network = Network(config)
    weights = jax.jit(network.init)(jax.random.key(0), config.hyperparameters(), model.pretrained.read())
    with jax.default_matmul_precision("highest"):
        return np.asarray(jax.jit(network.apply)(weights, tokens.astype(np.int32))[0])
